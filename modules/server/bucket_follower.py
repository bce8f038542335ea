"""Keeps the copy of a serving folder in a bucket up to date, for a server that follows it."""

import time
from collections.abc import Callable

from maskline.modules.cloud.remote_models import fetch_newest, versions_among
from maskline.modules.data.sources.buckets import Mirror
from maskline.modules.errors import InputError, RunError
from maskline.modules.releases.serving_folder import file_states

_LOOK_SECONDS = 5  # each look is two requests, which the bucket's owner pays for
_VERSIONS = 2  # the second is served if the first is damaged


class BucketFollower:
    def __init__(self, serving: Mirror, tell: Callable[[str], None]) -> None:
        self._serving, self._tell = serving, tell
        self._fetch(serving)
        self._looked, self.is_reached = time.monotonic(), True

    def __str__(self) -> str:
        return str(self._serving)

    def look(self, served: int, is_settled: bool) -> bool:
        """Says whether the copy has just been made whole, and may hold another model to serve.

        `is_settled` is false while the server waits for a version to be mended, or for the folder to come back.
        """
        if time.monotonic() - self._looked < _LOOK_SECONDS:
            return False
        try:
            serving = Mirror(self._serving.address, patience=0)  # the next look is the next try
            if has_changed := not (is_settled and self.is_reached and self._still_serves(serving, served)):
                self._fetch(serving)
        except (InputError, RunError, OSError) as error:
            if self.is_reached:
                self._tell(f"{str(error).splitlines()[0]} Until it answers, version {served} stays live.")
            self.is_reached = False
            return False
        finally:
            self._looked = time.monotonic()
        if not self.is_reached:
            self._tell(f"{serving} answers again.")
        self.is_reached = True
        return has_changed

    def _fetch(self, serving: Mirror) -> None:
        fetch_newest(serving, _VERSIONS)
        self._fetched = file_states(serving.local)

    def _still_serves(self, serving: Mirror, served: int) -> bool:
        if versions_among(serving.names())[:1] != [served]:
            return False
        (serving / f"{served}/assets.extra").pull()  # another model under this number has another card and record
        return file_states(serving.local) == self._fetched
