"""Keeps passwords and tokens out of the config, which is logged, stored and compiled.

As the config is read, each moves to an environment variable, and `${NAME}` takes its place. Child processes inherit
the variable, and only the code that connects puts the two together again.
"""

import hashlib
import os
import re
from typing import Any

from maskline.modules.errors import InputError

_PREFIX = "MASKLINE_SECRET_"
_REFERENCE = re.compile(r"\$\{(\w+)\}")
_SECRET_NAME = r"[\w.-]*(?:pass|pwd|token|secret|sig|key|credential)[\w.-]*"
# A password runs to the last `@`, as people don't escape theirs; but `host:80/a@b` has none.
_IN_ADDRESS = re.compile(
    rf"(?:(?P<user>://[^/:\s]*:)(?!\d+/)(?P<password>.+)(?=@))|(?:(?P<name>[?&]{_SECRET_NAME}=)(?P<token>[^&#\s]+))",
    re.IGNORECASE,
)


def redacted(text: str) -> str:
    """For messages that may quote an address."""
    return _IN_ADDRESS.sub(lambda found: f"{found['user'] or found['name']}***", text) if "://" in text else text


def conceal(value: Any, key: str = "") -> Any:
    """In every address among these settings, and in `environment`'s variables that are named like secrets."""
    if isinstance(value, dict):
        named = [name for name in value if key == "environment" and re.fullmatch(_SECRET_NAME, str(name), re.I)]
        return {name: _moved(str(item), name) if name in named else conceal(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [conceal(item) for item in value]
    if not isinstance(value, str) or "://" not in value:
        return value

    def replace(found: re.Match[str]) -> str:
        before = found["user"] or found["name"]
        return before + _moved(found["password"] or found["token"], before + redacted(value))

    return _IN_ADDRESS.sub(replace, value)


def _moved(secret: str, place: str) -> str:
    """The name depends on the place alone, so it gives nothing away, and a new password changes no cache key."""
    if _REFERENCE.fullmatch(secret):
        return secret
    name = _PREFIX + hashlib.sha256(ascii(place).encode()).hexdigest()[:8].upper()
    os.environ[name] = secret
    return f"${{{name}}}"


def reveal(text: str) -> str:
    def value_of(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise InputError(
                f"The config has {found[0]} in place of a password or token, and that variable is not set.\n"
                f"Set {found[1]}, or give the setting again in full."
            )
        return os.environ[found[1]]

    return _REFERENCE.sub(value_of, text)


def variables_in(text: str) -> dict[str, str]:
    """What a process on another machine needs to reveal the text."""
    return {name: reveal(f"${{{name}}}") for name in _REFERENCE.findall(text)}
