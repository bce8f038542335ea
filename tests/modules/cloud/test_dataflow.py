from pathlib import Path

import pytest

from maskline import InputError, load_config, run
from maskline.modules.mounts import mounted
from maskline.pipeline import beam_options
from tests.samples import save

CLOUD = load_config(overrides=["cloud.project=shop", "cloud.region=europe-west4"]).cloud


def test_workers_mount_every_bucket_and_stated_options_stand(monkeypatch):
    monkeypatch.setenv("MASKLINE_MOUNTS", "/mounts")
    paths = ["gs://work/root/", "/mounts/gcs/work/serving", "gs://photos/parts", "/local"]
    assert beam_options.dataflow_options(["--region=us-east1"], CLOUD, paths) == [
        "--project=shop",
        "--temp_location=gs://work/root/dataflow",
        "--experiments=gcsfuse_buckets=work:rw;photos:rw",
    ]


def test_workers_run_our_image_unless_the_user_brings_code():
    cloud = CLOUD.model_copy(update={"image": "parts:1"})
    assert "--sdk_container_image=parts:1" in beam_options.dataflow_options([], cloud, [])
    assert not [option for option in beam_options.dataflow_options(["--setup_file=a"], cloud, []) if "sdk" in option]


def test_a_task_names_its_files_as_the_workers_will(monkeypatch, tmp_path):
    monkeypatch.setenv("MASKLINE_MOUNTS", str(tmp_path / "vertex"))
    monkeypatch.setattr(beam_options, "WORKER_MOUNTS", str(tmp_path / "workers"))
    save(tmp_path / "vertex/gcs/photos/a.txt", "here")
    beam_options.see_buckets_as_workers_do()
    assert mounted("gs://photos/a.txt") == str(tmp_path / "workers/gcs/photos/a.txt")
    assert Path(mounted("gs://photos/a.txt")).read_text() == "here"


def test_a_local_workdir_is_refused_before_anything_is_sent(tmp_path):
    with pytest.raises(InputError, match="Dataflow's workers can't reach"):
        run(load_config(overrides=["runtime.beam_options=[--runner=DataflowRunner]"]), tmp_path)
