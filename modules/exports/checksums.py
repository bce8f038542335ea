"""Whether the files that decide a model's masks are still those that were made and published together."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from maskline.modules.errors import InputError
from maskline.modules.exports.card import CARD_FILE, model_digest
from maskline.modules.exports.export_file import ONNX_FILE, Export, read_export

GRAPH_FILE = "saved_model.pb"
WEIGHTS_FILE = "variables/variables.data-00000-of-00001"
RELEASE_FILE = "assets.extra/release.json"
# The ONNX file is last, so it is named as damaged only if the others are sound.
_CHECKED = (GRAPH_FILE, WEIGHTS_FILE, "variables/variables.index", CARD_FILE, ONNX_FILE)


@dataclass(frozen=True)
class Damage:
    file: Path
    finding: str

    def __str__(self) -> str:
        return f"{self.file} {self.finding}"


@dataclass(frozen=True)
class Intact:
    digest: str  # of the SavedModel and its card
    onnx: Export | None


def checksums_of(model: Path) -> dict[str, str]:
    present = [name for name in _CHECKED if (model / name).is_file()]
    return {name: xxhash.xxh3_128_hexdigest((model / name).read_bytes()) for name in present}


def published_checksums(model: Path) -> dict[str, str]:
    """Reads them from the folder's record of its release. A model that was never published has none."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return dict(json.loads((model / RELEASE_FILE).read_bytes())["checksums"])
    return {}


def verify(model: Path, published: Mapping[str, str]) -> Intact | Damage:
    """Checks a model's folder against its published checksums, and against its ONNX file.

    The ONNX file holds a checksum of itself, and one of the SavedModel and the card. That protects a model which is
    not published yet, and one from an earlier release, which recorded no checksums or only those of the SavedModel.
    """
    found = checksums_of(model) if published else {}
    for name in _CHECKED if CARD_FILE in published else published:
        if found.get(name) != published.get(name):
            return Damage(model / name, "is not the file that was published" if name in found else "is missing")
    digest = model_digest(model)
    if not (model / ONNX_FILE).exists():
        return Intact(digest, None)
    try:
        onnx = read_export(model / ONNX_FILE)
    except InputError:
        return Damage(model / ONNX_FILE, "is cut short, or was changed")
    if (onnx.card.export.format, onnx.card.export.saved_model) != ("onnx", digest):
        others = "model.onnx" if published else "the SavedModel or model.onnx"
        return Damage(model / CARD_FILE, f"was changed after training, or else {others} was")
    return Intact(digest, onnx)
