"""Lets `predict` read from buckets and write to one, through copies in the cache."""

import fnmatch
import glob
import itertools
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from maskline.modules.data.sources.buckets import Mirror
from maskline.modules.data.sources.tree import is_litter
from maskline.modules.errors import InputError
from maskline.modules.events import Listener
from maskline.modules.mounts import is_remote, mounted


def local_input(given: str, listener: Listener) -> str:
    """A file, a folder or a pattern on this machine."""
    if not is_remote(given):
        return mounted(given)
    parts = given.rstrip("/").split("/")
    fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    pattern = parts[len(fixed) :]
    if pattern and Mirror(given, listener).kind():  # a name such as part[1].png
        fixed, pattern = parts, []
    place = Mirror("/".join(fixed), listener)
    if not (kind := place.kind()):
        raise InputError(f"{place} does not exist.\nCheck the bucket's name and the path.")
    if kind == "file":
        return str(place.pull_file())
    leading = list(itertools.takewhile(lambda part: part != "**", pattern))

    def may_match(path: PurePosixPath) -> bool:
        return not is_litter(path.name) and all(map(fnmatch.fnmatchcase, path.parts, leading))

    return str(Path(place.pull(may_match), *pattern))


class OutputFolder:
    def __init__(self, given: str, listener: Listener) -> None:
        """What a bucket already holds is fetched, since it decides what is skipped and what must not be replaced."""
        self._remote = Mirror(given, listener) if is_remote(given) else None
        self.path = self._remote.pull(keep_unsent=True) if self._remote else Path(mounted(given)).expanduser()

    def send(self, files: Iterable[Path]) -> None:
        if self._remote:
            self._remote.push(files)
