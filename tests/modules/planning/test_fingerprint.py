import re
import shutil
import subprocess
import sys

import pytest

from maskline import load_config
from maskline.modules.planning.fingerprint import fingerprint, weights_fingerprint, without_cloud_machines
from tests.samples import ROOT


def of(*settings, data="digest"):
    return fingerprint(data, load_config(overrides=settings))


def test_data_and_training_settings_change_the_fingerprint():
    assert len({of(), of(data="other"), of("seed=1"), of("train.steps=9"), of("model.width=4")}) == 5


def test_the_gate_the_path_and_spelling_do_not():
    assert of() == of("gate.min_miou=0.9") == of("data.sources=moved") == of("seed=0")
    assert of("train.time_budget=5m") == of("train.time_budget=300")


def test_on_a_cluster_the_trainers_machines_do_too():
    pool = "{workerPoolSpecs: [{replicaCount: 1, machineSpec: {machineType: %s}, diskSpec: {bootDiskSizeGb: %d}}]}"
    machines = ["resources={Trainer: {cpu: 8}}", "resources={Trainer: {cpu: 8, accelerator: NVIDIA_L4}}"]
    machines += [
        "training={machine_type: a}",
        "training={machine_type: a, workers: 1}",
        f"training.job_spec={pool % ('b', 1)}",
    ]
    assert len({of(), *(of(f"cloud.{machine}") for machine in machines)}) == 6
    assert of("cloud.training={machine_type: a}") == of(f"cloud.training.job_spec={pool % ('a', 500)}")
    assert of() == of("cloud.resources={Evaluator: {cpu: 8}, Trainer: {memory_gb: 4}}", "cloud.image=parts:2")
    assert fingerprint("digest", without_cloud_machines(load_config(overrides=f"cloud.{machines[2]}"))) == of()


def of_a_copy(folder, file, old, new):
    """The fingerprint, after one edit to the source."""
    package = shutil.copytree(ROOT / "maskline", folder / "maskline", ignore=shutil.ignore_patterns("__pycache__"))
    source = (package / file).read_text()
    assert re.search(old, source)
    (package / file).write_text(re.sub(old, new, source, count=1))
    script = "import maskline as m, maskline.modules.planning.fingerprint as f\n"
    script += "print(f.fingerprint('digest', m.load_config()))"
    return subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True).strip()


@pytest.mark.parametrize(
    ("file", "old", "new", "changes"),
    [
        ("modules/training/loop.py", "\nimport ", "\n# A comment.\nimport ", False),
        ("modules/config/train.py", r"Field\(0.7,", "Field(0.6,", True),
        ("modules/methods.py", "READING = ", "READING = 1 + ", True),
        ("modules/methods.py", "TRAINING = ", "TRAINING = 1 + ", True),
        ("modules/methods.py", "SCORING = ", "SCORING = 1 + ", True),
    ],
)
def test_a_default_or_a_method_changes_it_and_a_comment_does_not(tmp_path, file, old, new, changes):
    assert (of_a_copy(tmp_path, file, old, new) != of()) == changes


def test_decisions_and_the_floors_that_tuning_aims_at_change_the_model_but_not_its_weights():
    settings = [[], ["model.thresholds=0.3"], ["model.min_region=9"], ["gate.min_region_recall=0.9"]]
    configs = [load_config(overrides=overrides) for overrides in settings]
    assert len({fingerprint("data", config) for config in configs}) == 4
    assert len({weights_fingerprint("data", config) for config in configs}) == 1
    assert weights_fingerprint("data", load_config(overrides=["seed=1"])) != weights_fingerprint("data", configs[0])
    fixed = ["model.thresholds=0.3", "model.min_region=9"]
    assert (
        len({fingerprint("data", load_config(overrides=fixed + overrides)) for overrides in (settings[0], settings[3])})
        == 1
    )
