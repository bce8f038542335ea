"""Downloads a file once, and again only when its server says that it has changed."""

import http.client
import json
import re
import shutil
import urllib.request
from base64 import b64encode
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit

from maskline.modules.cache import cache_folder, require_checksum, staged
from maskline.modules.config.passwords import has_plain_host, redacted, reveal, split_address
from maskline.modules.data.limits import MAX_UNPACKED_BYTES
from maskline.modules.digests import file_digest
from maskline.modules.errors import InputError
from maskline.modules.events import Listener

_TIMEOUT = 60
_VALIDATORS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}


def download(url: str, checksum: str | None, listener: Listener) -> Path:
    scheme, _, rest = split_address(url)
    parts = urlsplit(scheme + rest)
    shown = f"{parts.scheme}://{parts.netloc}{parts.path}"  # a query may hold a token
    folder = cache_folder("downloads", url if checksum else _identity(url))
    file = folder / (re.sub(r"[^\w.-]", "_", Path(unquote(parts.path)).name)[-100:].lstrip(".") or "archive")
    with staged(folder) as staging:
        record = folder / ".download.json"
        known = json.loads(record.read_text()) if record.exists() and file.exists() else None
        if known and checksum:
            if known["sha256"] == checksum.lower():
                return file
            known = None
        if known and not known["headers"]:
            listener({"kind": "note", "text": f"Using the cached {shown}. To fetch it again, delete {folder}"})
            return file
        try:
            headers = _save(url, known["headers"] if known else {}, staging / file.name, shown, listener)
        except (OSError, ValueError, http.client.HTTPException) as error:
            status = error.code if isinstance(error, HTTPError) else None
            if known and status == http.client.NOT_MODIFIED:
                return file
            if known and (status is None or status >= 500):
                listener({"kind": "note", "text": f"{shown} can't be reached, so the cached copy is used."})
                return file
            # Python's own words would quote the address.
            cause = "the address is not valid" if isinstance(error, http.client.InvalidURL) else error
            raise InputError(
                f"{shown} can't be downloaded: {redacted(str(getattr(cause, 'reason', cause)))}"
                f"{f' ({status})' if status else ''}.\n"
                "Check the address, or download it yourself and give --data the file."
            ) from None
        digest = file_digest(staging / file.name)
        require_checksum(shown, digest, checksum)
        (staging / record.name).write_text(json.dumps({"sha256": digest, "headers": headers}))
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
    """All but the password: a hidden query value or user may decide which file comes."""
    scheme, account, rest = _revealed(url)
    return f"{scheme}{account.partition(':')[0]}@{rest}" if account else scheme + rest


def _save(url: str, conditions: dict[str, str], path: Path, shown: str, listener: Listener) -> dict[str, Any]:
    """Returns the headers with which to ask next time whether the file has changed."""
    scheme, account, rest = _revealed(url)
    address = quote(scheme + rest, safe="%/:=&?~#+!$,;'@()*[]")
    request = urllib.request.Request(address, headers={"User-Agent": "maskline", **conditions})
    if account:  # not sent on after a redirect, which may lead to another host
        request.add_unredirected_header("Authorization", f"Basic {b64encode(unquote(account).encode()).decode()}")
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as response, path.open("wb") as file:
        total = int(response.headers.get("Content-Length") or 0)
        room = min(MAX_UNPACKED_BYTES, shutil.disk_usage(path.parent).free)
        listener({"kind": "note", "text": f"Downloading {shown}" + (f" ({total / 1e6:,.1f} MB)" if total else "")})
        while max(total, file.tell()) <= room and (block := response.read(2**18)):
            file.write(block)
            note = f"{file.tell() / 1e6:,.1f} MB"
            listener({"kind": "progress", "task": "Downloading", "done": file.tell(), "total": total, "note": note})
        if max(total, file.tell()) > room:
            raise InputError(
                f"{shown} is larger than the {room / 2**30:,.0f} GiB that the cache has room for.\n"
                "Set MASKLINE_CACHE to a folder on a larger disk, or download it yourself and give --data the file."
            )
        if file.tell() < total:
            raise ConnectionError(f"it ended after {file.tell():,} of {total:,} bytes")
        return {ask: response.headers[told] for told, ask in _VALIDATORS.items() if told in response.headers}
