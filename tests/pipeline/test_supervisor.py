import json
import os
import signal

import pytest

from maskline.modules.errors import RunError
from maskline.pipeline.supervisor import PipelineProcess


@pytest.mark.parametrize(
    ("step", "advice"),
    [("Trainer", "train.batch_size"), ("Evaluator", "test images"), ("Transform", "Cut the"), ("Gate", "more memory")],
)
def test_the_advice_after_a_kill_fits_the_step(tmp_path, step, advice):
    with PipelineProcess() as process:

        def kill_in_the_step(event):
            if event["kind"] == "launch":
                started = {"kind": "step", "name": step, "finished": False}
                (tmp_path / "run/events.jsonl").write_text(json.dumps(started) + "\n")
                os.kill(process.start().pid, signal.SIGKILL)

        with pytest.raises(RunError, match=f"(?s){step} failed: it was killed.*{advice}") as raised:
            process.run({}, tmp_path / "run", kill_in_the_step)
    assert ("batch_size" in str(raised.value)) == (step == "Trainer")
