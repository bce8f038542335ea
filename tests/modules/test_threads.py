import itertools
import threading
import time

import pytest

from maskline.modules.threads import first_call_alone, in_threads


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
