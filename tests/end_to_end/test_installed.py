"""The wheel that is built from the sdist, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution

import pytest
from packaging.requirements import Requirement

from tests.samples import QUICK, ROOT, command_json, package_files, save, sets, write_learnable

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-d", folder, "-t"]
    subprocess.run([*build, "sdist"], cwd=ROOT, check=True)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder / "sdist")
    subprocess.run([*build, "wheel"], cwd=next((folder / "sdist").iterdir()), check=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "unpacked")
    return folder / "unpacked"


def test_the_wheel_holds_one_top_level_package(wheel):
    assert [name for name in os.listdir(wheel) if not name.endswith(".dist-info")] == ["maskline"]
    assert package_files(wheel) == package_files(ROOT)


@pytest.mark.parametrize("python", ["3.10", "3.13"])
def test_the_gpu_extra_brings_cuda_on_every_python(wheel, python):
    machine = {"python_version": python, "sys_platform": "linux", "extra": "gpu"}
    needs = map(Requirement, PathDistribution(next(wheel.glob("*.dist-info"))).requires)
    assert any("and-cuda" in need.extras and need.marker.evaluate(machine) for need in needs)


def test_the_demo_runs_from_a_script_called_pipeline(wheel, tmp_path):
    script = "import json, maskline\nprint(json.dumps([maskline.__file__, vars(maskline.run())]))"
    done = subprocess.run(
        [sys.executable, save(tmp_path / "pipeline.py", script)],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(wheel)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    package, result = json.loads(done.stdout)
    assert package.startswith(str(wheel))
    assert result["model"] == str(tmp_path / "maskline-demo/serving/1")
    assert list(result["metrics"]["iou"]) == ["background", "scratch", "spot"]
    assert result["metrics"]["miou"] >= 0.7


def test_a_new_training_method_trains_again_and_an_edit_alone_does_not(wheel, tmp_path):
    copy = shutil.copytree(wheel, tmp_path / "code")
    settings = QUICK
    arguments = [
        "run",
        "--data",
        write_learnable(tmp_path / "data"),
        "--workdir",
        tmp_path / "work",
        *settings,
    ]
    environment = {**os.environ, "PYTHONPATH": str(copy)}
    first = command_json(*arguments, env=environment)
    with open(copy / "maskline/modules/training/loop.py", "a") as file:
        file.write("\nEDITED = True\n")
    assert command_json(*arguments, env=environment)["status"] == "unchanged"
    with open(copy / "maskline/modules/methods.py", "a") as file:
        file.write("\nTRAINING += 1\n")
    second = command_json(*arguments, env=environment)
    assert (second["status"], second["version"]) == ("pushed", 2)
    assert "Trainer" not in second["cached_steps"]
    assert second["metrics"] == first["metrics"]  # a seed gives the same result twice


def test_a_first_model_that_learned_nothing_is_rejected(tmp_path):
    settings = sets("model.depth=2", "model.width=8", "train.steps=20", "train.learning_rate=0")
    result = command_json("run", *settings, cwd=tmp_path, status=3)
    assert "ignores the image" in result["reasons"][0]
    assert not list(tmp_path.glob("maskline-demo/serving/*"))


def test_the_light_install_has_the_same_code_and_version_and_fewer_libraries(wheel, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-d", tmp_path, "-t", "wheel"]
    subprocess.run(build, cwd=ROOT / "scripts/light", check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "unpacked")
    light, whole = (PathDistribution(next(folder.glob("*.dist-info"))) for folder in (tmp_path / "unpacked", wheel))
    assert package_files(tmp_path / "unpacked") == package_files(wheel)
    assert light.version == f"{whole.version}+light"
    assert {requirement.partition(";")[0] for requirement in light.requires} < {
        requirement.partition(";")[0] for requirement in whole.requires
    }
    assert not [name for name in light.requires if name.startswith(("tensorflow", "tfx"))]
