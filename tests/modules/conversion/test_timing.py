import json

import pytest

from maskline.modules.inference.latency import step_seconds, summarise
from tests.samples import save


def test_the_warm_up_is_left_out():
    figures = summarise([9, 9, *(n / 1000 for n in range(101))], batch_size=4, warmup=2)
    assert (figures["iterations"], figures["images_per_second"]) == (101, 80)
    assert figures["latency_ms"] == {"mean": 50, "p50": 50, "p90": 90, "p95": 95, "p99": 99}


def test_steps_that_ran_together_share_their_time(tmp_path):
    entries = [{"kind": "start", "step": 0}]
    entries += [{"kind": "train", "step": step, "images_per_second": speed} for step, speed in ((1, 2), (4, 80))]
    log = save(tmp_path / "log.jsonl", "\n".join(map(json.dumps, entries)))
    assert step_seconds(log, batch_size=8) == pytest.approx([4, 0.1, 0.1, 0.1])
