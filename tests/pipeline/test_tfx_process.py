import json

import psutil
import pytest

from maskline.modules.errors import RunError
from maskline.pipeline.local.tfx_process import run_in_child


@pytest.mark.parametrize(
    ("step", "advice"),
    [("Trainer", "train.batch_size"), ("Evaluator", "test images"), ("Transform", "Cut the"), ("Gate", "more memory")],
)
def test_the_advice_after_a_kill_fits_the_step(tmp_path, step, advice):
    others = set(psutil.Process().children())

    def kill_in_the_step(event):
        if event["kind"] == "launch":
            started = {"kind": "step", "name": step, "finished": False}
            (tmp_path / "run/events.jsonl").write_text(json.dumps(started) + "\n")
            (child,) = set(psutil.Process().children()) - others
            child.kill()

    with pytest.raises(RunError, match=f"(?s){step} failed: it was killed.*{advice}") as raised:
        run_in_child({}, tmp_path / "run", kill_in_the_step)
    assert ("batch_size" in str(raised.value)) == (step == "Trainer")
