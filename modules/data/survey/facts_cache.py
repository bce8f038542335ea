"""The facts of pairs that an earlier run decoded, by the content of their files. Hashing is far quicker."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import astuple, fields
from importlib.metadata import version
from pathlib import Path

import numpy as np
import xxhash

from maskline.modules import methods
from maskline.modules.data.decoding.masks import MaskFile
from maskline.modules.data.decoding.pair_facts import Facts
from maskline.modules.data.decoding.rasters import UnreadableError, read_image_file
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.problems import Problem
from maskline.modules.digests import digest

_DECODERS = ("pillow", "imagecodecs", "tifffile")


def _key(pair: Pair) -> str | None:
    """None for drawn shapes, which rest on more than a file's content, and for a file that can't be read."""
    if not isinstance(pair.mask, MaskFile | None):
        return None
    files = [pair.image, *pair.more_channels, pair.mask.path if pair.mask else None]
    try:
        return digest([file and xxhash.xxh3_128_hexdigest(read_image_file(Path(file))) for file in files])[:32]
    except UnreadableError:
        return None


class FactsCache:
    def __init__(self, file: Path) -> None:
        """A file that is missing, damaged or from another method knows nothing."""
        self._readers = digest([methods.READING, [own.name for own in fields(Facts)], *map(version, _DECODERS)])
        self._facts: dict[str, Facts] = {}
        self.changed = False
        with suppress(OSError, ValueError):
            seal, _, body = file.read_text("ascii").partition("\n")
            if seal == digest([self._readers, body]):
                self._facts = {key: _decoded(values) for key, values in json.loads(body).items()}

    def of(self, pair: Pair) -> Facts | None:
        return self._facts.get(_key(pair) or "") if self._facts else None

    def findings(
        self, pairs: list[Pair], inspect: Callable[[list[Pair]], Iterable[Facts | Problem]]
    ) -> list[Facts | Problem]:
        """Inspects only the pairs that are new, and forgets those that are gone."""
        keys = list(map(_key, pairs))
        found: dict[int, Facts | Problem] = {at: self._facts[key] for at, key in enumerate(keys) if key in self._facts}
        before, self._facts = self._facts.keys(), {key: self._facts[key] for key in keys if key in self._facts}
        new = [at for at in range(len(pairs)) if at not in found]
        for at, finding in zip(new, inspect([pairs[at] for at in new]), strict=True):
            found[at] = finding
            if (key := keys[at]) and isinstance(finding, Facts) and key == _key(pairs[at]):  # not changed meanwhile
                self._facts[key] = finding
        self.changed = self._facts.keys() != before
        return [found[at] for at in range(len(pairs))]

    def as_text(self) -> str:
        body = json.dumps({key: astuple(own) for key, own in self._facts.items()}, default=_encoded)
        return f"{digest([self._readers, body])}\n{body}"


def _encoded(value: bytes | np.generic) -> object:
    return [value.hex()] if isinstance(value, bytes) else value.item()


def _decoded(values: list) -> Facts:
    return Facts(*(bytes.fromhex(*value) if isinstance(value, list) else value for value in values))  # type: ignore[arg-type]
