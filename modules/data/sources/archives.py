"""Unpacks tar and zip archives into the cache. Only plain files are written, and only inside their folder."""

import lzma
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from maskline.modules import events
from maskline.modules.cache import cached_data
from maskline.modules.data.limits import MAX_FOLDER_DEPTH, MAX_UNPACKED_BYTES, MAX_UNPACKED_FILES
from maskline.modules.data.sources.tree import is_litter, split_of
from maskline.modules.errors import InputError, one_line
from maskline.modules.events import Listener
from maskline.modules.files import file_digest

_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    RuntimeError,
    KeyError,
    OSError,
)


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]
    link: str | None = None  # where it points, from the archive's top


def is_archive(path: Path) -> bool:
    named = re.search(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", path.name, re.IGNORECASE)
    return path.is_file() and bool(
        named or (not path.suffix and (zipfile.is_zipfile(path) or tarfile.is_tarfile(path)))
    )


def unpack(archives: list[Path], listener: Listener) -> Path:
    """Unpacks an archive into the cache. That is keyed on content, so a replaced archive is unpacked again."""

    def fill(folder: Path) -> None:
        for archive in archives:
            listener(events.note(f"Unpacking {one_line(archive.name)}"))
            # train.zip and test.zip may hold the same paths.
            inner = archive.name.partition(".")[0]
            try:
                _extract(archive, folder / inner if len(archives) > 1 and split_of(inner) else folder, listener)
            except _DAMAGE as error:
                finding = str(error).partition("\n")[0].rstrip(":.") or "it is cut short"
                raise InputError(
                    f"{archive} can't be unpacked: {finding}.\n"
                    "It must be a whole zip or tar archive with no password. Fetch it again, or unpack it yourself."
                ) from error

    key = " ".join(file_digest(archive) + (archive.name if len(archives) > 1 else "") for archive in archives)
    return cached_data("archives", key, fill)


def _extract(archive: Path, folder: Path, listener: Listener) -> None:
    folder.mkdir(exist_ok=True)
    room = min(MAX_UNPACKED_BYTES, shutil.disk_usage(folder).free)
    if zipfile.is_zipfile(archive) and not tarfile.is_tarfile(archive):
        members = _zip_members(archive, room)
    else:
        members = _tar_members(archive)
    written = 0
    for count, member in enumerate(members, start=1):
        parts = _safe_parts(member.name, archive)
        if member.link is not None:
            _safe_parts(member.link, archive)
        if not parts or any(map(is_litter, parts)):
            continue
        target = folder.joinpath(*parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        _require_room(archive, count, written + member.size, room)
        if (source := member.open()) is None:
            raise InputError(
                f"{archive} has a link to a folder, {one_line(member.name)}.\nPack it with `tar --dereference`."
            )
        with source, target.open("wb") as file:
            while block := source.read(2**20):
                written += file.write(block)
                _require_room(archive, count, written, room)
        listener(events.progress("Unpacking", count, 0, f"{count:,} files"))


def _require_room(archive: Path, files: int, size: int, room: int) -> None:
    if size > room or files > MAX_UNPACKED_FILES:
        raise InputError(
            f"{archive} unpacks to more than the limit of {MAX_UNPACKED_FILES:,} files and {room / 2**30:,.0f} GiB "
            f"(the free space, or {MAX_UNPACKED_BYTES >> 30} GiB at most).\n"
            "If it is meant to, unpack it yourself and give --data the folder."
        )


def _safe_parts(name: str, archive: Path) -> list[str]:
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts or re.match(r"[/\\]|[a-zA-Z]:[/\\]", name):
        raise InputError(
            f"{archive} has the path {one_line(name)}, which leads outside it.\nPack it again with relative paths."
        )
    if len(parts) > MAX_FOLDER_DEPTH + 1:
        raise InputError(
            f"{archive} is nested past the limit of {MAX_FOLDER_DEPTH} folders.\nPack it again with fewer levels."
        )
    return parts


def _zip_members(archive: Path, room: int) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as opened:
        entries = [entry for entry in opened.infolist() if not entry.filename.endswith(("/", "\\"))]
        _require_room(archive, len(entries), sum(entry.file_size for entry in entries), room)
        for entry in entries:
            if stat.S_ISLNK(entry.external_attr >> 16):
                raise InputError(
                    f"{archive} has a link, {one_line(entry.filename)}.\nPack it again with the file itself."
                )
            yield _Member(entry.filename, entry.file_size, partial(opened.open, entry))


def _tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive) as opened:
        for entry in opened:
            link = entry.linkname if entry.islnk() else None
            if entry.issym():
                link = posixpath.normpath(posixpath.join(posixpath.dirname(entry.name), entry.linkname))
            if entry.isfile() or link is not None:  # a link is written as a copy of its target
                yield _Member(entry.name, entry.size, partial(opened.extractfile, entry), link)
        # tarfile takes an archive that is cut between two files for a whole one.
        assert opened.fileobj
        opened.fileobj.seek(opened.offset)
        if opened.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it is cut short or damaged")
