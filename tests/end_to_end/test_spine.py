"""All that can follow a first run, through the real command and real TFX runs. Each test starts just after it."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_metadata as mlmd
import numpy as np
import onnx
import pytest
from ml_metadata.proto import metadata_store_pb2 as schema
from PIL import Image

from maskline import load_model, tune
from maskline.modules.evaluation.metrics import headline
from maskline.modules.exports.card import read_card
from maskline.modules.exports.export_file import ONNX_FILE, WEIGHTS_FILE, read_export, seal
from maskline.pipeline.runs import RunResult
from maskline.pipeline.steps import STEPS
from tests.exports import assert_every_format_passes
from tests.jobs import log_of
from tests.samples import QUICK, command, command_json, save, sets, survey_of, write_learnable
from tests.snapshots import Snapshot

VALUES = (0, 90, 200)


@pytest.fixture(scope="module")
def after_the_first_run(tmp_path_factory):
    home = tmp_path_factory.mktemp("spine")
    data, workdir = write_learnable(home / "parts [1] é*", VALUES), home / "work [1]"
    for name in ("pipeline", "modules", "components", "numpy"):
        save(home / f"{name}.py", "raise SystemExit('a file of the user was imported')")

    def run(*more, status=0):
        return command_json(
            "run", "--data", data.name, "--workdir", workdir.name, *QUICK, *more, status=status, cwd=home
        )

    test_images = [Path(s.pair.image) for s in survey_of(data).samples if s.split == "test"]
    task = SimpleNamespace(home=home, data=data, workdir=workdir, run=run, first=run(), test_images=test_images)
    command_json("predict", data / "images", "--out", home / "predicted", "--workdir", workdir)
    return Snapshot(home, task)


@pytest.fixture
def task(after_the_first_run):
    return after_the_first_run.restore()


def statuses(task):
    return [run["status"] for run in command_json("runs", "--workdir", task.workdir)]


def test_the_first_model_is_pushed(task):
    first = task.first
    assert (first["status"], first["version"], first["reasons"]) == ("pushed", 1, [])
    assert "Pushed as version 1" in Path(first["report"]).read_text()
    assert first["model"] == str(task.workdir / "serving" / "1")
    assert first["metrics"]["miou"] > 0.8
    assert set(first["seconds"]) >= {*STEPS, "total"}
    assert [entry["replicas"] for entry in log_of(next(task.workdir.glob("training/*")), "start")] == [1]
    assert json.loads((task.workdir / "format.json").read_text()) == {"format_version": 1}
    card = json.loads((task.workdir / "serving/1/assets.extra/maskline.json").read_text())
    assert [item["value"] for item in card["classes"]] == list(VALUES)


def test_the_standard_steps_leave_what_the_libraries_of_tfx_read(task, tmp_path):
    import tensorflow_data_validation as tfdv
    import tensorflow_transform as tft

    artifacts = shutil.copytree(task.workdir / "artifacts", tmp_path / "artifacts")  # a path that is no pattern
    (statistics,) = artifacts.glob("StatisticsGen/statistics/*/Split-test/FeatureStats.pb")
    assert tfdv.load_stats_binary(str(statistics)).datasets[0].num_examples == len(task.test_images)
    (schema,) = artifacts.glob("SchemaGen/schema/*/schema.pbtxt")
    assert "brightness" in {feature.name for feature in tfdv.load_schema_text(str(schema)).feature}
    (graph,) = artifacts.glob("Transform/transform_graph/*")
    assert {"image", "mask"} <= set(tft.TFTransformOutput(str(graph)).transformed_feature_spec())


def test_the_verdict_and_the_report_say_what_has_shifted_in_the_data(task):
    assert not any("shifted" in text for text in task.first["warnings"])
    for number in range(3):
        save(
            task.data / f"images/dark{number}.png", np.asarray(Image.open(task.data / f"images/part{number}.jpg")) // 4
        )
        shutil.copy(task.data / f"masks/part{number}.png", task.data / f"masks/dark{number}.png")
    second = task.run(*sets("gate.max_drop=1", "gate.max_class_drop=1"))
    shifts = [text for text in second["warnings"] if "shifted" in text]
    assert "mean brightness now ranges from 2" in shifts[0] and not any("width" in text for text in shifts)
    assert "mean brightness now ranges" in Path(second["report"]).read_text()


def test_predict_and_evaluate_agree_with_the_evaluator(task):
    out = task.home / "predicted"
    predicted, truth = (
        np.concatenate([np.asarray(Image.open(folder / f"{image.stem}.png")).ravel() for image in task.test_images])
        for folder in (out, task.data / "masks")
    )
    both = np.array([np.sum((predicted == value) & (truth == value)) for value in VALUES])
    either = np.array([np.sum((predicted == value) | (truth == value)) for value in VALUES])
    metrics = task.first["metrics"]
    assert list(metrics["iou"].values()) == pytest.approx(both / either, abs=1e-3)
    assert list(metrics["dice"].values()) == pytest.approx(2 * both / (both + either), abs=1e-3)
    assert metrics["pixel_accuracy"] == pytest.approx(np.mean(predicted == truth), abs=1e-3)

    scored = command_json("evaluate", "--data", task.data, "--model", "1", "--workdir", task.workdir)
    assert (scored["split"], scored["pairs"]) == ("test", len(task.test_images))
    assert scored["metrics"]["miou"] == pytest.approx(metrics["miou"], abs=1e-3)
    assert scored["metrics"]["boundary_iou"] == pytest.approx(metrics["boundary_iou"], abs=1e-3)
    assert scored["metrics"]["regions_by_class"] == metrics["regions_by_class"]


def test_evaluate_reads_a_set_that_lacks_a_class_in_the_values_of_the_model(task, tmp_path):
    mask = np.asarray(Image.open(task.data / "masks/part0.png"))
    save(tmp_path / "images/only.jpg", (task.data / "images/part0.jpg").read_bytes())
    save(tmp_path / "masks/only.png", np.where(mask == 90, 0, mask).astype(np.uint8))
    scored = command_json("evaluate", "--data", tmp_path, "--model", task.workdir, "--split", "all")
    assert scored["seen"] == (task.data / "images/part0.jpg" not in task.test_images)
    assert scored["metrics"]["iou"]["class_90"] is None
    assert scored["metrics"]["iou"]["class_200"] > 0.7


def test_evaluate_leaves_out_the_images_that_the_model_has_seen(task, tmp_path):
    learned = [image for image in sorted(task.data.glob("images/*")) if image not in task.test_images][:5]
    for at, image in enumerate([*learned, *task.test_images[:2]]):
        save(tmp_path / f"images/renamed{at}.jpg", image.read_bytes())
        save(tmp_path / f"masks/renamed{at}.png", (task.data / f"masks/{image.stem}.png").read_bytes())
    done = command("evaluate", "--data", tmp_path, "--model", task.workdir, "--runtime", "onnxruntime")
    assert "on the 2 pairs that it has not learned from" in done.stdout and "validation," not in done.stderr
    asked = command_json("evaluate", "--data", tmp_path, "--model", task.workdir, "--split", "all")
    assert "has seen 5 of these 7 images" in asked["warnings"][0]


def test_renamed_files_keep_their_splits(task, tmp_path):
    for kind in ("images", "masks"):
        for file in (task.data / kind).iterdir():
            save(tmp_path / kind / f"week1-{file.name}", file.read_bytes())
    again = command_json("evaluate", "--data", tmp_path, "--workdir", task.workdir, "--split", "test")
    assert (again["pairs"], again["seen"]) == (len(task.test_images), 0)


def test_tune_refuses_a_model_that_has_trained_on_its_validation_images(task):
    task.run(*sets("train.validation_until=0.5", "gate.max_drop=0.5"))
    refusal = command_json("tune", "--min-recall", 0.9, "--workdir", task.workdir, status=2)["error"]
    assert "no image to tune" in refusal and "train.validation_until=1" in refusal


def test_compare_gives_a_version_a_run_and_a_folder_of_masks_the_scores_of_the_gate(task):
    arguments = ["--data", task.data, "--workdir", task.workdir]
    for other in (task.first["run_id"], task.home / "predicted"):
        result = command_json("compare", other, 1, *arguments)
        assert (result["decision"], result["split"], result["pairs"]) == ("passed", "test", len(task.test_images))
        for scores in ("metrics", "baseline_metrics"):
            assert result[scores]["iou"] == pytest.approx(task.first["metrics"]["iou"], abs=1e-3)


def test_plain_tensorflow_gets_the_same_masks_from_jpeg_bytes(task, tmp_path):
    plain = shutil.copytree(task.first["model"], tmp_path / "model")
    client = """
import sys
sys.modules["maskline"] = None
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
files = [open(path, "rb").read() for path in sys.argv[2:]]
for png in model.signatures["serving_default"](image_bytes=tf.constant(files))["mask_bytes"].numpy():
    print(png.hex())
"""
    done = subprocess.run(
        [sys.executable, "-I", "-c", client, plain, *task.test_images],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for image, line in zip(task.test_images, done.stdout.split(), strict=True):
        served = np.asarray(Image.open(io.BytesIO(bytes.fromhex(line))))
        written = np.asarray(Image.open(task.home / "predicted" / f"{image.stem}.png"))
        assert np.mean(np.array(VALUES)[served] != written) <= 0.001


def test_predict_names_a_bad_file_and_finishes_the_rest(task, tmp_path):
    whole = (task.data / "images/part0.jpg").read_bytes()
    save(tmp_path / "in/a.jpg", whole[:700])
    save(tmp_path / "in/deeper/b.jpg", whole)
    done = command("predict", tmp_path / "in", "--out", tmp_path / "out", "--workdir", task.workdir)
    assert done.returncode == 2
    assert done.stderr.startswith(f"{tmp_path}/in/a.jpg is damaged")
    assert list((tmp_path / "out").rglob("*.png")) == [tmp_path / "out/deeper/b.png"]


def test_a_plain_client_walks_from_the_pushed_model_to_its_examples(task):
    connection = schema.ConnectionConfig()
    connection.sqlite.filename_uri = str(task.workdir / "metadata.sqlite")
    store = mlmd.MetadataStore(connection)

    def ancestors(artifact_id):
        makers = [e.execution_id for e in store.get_events_by_artifact_ids([artifact_id]) if e.type == e.OUTPUT]
        parents = {e.artifact_id for e in store.get_events_by_execution_ids(makers) if e.type == e.INPUT}
        return parents.union(*map(ancestors, parents))

    (pushed,) = store.get_artifacts_by_type("PushedModel")
    assert pushed.custom_properties["pushed_version"].string_value == "1"
    examples = [item for item in store.get_artifacts_by_type("Examples") if item.id in ancestors(pushed.id)]
    assert {Path(item.uri).parts[-3] for item in examples} == {"Ingest", "ImportExampleGen", "Transform"}
    assert all(os.listdir(Path(item.uri, "Split-train")) for item in examples)
    assert {node.name for node in store.get_contexts_by_type("node")} == {f"maskline.{step}" for step in STEPS}


def test_benchmark_times_a_model_and_leaves_the_warm_up_out(task):
    figures = command_json("benchmark", "--model", 1, "--workdir", task.workdir, "--warmup", 2, "--iterations", 5)
    assert (figures["training"], figures["inference"]["iterations"]) == (None, 5)
    latency = figures["inference"]["latency_ms"]
    assert 0 < latency["p50"] <= latency["p99"]
    assert figures["inference"]["images_per_second"] == pytest.approx(1000 / latency["mean"], rel=0.02)


def test_the_version_carries_a_checked_onnx_file_and_exports_in_every_format(task):
    origin = load_model(task.workdir / "serving/1/assets.extra/model.onnx").card.export
    assert origin.checked_images > 0 and origin.differing_share <= 0.001
    assert_every_format_passes(task.workdir, task.data)
    for kind, runtime in (("onnx-int8", "onnxruntime"), ("litert", "litert")):
        figures = command_json("benchmark", "--model", task.home / f"exported-{kind}", "--iterations", 2)
        assert figures["inference"]["runtime"] == runtime


def test_export_refuses_a_file_that_gives_other_masks_and_keeps_the_one_before(task, tmp_path):
    copy, out = shutil.copytree(task.workdir / "serving/1", tmp_path / "copy"), tmp_path / "model.onnx"
    (copy / "assets.extra/release.json").unlink()  # whose checksums would refuse the model before any export
    sound = read_export(copy / ONNX_FILE)
    graph = onnx.load_from_string(sound.content)
    head = next(tensor for tensor in graph.graph.initializer if tensor.name.startswith("head/"))
    head.raw_data = bytes(len(head.raw_data))
    (copy / ONNX_FILE).write_bytes(seal(graph.SerializeToString(), sound.card).content)
    out.write_bytes(sound.content)
    refusal = command_json("export", "--model", copy, "--data", task.data, "--out", out, status=3)
    assert (refusal["status"], out.read_bytes()) == ("refused", sound.content)
    assert "its masks differ in" in refusal["reasons"][0]
    assert "--data" in command_json("export", "--model", copy, "--out", out, status=2)["error"]
    notes = save(tmp_path / "notes.onnx", "mine")
    assert (
        "not a model that Maskline wrote" in command_json("export", "--model", copy, "--out", notes, status=2)["error"]
    )


def test_the_same_command_again_is_unchanged(task):
    again = task.run()
    assert (again["status"], again["version"], again["metrics"]) == ("unchanged", 1, task.first["metrics"])
    assert "Trainer" not in again["seconds"]
    assert again["report"] == task.first["report"]
    assert statuses(task) == ["pushed", "unchanged"]


def test_tuned_settings_are_applied_without_training_even_after_a_clean(task):
    tuned = command_json("tune", "--min-recall", 0.9, "--workdir", task.workdir)
    assert tuned["chosen"] in tuned["curve"] and tuned["chosen"]["recall"] >= 0.9
    assert "suggested" in Path(tuned["plot"]).read_text()
    assert tune(0.9, workdir=task.workdir).settings == tuned["settings"]
    assert (
        command_json("tune", "--max-false-alarms", 0.1, "--workdir", task.workdir)["settings"] is None
    )  # none is clean
    command_json("clean", "--keep-runs", 0, "--workdir", task.workdir)

    second = task.run(*sets(*(f"{key}={value}" for key, value in tuned["settings"].items()), "gate.max_drop=0.2"))
    assert (second["status"], second["baseline"]) == ("pushed", 1)
    first, now = (read_card(task.workdir / "serving" / version) for version in "12")
    assert (now.training_summary, now.keeps_features) == (first.training_summary, True)
    assert len({(task.workdir / "serving" / version / WEIGHTS_FILE).read_bytes() for version in "12"}) == 1
    assert json.loads((task.workdir / "training" / now.fingerprint[:16] / "finished.json").read_text())["steps"] == 0
    scored = command_json("evaluate", "--data", task.data, "--split", "validation", "--workdir", task.workdir)[
        "metrics"
    ]
    assert np.mean(list(scored["iou"].values())[1:]) == pytest.approx(tuned["chosen"]["iou"], abs=1e-3)


def test_a_run_with_two_more_pairs_shares_its_records_and_tells_mlflow(task, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    for kind, name in [
        (file.parent.name, file.name) for file in task.data.glob("*/part[01].*")
    ]:  # the median size stays
        save(
            task.data / kind / f"more-{name}", Image.open(task.data / kind / name).transpose(Image.Transpose.ROTATE_180)
        )
    second = task.run(*sets("gate.max_drop=0.2", "runtime.mlflow=tracking"))
    for step in ("Ingest/records", "ImportExampleGen/examples", "Transform/transformed_examples"):
        newest = max((task.workdir / "artifacts" / step).iterdir(), key=lambda path: int(path.name))
        earlier = {
            file.stat().st_ino
            for file in task.workdir.glob("artifacts/*/*/*/*/*.gz")
            if int(file.parts[-3]) < len(STEPS)
        }
        files = [file.stat() for file in newest.glob("*/*")]
        assert (
            0
            < sum(file.st_size for file in files if file.st_ino not in earlier)
            < 0.25 * sum(file.st_size for file in files)
        )

    client = MlflowClient(f"sqlite:///{task.home}/tracking/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("maskline").experiment_id])
    assert (run.data.tags["status"], run.data.metrics["test/miou"]) == ("pushed", second["metrics"]["miou"])
    assert {artifact.path for artifact in client.list_artifacts(run.info.run_id)} == {
        "model",
        "report.html",
        "verdict.json",
    }
    assert "Pushed as version 2" in RunResult(**second)._repr_html_()


def test_a_model_that_learned_nothing_is_rejected_each_time(task):
    rejected = task.run(*sets("train.learning_rate=0"), status=3)
    assert (rejected["status"], rejected["version"], rejected["baseline"]) == ("rejected", None, 1)
    assert rejected["baseline_metrics"] == task.first["metrics"]
    assert "ignores the image" in rejected["reasons"][0] and rejected["decision"] == "below_floor"
    assert "worse than the live model" in rejected["reasons"][1]
    assert rejected["cached_steps"] == list(STEPS[: STEPS.index("Trainer")])

    arguments = ["--data", task.data, "--workdir", task.workdir, *QUICK, *sets("train.learning_rate=0")]
    repeated = command("run", *arguments)
    assert repeated.returncode == 3
    assert "Rejected. Version 1 stays live." in repeated.stdout
    assert "tensorflow" not in repeated.stderr.lower()
    assert os.listdir(task.workdir / "serving") == ["1"]
    assert statuses(task) == ["pushed", "rejected", "rejected"]
    assert "Trainer" in command_json("runs", "--workdir", task.workdir)[-1]["cached_steps"]


def test_a_mended_label_of_the_same_size_and_time_trains_again(task):
    png = task.data / "masks/part1.png"
    mask = np.array(Image.open(png))
    png.unlink()
    bitmap = save(png.with_suffix(".bmp"), mask)
    assert task.run()["status"] == "unchanged"  # the same labels, in another file format

    before = bitmap.stat()
    mask[0, 0] = 90 if mask[0, 0] != 90 else 0
    save(bitmap, mask)
    os.utime(bitmap, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert bitmap.stat().st_size == before.st_size
    second = task.run(*sets("gate.max_drop=0.2"))
    assert (second["status"], second["version"], second["cached_steps"]) == ("pushed", 2, [])
    assert statuses(task) == ["pushed", "unchanged", "pushed"]
    assert "2 (live)" in command("runs", "--workdir", task.workdir).stdout


def test_unrelated_data_is_refused_before_training(task, tmp_path):
    write_learnable(tmp_path, (0, 1, 2), count=12)
    done = command("run", "--data", tmp_path, "--workdir", task.workdir, *QUICK)
    assert done.returncode == 2
    assert "another --workdir" in done.stderr


def test_a_damaged_live_model_is_not_unchanged_and_can_be_mended(task, tmp_path):
    copy = shutil.copytree(task.workdir, tmp_path / "copy")
    os.truncate(copy / "serving/1/saved_model.pb", 100)
    arguments = ["run", "--data", task.data, "--workdir", copy, *QUICK]
    assert "version 1, is damaged" in command_json(*arguments, status=2)["error"]
    assert command_json("promote", 1, "--reason", "damaged", "--workdir", copy)["version"] == 2
    assert command_json(*arguments)["status"] == "unchanged"


def test_runs_lists_the_history(task):
    (run,) = command_json("runs", "--workdir", task.workdir)
    assert (run["run_id"], run["metrics"]) == (task.first["run_id"], headline(task.first["metrics"]))
