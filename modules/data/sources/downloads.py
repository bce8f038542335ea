"""Downloads a file. An earlier copy is used only if it has the stated checksum, or its server vouches for it."""

import http.client
import json
import re
import shutil
import urllib.request
from base64 import b64encode
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit

from maskline.modules import events
from maskline.modules.cache import cache_folder, require_checksum, staged
from maskline.modules.config.passwords import has_plain_host, redacted, reveal, split_address
from maskline.modules.data.limits import MAX_UNPACKED_BYTES
from maskline.modules.errors import InputError
from maskline.modules.events import Listener
from maskline.modules.files import file_digest

_TIMEOUT = 60


def download(url: str, checksum: str | None, listener: Listener) -> Path:
    scheme, _, rest = split_address(url)
    parts = urlsplit(scheme + rest)
    shown = f"{parts.scheme}://{parts.netloc}{parts.path}"  # a query may hold a token
    name = re.sub(r"[^\w.-]", "_", Path(unquote(parts.path)).name)[-100:].lstrip(".") or "archive"
    # With a checksum, the copy is found even where the address's secrets are not set.
    folder = cache_folder("downloads", url if checksum else _identity(url))
    if checksum and not folder.exists() and (earlier := cache_folder("downloads", _identity(url))).exists():
        folder = earlier
    file = folder / name
    with staged(folder) as staging:
        record = folder / ".download.json"
        known = json.loads(record.read_text()) if record.exists() and file.exists() else {}
        if known and file_digest(file) != (checksum.lower() if checksum else known["sha256"]):
            known = {}
        if known and checksum:
            return file
        try:
            if (version := _save(url, known.get("version", {}), staging / file.name, shown, listener)) is None:
                return file
        except (OSError, ValueError, http.client.HTTPException) as error:
            status = error.code if isinstance(error, HTTPError) else None
            if known and status == http.client.NOT_MODIFIED:
                return file
            fix = "Check the address, or download it yourself and give --data the file."
            if known:
                fix = (
                    "The copy from an earlier run may be out of date, so it is not used. "
                    "Try again when the server answers.\n"
                    f"To use that copy with no server, give this source `sha256: {known['sha256']}` in data.sources."
                )
            # Python's own words would quote the address.
            cause = "the address is not valid" if isinstance(error, http.client.InvalidURL) else error
            raise InputError(
                f"{shown} can't be downloaded: {redacted(str(getattr(cause, 'reason', cause)))}"
                f"{f' ({status})' if status else ''}.\n{fix}"
            ) from None
        digest = file_digest(staging / file.name)
        require_checksum(shown, digest, checksum)
        (staging / record.name).write_text(json.dumps({"sha256": digest, "version": version}))
        shutil.rmtree(folder, ignore_errors=True)
        staging.rename(folder)
    return file


def _revealed(url: str) -> tuple[str, str, str]:
    reveal(url)  # so that a missing variable is shown with the whole address
    scheme, account, rest = map(reveal, split_address(url))
    if account and has_plain_host(f"{account}@{rest}"):  # it was hidden to be safe, but the `@` is in the path
        return scheme, "", f"{account}@{rest}"
    return scheme, account, rest


def _identity(url: str) -> str:
    """Identifies a download by all of its address but the password: a hidden query value or user may decide the
    file."""
    scheme, account, rest = _revealed(url)
    return f"{scheme}{account.partition(':')[0]}@{rest}" if account else scheme + rest


def _version(response: http.client.HTTPResponse) -> dict[str, str]:
    """Gives the headers that change when the file does. Empty if there are none."""
    headers = response.headers
    # A file may change again within the second that its date names.
    dated = headers.get("Last-Modified") not in (None, headers.get("Date"))
    if not (dated or headers.get("ETag")):
        return {}
    return {name: headers[name] for name in ("ETag", "Last-Modified", "Content-Length") if name in headers}


def _save(url: str, known: dict[str, str], path: Path, shown: str, listener: Listener) -> dict[str, str] | None:
    """Saves the file, and returns its version. Returns None and saves nothing if that is the known version."""
    # Not If-Modified-Since, to which a file that was replaced by one with an older date is "not modified".
    conditions = {"If-None-Match": known["ETag"]} if "ETag" in known else {}
    scheme, account, rest = _revealed(url)
    address = quote(scheme + rest, safe="%/:=&?~#+!$,;'@()*[]")
    request = urllib.request.Request(address, headers={"User-Agent": "maskline", **conditions})
    if account:  # not sent on after a redirect, which may lead to another host
        request.add_unredirected_header("Authorization", f"Basic {b64encode(unquote(account).encode()).decode()}")
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as response, path.open("wb") as file:
        if (version := _version(response)) and version == known:
            return None
        total = int(response.headers.get("Content-Length") or 0)
        room = min(MAX_UNPACKED_BYTES, shutil.disk_usage(path.parent).free)
        listener(events.note(f"Downloading {shown}" + (f" ({total / 1e6:,.1f} MB)" if total else "")))
        while max(total, file.tell()) <= room and (block := response.read(2**18)):
            file.write(block)
            note = f"{file.tell() / 1e6:,.1f} MB"
            listener(events.progress("Downloading", file.tell(), total, note))
        if max(total, file.tell()) > room:
            raise InputError(
                f"{shown} is larger than the {room / 2**30:,.0f} GiB that the cache has room for.\n"
                "Set MASKLINE_CACHE to a folder on a larger disk, or download it yourself and give --data the file."
            )
        if file.tell() < total:
            raise ConnectionError(f"it ended after {file.tell():,} of {total:,} bytes")
        return version
