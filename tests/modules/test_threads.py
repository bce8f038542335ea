import itertools
import math
import threading
import time

import pytest

from maskline.modules.environment import cpu_quota, first_call_alone, in_threads
from tests.samples import save


def test_the_first_call_that_returns_is_made_alone_and_later_ones_together():
    numbers, events, together = itertools.count(), [], threading.Barrier(2, timeout=60)

    def work(item):
        events.append(f"start {(number := next(numbers))}")
        if number == 0:
            raise ValueError("it got no chance to set itself up")
        if number == 1:
            time.sleep(0.2)
        else:
            together.wait()
        events.append(f"end {number}")
        return item

    guarded = first_call_alone(work)
    with pytest.raises(ValueError):
        guarded("")
    assert list(in_threads(guarded, "abc", 3)) == list("abc")
    assert events[:3] == ["start 0", "start 1", "end 1"]


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/pods/a", {"pods/a/cpu.max": "max 100000", "pods/cpu.max": "250000 100000"}, 2.5),
        ("0::/outside/the/container", {"cpu.max": "50000 100000"}, 0.5),
        (
            "4:memory:/a\n3:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "300", "cpu,cpuacct/a/cpu.cfs_period_us": "100"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_the_lowest_quota_above_a_process_counts(tmp_path, groups, files, cores):
    for name, content in files.items():
        save(tmp_path / name, f"{content}\n")
    assert cpu_quota(save(tmp_path / "groups", groups), tmp_path) == cores
