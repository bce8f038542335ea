"""The fresh process that calls a model before it goes live."""

import psutil
import pytest

from maskline.modules.releases.integrity import why_unusable
from tests.exports import exported
from tests.samples import save


@pytest.mark.integration
@pytest.mark.parametrize(("kernel_value", "sound"), [(1, True), (float("nan"), False)])
def test_only_a_model_that_answers_soundly_is_usable_and_no_process_is_left(tmp_path, kernel_value, sound):
    model, before = exported(tmp_path, kernel_value=kernel_value, onnx=False).path, psutil.Process().children()
    fault = why_unusable(model)
    assert fault is None if sound else "NaN" in fault
    assert psutil.Process().children() == before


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
