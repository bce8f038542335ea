"""Waits for something remote, looking less often as time goes on."""

import time
from collections.abc import Iterator


def looks(longest: float) -> Iterator[None]:
    """Yields at once, and then without end."""
    pause = longest / 30
    while True:
        yield
        time.sleep(pause)
        pause = min(longest, 1.5 * pause)
