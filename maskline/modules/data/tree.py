"""A source folder's files, listed once, without the litter of operating systems and editors."""

import fnmatch
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from maskline.modules.data.folder_names import role_of, split_of
from maskline.modules.data.limits import MAX_FOLDER_DEPTH
from maskline.modules.data.rasters import EXTENSIONS
from maskline.modules.errors import InputError

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin"}
_PAPERWORK = re.compile(r"(readme|licen[cs]e|citation|changelog).*", re.IGNORECASE)


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def fold(text: str) -> str:
    """Equal for names that differ only in letter case, or in how an accent is stored."""
    return unicodedata.normalize("NFC", text).casefold()


def extension(path: str) -> str:
    return posixpath.splitext(path)[1][1:].lower()


def stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def is_image(path: str) -> bool:
    return extension(path) in EXTENSIONS


def lies_in(path: str, wanted: str) -> bool:
    """Whether `wanted`, a path that may hold `*`, is any run of this path's parts."""
    pattern = fold(wanted.replace("\\", "/")).strip("/").removeprefix("./").replace("[", "[[]")
    return path == "" if pattern == "." else fnmatch.fnmatchcase(f"/{fold(path)}/", f"*/{pattern}/*")


class Tree:
    """Paths are relative to the root, with forward slashes."""

    def __init__(self, root: Path, files: list[str] | None = None) -> None:
        self.root = root
        self.files = sorted(_walk(root, "", (os.path.realpath(root),))) if files is None else files

    def unwrapped(self) -> "Tree":
        """Goes down through folders that hold nothing but one other, as archives often do."""
        tops = {file.partition("/")[:2] for file in self.files if "/" in file or not _PAPERWORK.match(file)}
        if len(tops) != 1 or not (top := tops.pop())[1]:
            return self
        prefix = "".join(top)
        inner = [file.removeprefix(prefix) for file in self.files if file.startswith(prefix)]
        return Tree(self.root / top[0], inner).unwrapped()

    def path(self, file: str) -> str:
        return os.path.join(self.root, file)

    @cached_property
    def images(self) -> dict[str, list[str]]:
        """Image files, masks among them, by folder."""
        folders = defaultdict(list)
        for file in filter(is_image, self.files):
            folders[posixpath.dirname(file)].append(file)
        return dict(folders)

    def images_in(self, folder: str) -> list[str]:
        """In that folder or below it."""
        inside = [name for name in self.images if not folder or f"{name}/".startswith(f"{folder}/")]
        return [file for name in inside for file in self.images[name]]

    def matching(self, pattern: str) -> list[str]:
        """Files whose path ends in this regular expression, in any letter case."""
        ending = re.compile(f"(?:^|/)(?:{pattern})$", re.IGNORECASE)
        return [file for file in self.files if ending.search(file)]

    def named_by(self, setting: str | None, extensions: tuple[str, ...]) -> list[str]:
        """The files of those kinds that a setting names, or that lie in the folder that it names."""
        files = (file for file in self.files if setting and extension(file) in extensions)
        return [file for file in files if lies_in(file, setting or "")]

    def name_of(self, path: str) -> str:
        return path.removeprefix(self.path(""))

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file in self.files:
            files[fold(posixpath.basename(file))].append(file)
        return files

    def locate(self, written: str, folder: str = "", role: str | None = None, split: str | None = None) -> str | None:
        """The full path of a file that a list in `folder` names, in any slashes and letter case.

        Lists also hold bare names, and paths from another machine. Those are taken if only one file fits.
        """
        written = written.strip().replace("\\", "/")
        relative = posixpath.normpath(posixpath.join(folder, written))
        namesakes = self._by_name.get(fold(posixpath.basename(written)), [])
        if relative in namesakes or (relative.startswith(("/", "../")) and os.path.isfile(self.path(relative))):
            return self.path(relative)
        ending = "/" + fold(posixpath.normpath(written)).replace("../", "")
        fits = [file for file in namesakes if fold(file) == fold(relative)]
        fits = fits or [file for file in namesakes if f"/{fold(file)}" == ending]
        if not fits:
            fits = [f for f in namesakes if f"/{fold(f)}".endswith(ending) or ending.endswith(f"/{fold(f)}")]
            fits = [file for file in fits if role_of(posixpath.dirname(file)) in (role, None)]
            fits = [file for file in fits if not split or split_of(posixpath.dirname(file)) in (split, None)]
        return self.path(fits[0]) if len(fits) == 1 else None


def _walk(root: Path, folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    here = os.path.join(root, folder)
    if len(ancestors) > MAX_FOLDER_DEPTH + 1:
        raise InputError(f"{here} is nested past the limit of {MAX_FOLDER_DEPTH} folders.\nMove the data up.")
    try:
        with os.scandir(here) as listing:
            entries = [(entry.name, entry.is_dir(), entry.is_file() or entry.is_symlink()) for entry in listing]
    except OSError as error:
        raise InputError(f"{here} can't be listed: {error.strerror}.\nCheck its permissions.") from error
    if folder and {"format.json", "runs"} <= {name for name, _, _ in entries}:
        return  # a workdir of ours, kept inside the data
    for name, is_folder, is_file in entries:
        if is_litter(name):
            continue
        if is_folder:
            real = os.path.realpath(os.path.join(here, name))
            if real not in ancestors:  # a link back up would never end
                yield from _walk(root, f"{folder}{name}/", (*ancestors, real))
        elif is_file:
            yield folder + name
