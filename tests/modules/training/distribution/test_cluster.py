import json

import pytest

from maskline import InputError
from maskline.modules.config.runtime import RuntimeConfig, launched_hosts, read_hostfile
from maskline.modules.planning.plan import Workers
from maskline.modules.training.distribution.cluster import Cluster, detect_membership
from maskline.modules.training.distribution.strategies import require_accelerators, require_slurms_gpus
from tests.samples import save


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"}, ("mpirun", 1, 4)),
        ({"HOROVOD_RANK": "2", "HOROVOD_SIZE": "3"}, ("horovodrun", 2, 3)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0"}, ("srun", 1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),  # a batch script's own process
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}, None),
        ({"TF_CONFIG": "{}"}, None),
    ],
)
def test_launchers_are_recognised(environment, expected):
    found = detect_membership(environment)
    assert (found and (found.launcher, found.rank, found.size)) == expected


def test_a_chief_counts_and_worker_0_is_not_it():
    jobs = {"worker": ["b:1", "b:2"], "ps": ["c:1"], "chief": ["a:1"], "evaluator": ["d:1"]}
    found = detect_membership({"TF_CONFIG": json.dumps({"cluster": jobs, "task": {"type": "worker", "index": 0}})})
    assert (found.rank, found.size, found.cluster.neighbours(1)) == (1, 4, [1, 2])
    del jobs["evaluator"]
    assert json.loads(found.cluster.tf_config(3)) == {"cluster": jobs, "task": {"type": "ps", "index": 0}}
    with pytest.raises(InputError, match="must describe a cluster and name one of its tasks"):
        detect_membership({"TF_CONFIG": json.dumps({"cluster": jobs, "task": {"type": "worker", "index": 2}})})


def test_two_jobs_on_one_workdir_are_told_apart():
    def launch(job, rank):
        return detect_membership({"SLURM_JOB_ID": job, "SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": "2"}).launch

    assert launch("7", "0") == launch("7", "1") != launch("8", "0")


def test_ranks_divide_only_the_cores_that_they_share():
    unpinned = Cluster(addresses=("a:1", "a:2", "b:1", "b:2"))
    pinned = detect_membership({"TF_CONFIG": unpinned.model_copy(update={"sharers": (1,) * 4}).tf_config(3)}).cluster
    assert (unpinned.sharers_of(3), unpinned.as_workers()) == (2, Workers(processes=4, hosts=2, cores=2))
    assert (pinned.sharers_of(3), pinned.as_workers()) == (1, Workers(processes=4, hosts=2, cores=4))


def test_an_accelerator_that_is_not_seen_is_an_error(monkeypatch):
    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda kind: [])
    with pytest.raises(InputError, match="This Slurm job asks for 1 GPU, but TensorFlow sees none"):
        require_slurms_gpus({"SLURM_GPUS_ON_NODE": "4"}, RuntimeConfig())
    require_slurms_gpus({"SLURM_GPUS_ON_NODE": "4"}, RuntimeConfig(gpus=0))
    with pytest.raises(InputError, match=r"runtime\.tpu=local"):
        require_accelerators("TPU_V3", 8, "cloud.training", RuntimeConfig())


def test_hostfiles(tmp_path):
    path = save(tmp_path / "hosts", "# racks\r\none\r\n\r\nme@two slots=2  # big\r\n127.0.0.1:2\r\n".encode("utf-16"))
    assert read_hostfile(path) == ["one", "me@two", "me@two", "127.0.0.1", "127.0.0.1"]
    runtime = RuntimeConfig(hostfile=str(save(tmp_path / "two", "a\nb:1")), workers=2, parameter_servers=2)
    assert launched_hosts(runtime) == ["a", "a", "a", "b", "a", "b"]


@pytest.mark.parametrize("line", ["-v", "a b", "a slots=0", "a;b"])
def test_a_line_that_is_no_host_is_refused(tmp_path, line):
    with pytest.raises(InputError, match="line 2, is not a host"):
        read_hostfile(save(tmp_path / "hosts", f"good\n{line}"))


@pytest.mark.parametrize("stated", [{}, {"SLURM_GPUS_PER_TASK": "2"}, {"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=2"}])
def test_gpus_that_slurm_has_divided_are_not_divided_again(stated):
    from maskline.modules.training.distribution.strategies import are_divided

    assert are_divided({"SLURM_GPUS_ON_NODE": "4", "SLURM_TRES_PER_TASK": "cpu=4"} | stated) == bool(stated)
