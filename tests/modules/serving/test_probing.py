"""The process that is started before there is a model to call."""

import shutil
import threading

import psutil
import pytest

from maskline.modules.serving import probing
from maskline.modules.serving.probing import probed_afterwards, why_unusable
from tests.exports import exported
from tests.samples import save


@pytest.fixture
def pusher_follows(monkeypatch):
    monkeypatch.setattr(probing, "PUSHER_FOLLOWS", threading.Event())
    probing.PUSHER_FOLLOWS.set()


def probes():
    living = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in living if "maskline.modules.serving.probe" in child.cmdline()]


def test_an_early_answer_holds_for_a_true_copy_and_no_other(pusher_follows, tmp_path, monkeypatch):
    model = exported(tmp_path / "made", onnx=False, fingerprint="early").path
    with probed_afterwards(tmp_path / "later"):
        shutil.copytree(model, tmp_path / "later")
    damaged = shutil.copytree(model, tmp_path / "damaged")
    next(damaged.glob("variables/*data*")).write_bytes(b"short")

    monkeypatch.setattr("sys.executable", shutil.which("false"))  # so any further process says no
    assert why_unusable(model) is None
    assert why_unusable(damaged) == "the process ended with status 1."


@pytest.mark.parametrize(("kernel_value", "sound"), [(1, True), (float("nan"), False)])
def test_a_process_that_was_lost_meanwhile_decides_nothing(pusher_follows, tmp_path, kernel_value, sound):
    model = exported(tmp_path / "model", kernel_value=kernel_value, onnx=False, fingerprint="lost").path
    with probed_afterwards(model):
        (probe,) = probes()
        probe.kill()
    fault = why_unusable(model)
    assert fault is None if sound else "NaN" in fault


def test_a_failed_training_leaves_no_process(pusher_follows, tmp_path):
    with pytest.raises(KeyboardInterrupt), probed_afterwards(tmp_path):
        assert len(probes()) == 1
        raise KeyboardInterrupt
    assert probes() == []


def test_none_is_started_where_its_answer_would_be_lost(tmp_path):
    with probed_afterwards(tmp_path):
        assert probes() == []


@pytest.mark.parametrize(
    ("ending", "finding"),
    [("os._exit(7)", "ended with status 7"), ("os.kill(os.getpid(), 9)", "lack of memory"), ("input()", "EOFError")],
)
def test_the_end_of_what_a_failed_process_printed_is_shown(tmp_path, monkeypatch, ending, finding):
    chatter = "import os, sys\nsys.stdin.read()\nfor n in range(30000): print('line', n, file=sys.stderr)\n"
    save(tmp_path / "broken" / "tensorflow.py", chatter + ending)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"))
    fault = why_unusable(tmp_path)
    assert finding in fault and fault.endswith("line 29999") and len(fault.splitlines()) < 20
