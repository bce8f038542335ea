"""Files at an fsspec address, such as s3://bucket/folder, kept in step with a copy in the cache.

Beside each copy is a stamp: the object's version and the copy's own time. So nothing unchanged is sent or fetched
again, a kill loses only the files under way, and processes need no lock.
"""

import errno
import json
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from maskline.modules import events
from maskline.modules.cache import BUCKET_COPIES, cache_root
from maskline.modules.config.passwords import redacted, reveal, split_address
from maskline.modules.data.sources.tree import is_workdir
from maskline.modules.environment import in_threads
from maskline.modules.errors import InputError, RunError, one_line
from maskline.modules.events import Listener, ignore, warning, with_progress
from maskline.modules.files import atomic_write, digest, write_atomically

Result = TypeVar("Result")
Info = dict[str, Any]  # of one object or folder, as fsspec lists it
Wanted = Callable[[PurePosixPath], bool]  # of a file or a folder, by its path below the address

PATIENCE = 60.0  # seconds for which a failed request is tried again
_THREADS = 16
_STAMPS = "bucket-stamps"
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# Each file system has its own word for what tells one content from another.
_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "mtime", "modify", "last_modified", "created")


class Mirror:
    def __init__(self, address: str, listener: Listener = ignore, patience: float = PATIENCE) -> None:
        self.address, self._listener, self._patience = address.rstrip("/"), listener, patience
        self._given_up, self._has_warned = threading.Event(), False
        scheme, account, rest = map(reveal, split_address(self.address))
        scheme = scheme.removesuffix("://").lower()
        if ".." in rest.split("/"):
            raise InputError(f"{self} has `..` in it, which means nothing in a bucket.\nWrite the address in full.")
        owner = f"{digest(account.partition(':')[0])[:8]}@" if account else ""
        self.local, self._stamps = (
            cache_root() / top / scheme / (owner + rest.lstrip("/")) for top in (BUCKET_COPIES, _STAMPS)
        )

        import fsspec  # slow to import, and most commands never need it

        try:
            fsspec.get_filesystem_class(scheme)
        except ValueError:
            raise InputError(
                f"{self} starts with {scheme}://, which is no known kind of address.\nUse s3://, gs:// or a path."
            ) from None
        except ImportError as error:
            fix = f"Install Maskline with its `{_EXTRAS[scheme]}` extra." if scheme in _EXTRAS else error
            raise InputError(f"{self} can't be read, as the library for {scheme}:// is missing.\n{fix}") from error
        whole = f"{scheme}://{account}{'@' * bool(account)}{rest}"
        self._files, root = self._request(lambda: fsspec.url_to_fs(whole))
        self._root = root.rstrip("/")

    def __str__(self) -> str:
        return one_line(redacted(self.address))

    def __truediv__(self, name: str) -> "Mirror":
        return Mirror(f"{self.address}/{name}", self._listener, self._patience)

    @property
    def parent(self) -> "Mirror":
        return Mirror(self.address.rpartition("/")[0], self._listener, self._patience)

    def kind(self) -> str | None:
        """Gives `file` or `directory`; None if there is nothing."""
        self._files.invalidate_cache()
        with suppress(FileNotFoundError):
            return self._request(lambda: self._files.info(self._root))["type"]
        return None

    def names(self) -> set[str]:
        self._files.invalidate_cache()
        return {path.name for path, _ in self._entries(PurePosixPath())}

    def pull(self, wanted: Wanted = lambda _: True, keep_unsent: bool = False) -> Path:
        """Makes the copy of this folder like the original. `keep_unsent` spares files that `push` has yet to send."""
        self._files.invalidate_cache()
        objects = dict(self._objects(wanted))
        for path in list(self._copies(wanted)):
            if path not in objects and not (keep_unsent and self._stamp(path) is None):
                self._forget(path)
        self._fetch_changed(objects)
        return self.local

    def pull_file(self) -> Path:
        """Fetches an address that is one file. It needs no right to list the folder."""
        self._fetch_changed({PurePosixPath(): self._request(lambda: self._files.info(self._root))})
        return self.local

    def push(self, files: Iterable[Path]) -> None:
        """Sends those of these files, which lie in the copy, that are new or have changed."""
        paths = [PurePosixPath(file.relative_to(self.local)) for file in files if file.exists()]
        self._each(self._send, [path for path in paths if not self._is_intact(path)], "Uploading")

    def _fetch_changed(self, objects: dict[PurePosixPath, Info]) -> None:
        changed = [
            path
            for path, info in objects.items()
            # With no version it is always fetched, since a corrected mask may have the size of the old one.
            if info.keys().isdisjoint(_VERSION_KEYS) or self._stamp(path) != self._stamp_for(path, info)
        ]
        if not changed:
            return
        self.local.parent.mkdir(parents=True, exist_ok=True)
        size, room = sum(objects[path]["size"] or 0 for path in changed), shutil.disk_usage(self.local.parent).free
        if size > room:
            raise InputError(
                f"{self} has {size / 1e9:,.1f} GB to fetch, and the cache has room for {room / 1e9:,.1f} GB.\n"
                "Set MASKLINE_CACHE to a folder on a larger disk, or mount the bucket."
            )
        text = f"Fetching {len(changed):,} of {len(objects):,} files ({size / 1e6:,.1f} MB) from {self}"
        self._listener(events.note(text))
        self._each(lambda path: self._fetch(path, objects[path]), changed, "Downloading")

    def _fetch(self, path: PurePosixPath, info: Info) -> None:
        with atomic_write(self.local / path) as partial:
            try:
                self._request(lambda: self._files.get_file(self._remote(path), str(partial)))
            except FileNotFoundError:
                raise RunError(
                    f"{one_line(path)} was removed from {self} while it was being read.\nRun the command again."
                ) from None
        write_atomically(self._stamps / path, json.dumps(self._stamp_for(path, info)))

    def _send(self, path: PurePosixPath) -> None:
        remote = self._remote(path)

        def send() -> Info:
            if not self._files.async_impl:  # object stores have no folders, and would try to make the bucket
                self._files.makedirs(remote.rpartition("/")[0], exist_ok=True)
            self._files.put_file(str(self.local / path), remote)
            return self._files.info(remote)

        try:
            info = self._request(send)
        except FileNotFoundError:
            raise InputError(f"{self} can't be written, as its bucket does not exist.\nCreate it first.") from None
        write_atomically(self._stamps / path, json.dumps(self._stamp_for(path, info)))

    def _remote(self, path: PurePosixPath) -> str:
        return "/".join((self._root, *path.parts))

    def _stamp(self, path: PurePosixPath) -> list[Any] | None:
        with suppress(OSError, ValueError):
            return json.loads((self._stamps / path).read_bytes())
        return None

    def _stamp_for(self, path: PurePosixPath, info: Info) -> list[Any]:
        values = (info[key] for key in ("size", *_VERSION_KEYS) if key in info)
        return [
            [str(value.timestamp() if isinstance(value, datetime) else value) for value in values],
            self._state(path),
        ]

    def _state(self, path: PurePosixPath) -> list[int] | None:
        with suppress(OSError):
            status = (self.local / path).stat()
            return [status.st_size, status.st_mtime_ns]
        return None

    def _is_intact(self, path: PurePosixPath) -> bool:
        stamp = self._stamp(path)
        return stamp is not None and stamp[1] == self._state(path)

    def _copies(self, wanted: Wanted) -> Iterator[PurePosixPath]:
        for folder, folders, names in os.walk(self.local):
            inside = PurePosixPath(Path(folder).relative_to(self.local))
            folders[:] = [name for name in folders if wanted(inside / name)]
            # A partial file is another process's download.
            yield from (inside / name for name in names if wanted(inside / name) and not name.endswith(".partial"))

    def _forget(self, path: PurePosixPath) -> None:
        for top in (self.local, self._stamps):
            (top / path).unlink(missing_ok=True)
            with suppress(OSError):  # a folder that still holds something
                for folder in list(path.parents)[:-1]:
                    (top / folder).rmdir()

    def _objects(self, wanted: Wanted) -> Iterator[tuple[PurePosixPath, Info]]:
        """Lists the objects folder by folder, since fsspec's own `find` leaves out a folder whose listing fails."""
        folders = [PurePosixPath()]
        while folders:
            listings = zip(folders, self._in_threads(self._entries, folders), strict=True)
            kept = (
                listing
                for folder, listing in listings
                if not (folder.parts and is_workdir(path.name for path, _ in listing))
            )
            level = [entry for entries in kept for entry in entries if wanted(entry[0])]
            folders = [path for path, info in level if info["type"] == "directory"]
            taken = set(folders)
            for path, info in (item for item in level if item[1]["type"] != "directory"):
                if path not in taken:
                    yield path, info
                elif info["size"]:  # an empty one is how some tools mark a folder
                    raise InputError(f"{self} has both a file and a folder called {one_line(path)}.\nRename one.")

    def _entries(self, folder: PurePosixPath) -> list[tuple[PurePosixPath, Info]]:
        remote, entries = self._remote(folder), []
        with suppress(FileNotFoundError):  # a bucket has no empty folders
            entries = self._request(lambda: self._files.ls(remote, detail=True))
        found = []
        for info in entries:
            name = info["name"].lstrip("/").removeprefix(remote.lstrip("/")).removeprefix("/")
            if not name and not (info["type"] == "directory" and info["name"].endswith("/")):
                continue  # the folder's own marker
            if (name := name.removesuffix("/")) in ("", ".", "..") or "/" in name:
                raise InputError(f"{self} holds {one_line(info['name'])}, which can't be a file's name.\nRename it.")
            found.append((folder / name, info))
        return found

    def _each(self, work: Callable[[PurePosixPath], None], paths: Collection[PurePosixPath], task: str) -> None:
        for _ in with_progress(self._in_threads(work, paths), task, len(paths), self._listener):
            pass

    def _in_threads(self, work: Callable[[PurePosixPath], Result], paths: Iterable[PurePosixPath]) -> Iterator[Result]:
        """Works in threads where it can. The clients for SFTP and FTP can't be shared by threads."""
        return in_threads(work, paths, _THREADS if self._files.async_impl else 1)

    def _request(self, request: Callable[[], Result]) -> Result:
        """Makes a request, and repeats it after a passing fault. It must be safe to repeat."""
        import tenacity

        def warn(attempt: tenacity.RetryCallState) -> None:
            if not self._has_warned:
                self._has_warned = True
                text = f"{self} does not answer. Trying again for up to {self._patience:g} s."
                self._listener(warning(text))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_random_exponential(0.25, 5),
            stop=tenacity.stop_after_delay(self._patience) | tenacity.stop_when_event_set(self._given_up),
            before_sleep=warn,
            reraise=True,
        )
        try:
            return retrying(request)
        except Exception as error:  # each file system's library has errors of its own
            if isinstance(error, FileNotFoundError) or _is_local(error):
                raise
            self._given_up.set()
            finding = one_line(redacted(str(error))).rstrip(".") or type(error).__name__
            if _may_pass(error):
                raise RunError(
                    f"{self} can't be reached: {finding}.\n"
                    "Check the network and the server, and run the command again. It goes on from where it stopped."
                ) from None
            raise InputError(
                f"{self} refused the request: {finding}.\n"
                "Check your credentials, such as AWS_ACCESS_KEY_ID or GOOGLE_APPLICATION_CREDENTIALS, and their rights."
            ) from None


def _is_local(error: BaseException) -> bool:
    """Says whether the fault is one of the cache's disk."""
    return isinstance(error, OSError) and (error.errno == errno.ENOSPC or bool(error.filename))


def _may_pass(error: BaseException) -> bool:
    lasting = (
        isinstance(error, FileNotFoundError | PermissionError | ValueError) or "Credential" in type(error).__name__
    )
    # gcsfs says 403 in an OSError's text, and 401 in an error of its own.
    is_denied = str(error).startswith("Forbidden") or getattr(error, "code", None) in (401, 403)
    return isinstance(error, Exception) and not (lasting or is_denied or _is_local(error))
