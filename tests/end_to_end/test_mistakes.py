import json
import subprocess
import sys

import pytest

from tests.samples import ROOT, command, photo, save, write_pairs


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "--data", "nowhere"], "nowhere does not exist"),
        (["run", "--data", "empty"], "Put images in an images/ folder"),
        (["run", "--data", ""], "data.sources"),
        (["run", "--set", "train.stepz=5"], "Did you mean train.steps?"),
        (["run", "--set", "train.steps=many"], "should be a valid integer"),
        (["run", "--time_budget", "soon"], "such as 90s, 5m"),
        (["run", "--config", "lost.yaml"], "lost.yaml is neither a file nor a preset"),
        (["run", "--dta", "x"], "--data"),
        (["run", "my-parts"], "maskline run --data PATH"),
        (["runs"], "start with `maskline run`"),
        (["predict", "a.png", "--out", "o", "--model", "empty"], "empty is not a Maskline model"),
        (["evaluate"], "Give --data"),
    ],
)
def test_a_mistake_exits_2_with_its_fix_and_leaves_nothing(tmp_path, arguments, expected):
    (tmp_path / "empty").mkdir()
    done = command(*arguments, "--json", cwd=tmp_path)
    assert done.returncode == 2
    assert expected in done.stderr
    assert expected in json.loads(done.stdout)["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]


def test_a_corrupt_jpeg_is_named(tmp_path):
    write_pairs(tmp_path / "data")
    (tmp_path / "data/images/part3.png").unlink()
    jpeg = save(tmp_path / "data/images/part3.jpg", photo(3))
    jpeg.write_bytes(jpeg.read_bytes()[:900])
    done = command("run", "--data", "data", cwd=tmp_path)
    assert done.returncode == 2
    assert "data/images/part3.jpg is damaged or cut short" in done.stderr
    assert "data.on_error=skip" in done.stderr


def test_a_workdir_of_a_later_release_is_refused(tmp_path):
    save(tmp_path / "format.json", '{"format_version": 99}')
    assert "Upgrade Maskline" in command("runs", "--workdir", tmp_path).stderr


def test_the_runner_outside_its_environment_prints_the_command():
    arguments = [sys.executable, "-S", "local_runner.py", "--data", "my parts"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert ".venv/bin/python local_runner.py --data 'my parts'" in done.stderr
    assert "Traceback" not in done.stderr
