"""Keeps the copy of a serving folder in a bucket up to date, for a server that follows it."""

import time
from collections.abc import Callable

from maskline.modules.cloud.remote_models import fetch_newest, versions_among
from maskline.modules.data.sources.buckets import Mirror
from maskline.modules.errors import InputError, RunError

_LOOK_SECONDS = 5  # each look is a request that the bucket's owner pays for
_VERSIONS = 2  # the second is served if the first is damaged


class BucketFollower:
    def __init__(self, serving: Mirror, tell: Callable[[str], None]) -> None:
        self._address, self._tell = serving.address, tell
        fetch_newest(serving, _VERSIONS)
        self._looked, self._is_reached = time.monotonic(), True

    def look(self, served: int) -> bool:
        """Whether the copy has just been made whole, and may hold another version to serve."""
        if time.monotonic() - self._looked < _LOOK_SECONDS:
            return False
        try:
            serving = Mirror(self._address, patience=0)  # the next look is the next try
            newest = max(versions_among(serving.names()), default=served)
            if newest != served:
                fetch_newest(serving, _VERSIONS)
        except (InputError, RunError) as error:
            if self._is_reached:
                self._tell(f"{str(error).splitlines()[0]} Until it answers, version {served} stays live.")
            self._is_reached = False
            return False
        finally:
            self._looked = time.monotonic()
        if not self._is_reached:
            self._tell(f"{serving} answers again.")
        self._is_reached = True
        return newest != served
