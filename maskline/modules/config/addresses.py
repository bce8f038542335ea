"""Finds the user info in a URL. People don't escape their passwords, so a `/` or an `@` may be part of one."""

import re

_PORT_AND_END = r"(?::\d*)?(?=[/?#\s]|$)"
_HOST = re.compile(rf"(?:[\w.-]*|\[[\da-f:.]+\]){_PORT_AND_END}", re.IGNORECASE)
_SURE_HOST = re.compile(rf"(?:[\w-]+(?:\.[\w-]+)+|localhost|\[[\da-f:.]+\]){_PORT_AND_END}", re.IGNORECASE)
_FILE_WITH_AT = re.compile(r"[^@\s]*@[^@/\s]*\.(?:zip|tar|tgz|gz|bz2|xz)\b[^@/]*", re.IGNORECASE)
_WITH_VARIABLE = re.compile(r"((?:[^/@:]*:)?\$\{\w+\})@")
_WITHOUT_ACCOUNTS = ("gs://", "s3://", "minio://", "file://", "sqlite://")


def split_address(text: str) -> tuple[str, str, str]:
    """Up to the slashes, the user info without its `@`, and the rest. In doubt, more counts as user info."""
    found = re.search(r"://|(?<=http):/|(?<=https):/", text, re.IGNORECASE)
    if not found:
        return "", "", text
    scheme, after = text[: found.end()], text[found.end() :]
    if "@" not in after or _starts_with_host(after) or (scheme.lower() in _WITHOUT_ACCOUNTS and _HOST.match(after)):
        return scheme, "", after
    if marked := _WITH_VARIABLE.match(after):
        return scheme, marked[1], after[marked.end() :]
    ends = [at.start() for at in re.finditer("@", after)]
    end = next((at for at in ends if at and _starts_with_host(after[at + 1 :])), ends[-1])
    return (scheme, after[:end], after[end + 1 :]) if end else (scheme, "", after)


def has_plain_host(text: str) -> bool:
    """Whether, by the standard, what follows the slashes is a host and a port."""
    return bool(_HOST.match(text))


def _starts_with_host(text: str) -> bool:
    return bool(_SURE_HOST.match(text) or (_HOST.match(text) and _FILE_WITH_AT.fullmatch(text)))
