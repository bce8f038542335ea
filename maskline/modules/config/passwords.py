"""Keeps secrets out of the config, which is logged, stored and compiled.

As the config is read, whatever may be a secret moves to an environment variable, and `${NAME}` takes its place. Child
processes inherit the variable, and only the code that connects puts the two together again. A secret can have any
name, so a value stays only if it is known to be harmless.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Collection
from typing import Any

from maskline.modules.config.addresses import split_address
from maskline.modules.config.harmless import BUCKET_OPTIONS, is_harmless_option, is_harmless_variable
from maskline.modules.errors import InputError

SECRET_PREFIX = "MASKLINE_SECRET_"
REFERENCE = re.compile(r"\$\{(\w+)\}")
_QUERY_PART = re.compile(r"(?P<lead>[?&])(?:(?P<name>[^=&#\s]*)=)?(?P<value>[^&#\s]*)")
_BEAM_OPTION = re.compile(r"--(?P<name>\w+)=(?P<value>(?:(?! --).)+)", re.DOTALL)
# A path keeps only one of the two slashes.
_IN_TEXT = re.compile(r"(?:\b[a-z][\w+.-]{0,30}://|\bhttps?:/)(?:(?![\s,][\"'(]?[\w+.-]{1,30}://).)*", re.IGNORECASE)
_LEAST_SOUGHT = 8  # characters; a shorter value would be found in other words


class Public(str):
    """A setting from a compiled spec. All who may see it have seen it, and no variable follows it to other machines."""


def redacted(text: str) -> str:
    """For messages and logs, which may quote an address or a secret itself."""
    text = _IN_TEXT.sub(lambda found: _replaced(found[0], lambda *_: "***"), text)
    known = (value for name, value in os.environ.items() if name.startswith(SECRET_PREFIX))
    for secret in sorted((value for value in known if len(value) >= _LEAST_SOUGHT), key=len, reverse=True):
        text = re.sub(rf"(?<![\w/.-]){re.escape(secret)}(?![\w/-])", "***", text)
    return text


def conceal(value: Any, public: Collection[str] = (), key: str = "") -> Any:
    """`public` names the variables, Beam options and query parameters that the user has declared harmless."""
    if isinstance(value, dict) and key == "environment":
        return {
            name: _concealed_unless(name in public or is_harmless_variable(str(name), str(own)), own, name, public)
            for name, own in value.items()
        }
    if isinstance(value, dict):
        return {name: conceal(own, public, name) for name, own in value.items()}
    if isinstance(value, list | tuple):
        return [conceal(own, public, key) for own in value]
    if not isinstance(value, str) or isinstance(value, Public):
        return value
    if key == "beam_options" and (option := _BEAM_OPTION.fullmatch(value)):
        harmless = option["name"] in public or is_harmless_option(option["name"], option["value"])
        return f"--{option['name']}={_concealed_unless(harmless, option['value'], option['name'], public)}"
    if "://" not in value:
        return value
    place = _replaced(value, lambda *_: "***")
    return _replaced(value, lambda secret, part: _moved(secret, part + place), public)


def _concealed_unless(harmless: bool, value: Any, name: str, public: Collection[str]) -> Any:
    """Whoever writes `Bearer ${TOKEN}` has taken the secret out already."""
    if harmless or value in ("", None) or isinstance(value, Public) or REFERENCE.search(str(value)):
        return conceal(value, public)
    return _moved(str(value), name)


def _replaced(text: str, hide: Callable[[str, str], str], public: Collection[str] = ()) -> str:
    """The address's user info and query values. `hide` gets each, and the name of its part."""
    scheme, account, rest = split_address(text)
    user, colon, password = account.partition(":")
    if account and not REFERENCE.fullmatch(password):  # or the secret has been taken out already
        parts = ((user, "user"), (password, "password"))
        user, password = (hide(own, part) if own and not REFERENCE.fullmatch(own) else own for own, part in parts)
    if scheme.lower() in ("s3://", "minio://", "gs://"):
        public = [*public, *BUCKET_OPTIONS]

    def query_part(found: re.Match[str]) -> str:
        if not found["value"] or found["name"] in public or REFERENCE.search(found["value"]):
            return found[0]
        start = found[0].removesuffix(found["value"])
        return start + hide(found["value"], start)

    start = re.match(r"[^?\s]*(?=\?)" if not account or "?" not in account else "", rest)
    if start:  # the query ends at a space
        query, *after = re.split(r"(\s)", rest[start.end() :], maxsplit=1)
        rest = start[0] + _QUERY_PART.sub(query_part, query) + "".join(after)
    return f"{scheme}{user}{colon}{password}{'@' if account else ''}{rest}"


def _moved(secret: str, place: str) -> str:
    """The name depends on the place, so it gives nothing away, and a new password changes no cache key.

    Two addresses may differ in their secrets alone. Then the second takes the next name.
    """
    first = SECRET_PREFIX + hashlib.sha256(ascii(place).encode()).hexdigest()[:8].upper()
    names = itertools.chain([first], (f"{first}_{number}" for number in itertools.count(2)))
    return "${" + next(name for name in names if os.environ.setdefault(name, secret) == secret) + "}"


def reveal(text: str) -> str:
    def value_of(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise InputError(
                f"The config has {redacted(text)}, but the environment variable {found[1]} is not set. "
                "Saved configs have such variables in place of anything that may be a secret.\n"
                f"Set {found[1]}, or give the setting again in full."
            )
        return os.environ[found[1]]

    return REFERENCE.sub(value_of, text)


def variables_in(text: str) -> dict[str, str]:
    """What a process on another machine needs to reveal the text."""
    return {name: reveal(f"${{{name}}}") for name in REFERENCE.findall(text)}
