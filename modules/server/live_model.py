"""The model that answers requests, which follows the serving folder."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskline.modules.errors import InputError
from maskline.modules.inference.batch.runtime_choice import known_fastest
from maskline.modules.inference.model import Model
from maskline.modules.inference.runtimes import Runtime
from maskline.modules.inference.stored_model import StoredModel
from maskline.modules.releases.integrity import damage_of
from maskline.modules.releases.serving_folder import Release, live_release, read_release, versions
from maskline.modules.server.bucket_follower import BucketFollower


@dataclass(frozen=True)
class Served:
    """A request keeps the one that it began with, so a release never changes an answer half-way."""

    version: int
    model: Model
    digest: str


@dataclass
class Loader:
    lanes: int
    runtime: Runtime | None = None
    read: Callable[[Path], StoredModel] = StoredModel.read

    def __call__(self, path: Path, version: int) -> Served:
        stored = self.read(path)
        model = Model(stored, self.runtime or known_fastest(stored), self.lanes)
        model(np.zeros((32, 32, model.card.channels), model.card.dtype))  # a model that can't answer fails here
        return Served(version, model, stored.digest)


class LiveModel:
    def __init__(
        self, path: Path, load: Loader, tell: Callable[[str], None], bucket: BucketFollower | None = None
    ) -> None:
        """`path` is a serving folder to follow, or one model to keep. With a `bucket`, it is a copy of that one's."""
        self._path, self._load, self.tell, self._bucket = path, load, tell, bucket
        self._states: dict[int, object] = {}  # of the skipped versions' files, so that a repair is noticed
        self.skipped: dict[int, str] = {}  # why each version above the served one is not served
        self._follows = bool(versions(path))
        served = self._newest_sound(None) if self._follows else load(path, _number_of(path))
        if served is None:
            raise InputError(
                f"No version in {path} can be served.\nRestore one from a backup, or train one with `maskline run`."
            )
        self.served = served

    def refresh(self) -> None:
        if self._bucket and not self._bucket.look(self.served.version):
            return
        if self._follows and (served := self._newest_sound(self.served)) and served is not self.served:
            self.served = served
            self.tell(f"Version {served.version} is live.")

    def _newest_sound(self, current: Served | None) -> Served | None:
        live, skipped = None, {}
        with suppress(InputError, OSError):
            live = live_release(self._path)
        for version in reversed(versions(self._path)):
            folder = self._path / str(version)
            state = _state_of(folder), live and live.version
            if version in self.skipped and self._states[version] == state:
                skipped[version] = self.skipped[version]
                continue
            try:
                served = self._open(folder, version, live, current)
            except Exception as error:  # the runtimes raise every kind, and none may stop the server
                skipped[version], self._states[version] = str(error).partition("\n")[0], state
                if self.skipped.get(version) != skipped[version]:
                    self.tell(f"Version {version} is skipped: {skipped[version].rstrip('.')}.")
                continue
            self.skipped = skipped
            return served
        self.skipped = skipped
        return None

    def _open(self, folder: Path, version: int, live: Release | None, current: Served | None) -> Served:
        kept = current if current and current.version == version else None
        release = None if kept else read_release(folder, version)
        fingerprint = release.fingerprint if release else current and current.model.card.fingerprint
        if live and live.withdrawal_of(fingerprint or ""):  # the version that a damaged rollback was to replace
            raise InputError("a rollback withdrew it")
        if release and (damage := damage_of(folder, release)):
            raise InputError(damage)
        return kept or self._load(folder, version)


def _number_of(path: Path) -> int:
    return int(path.name) if path.name.isascii() and path.name.isdigit() else 1


def _state_of(folder: Path) -> list[tuple[Path, int, int]]:
    with suppress(OSError):  # it is being written or removed
        return sorted((path, path.stat().st_size, path.stat().st_ctime_ns) for path in folder.rglob("*"))
    return []
