"""The model that answers requests, which follows the serving folder, here or in a bucket."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from maskline.modules.cloud.remote_models import fetch_newest, versions_among
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.sources.buckets import Mirror
from maskline.modules.errors import InputError, RunError
from maskline.modules.inference.batch.runner import known_fastest
from maskline.modules.inference.model import Model, StoredModel
from maskline.modules.inference.runtimes import Runtime
from maskline.modules.releases.serving_folder import Release, file_states, live_release, read_release, versions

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


@dataclass(frozen=True)
class Served:
    """A request keeps the one that it began with, so a release never changes an answer half-way."""

    version: int
    model: Model
    digest: str  # which tells models apart; a new workdir has a version 1 too
    has_onnx: bool
    release: Release | None = None


@dataclass
class Loader:
    lanes: int
    tell: Callable[[str], None]
    runtime: Runtime | None = None
    read: Callable[[Path], StoredModel] = StoredModel.read

    def __call__(self, path: Path, version: int, current: Served | None = None) -> Served:
        """Checks the model's files, and loads it unless `current` has the same content."""
        stored = self.read(path)
        if current and (current.digest, current.has_onnx) == (stored.digest, bool(stored.export)):
            return replace(current, version=version)
        model = Model(stored, self.runtime or known_fastest(stored), self.lanes)
        # A model that can't answer fails here.
        model.segment(Raster(np.zeros((32, 32, model.card.channels), model.card.dtype)))
        if stored.warning and not self.runtime:
            self.tell(stored.warning)
        return Served(version, model, stored.digest, bool(stored.export))


class LiveModel:
    def __init__(
        self, path: Path, load: Loader, tell: Callable[[str], None], bucket: BucketFollower | None = None
    ) -> None:
        """`path` is a serving folder to follow, or one model to keep. With a `bucket`, it is a copy of that one's."""
        self._path, self._load, self.tell, self._bucket = path, load, tell, bucket
        self._states: dict[int, object] = {}  # of each version's files when they were last checked
        self.skipped: dict[int, str] = {}  # why each version's files, down to the served one's, are not used
        self._is_gone = False
        self._follows = bool(known := versions(path))
        served = self._newest_sound(known, None) if self._follows else load(path, _number_of(path))
        if served is None:
            raise InputError(
                f"No version in {path} can be served.\nRestore one from a backup. "
                "Or run `maskline run`, which says whether the workdir has an intact copy."
            )
        self.served = served

    @property
    def is_folder_up(self) -> bool:
        """Whether a new release would be seen."""
        return not self._is_gone and (not self._bucket or self._bucket.is_reached)

    def refresh(self) -> None:
        before, is_settled = self.served, not (self._is_gone or self.skipped)
        if not self._follows or (self._bucket and not self._bucket.look(before.version, is_settled)):
            return
        known = []
        with suppress(OSError):  # a network disk may come back
            known = versions(self._path)
        self._note_presence(bool(known))
        self.served = served = self._newest_sound(known, before) or before
        if served.version != before.version:
            self.tell(f"Version {served.version} is live.")
        elif served.digest != before.digest:
            self.tell(f"Version {served.version} is now another model, and that model is live.")

    def _note_presence(self, is_there: bool) -> None:
        place = self._bucket or self._path
        if not (is_there or self._is_gone):
            self.tell(
                f"The serving folder {place} is gone, is empty or can't be read. "
                f"Until it has a version again, the model that was version {self.served.version} still answers."
            )
        elif is_there and self._is_gone:
            self.tell(f"The serving folder {place} is back.")
        self._is_gone = not is_there

    def _newest_sound(self, known: list[int], current: Served | None) -> Served | None:
        live, served, skipped, states = None, None, {}, dict[int, object]()
        with suppress(InputError, OSError):
            live = live_release(self._path)
        for version in reversed(known):
            folder = self._path / str(version)
            states[version] = file_states(folder), live and live.withdrawn
            is_same = self._states.get(version) == states[version]
            if is_same and version in self.skipped:
                skipped[version] = self.skipped[version]
            elif is_same and current and current.version == version:
                served = current
            else:
                try:
                    served = self._open(folder, version, live, current)
                except Exception as error:  # the runtimes raise every kind, and none may stop the server
                    skipped[version] = str(error).partition("\n")[0].rstrip(".")
            # Damage on the disk is no reason to drop the sound copy in memory for an older model.
            is_kept = not served and current is not None and _is_release_of(current, folder, live)
            if version in skipped and self.skipped.get(version) != skipped[version]:
                outcome = "is still served from memory, but a restart would skip it" if is_kept else "is skipped"
                self.tell(f"Version {version} {outcome}: {skipped[version]}.")
            if served or is_kept:
                break
        self.skipped, self._states = skipped, states
        return served

    def _open(self, folder: Path, version: int, live: Release | None, current: Served | None) -> Served:
        release = read_release(folder, version)
        if live and live.withdrawal_of(release.fingerprint):  # the version that a damaged rollback was to replace
            raise InputError("a rollback withdrew it")
        return replace(self._load(folder, version, current), release=release)


def _is_release_of(served: Served, folder: Path, live: Release | None) -> bool:
    """Says whether the served model came from this folder, as far as its record can be read, and is not withdrawn."""
    if folder.name != str(served.version) or (live and live.withdrawal_of(served.model.card.fingerprint)):
        return False
    with suppress(InputError, OSError):
        return read_release(folder, served.version) == served.release
    return True


def _number_of(path: Path) -> int:
    return int(path.name) if path.name.isascii() and path.name.isdigit() else 1
