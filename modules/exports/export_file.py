"""An exported file (a network, its card and a checksum), and the checksums of a model's folder."""

import io
import json
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import xxhash

from maskline.modules.data.description import Stored
from maskline.modules.errors import InputError
from maskline.modules.exports.card import CARD_FILE, Card, model_digest, parse_card

Format = Literal["onnx", "onnx-int8", "litert"]
ONNX_FILE = "assets.extra/model.onnx"  # in a SavedModel's folder
ONNX_OPSET = 17  # which runtimes have read since 2022
FEATURES_NAME = "maskline_features"  # a value inside an ONNX graph; the only output is the logits
_CARD_START = b'{"format_version":'  # no text inside the card can look like this, as its quotes would be escaped
_CHECKSUM_BYTES = 32

GRAPH_FILE = "saved_model.pb"
WEIGHTS_FILE = "variables/variables.data-00000-of-00001"
RELEASE_FILE = "assets.extra/release.json"
# The ONNX file is last, so it is named as damaged only if the others are sound.
_CHECKED = (GRAPH_FILE, WEIGHTS_FILE, "variables/variables.index", CARD_FILE, ONNX_FILE)


class Origin(Stored):
    format: Format
    saved_model: str  # its digest
    checked_images: int = 0
    differing_share: float = 0.0  # of their pixels


class ExportCard(Card):
    export: Origin


@dataclass(frozen=True)
class Export:
    content: bytes
    card: ExportCard

    @property
    def checksum(self) -> str:
        return self.content[-_CHECKSUM_BYTES:].decode("latin-1")


def seal(network: bytes, card: ExportCard) -> Export:
    text, blank = json.dumps(card.model_dump(mode="json"), separators=(",", ":")), "0" * _CHECKSUM_BYTES
    if card.export.format == "litert":  # its convention for files that go with a model is a ZIP archive at the end
        buffer = io.BytesIO(network)
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.writestr(zipfile.ZipInfo("maskline.json"), text)
            archive.comment = blank.encode()
        content = buffer.getvalue()
    else:  # protocol buffers that follow each other are read as one
        import onnx

        entries = [{"key": "maskline", "value": text}, {"key": "maskline_checksum", "value": blank}]
        content = network + onnx.ModelProto(metadata_props=entries).SerializeToString()  # type: ignore[arg-type]
    return Export(content[:-_CHECKSUM_BYTES] + _checksum(content), card)


def _checksum(content: bytes) -> bytes:
    return xxhash.xxh3_128_hexdigest(memoryview(content)[:-_CHECKSUM_BYTES]).encode()


def is_export(path: Path) -> bool:
    """Says whether Maskline wrote it, damaged or not."""
    content = path.read_bytes()
    return _CARD_START in content and b',"export":{"format":' in content  # other JSON files have a format_version too


def read_export(path: Path) -> Export:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"{path} can't be read: {error.strerror}.\nGive a version number, or a model's path."
        ) from error
    if content[-_CHECKSUM_BYTES:] != _checksum(content):
        finding = (
            "was changed or damaged after its export" if _CARD_START in content else "is not a whole Maskline model"
        )
        raise InputError(f"{path} {finding}.\nWrite one with `maskline export`.")
    fields, _ = json.JSONDecoder().raw_decode(content[content.rindex(_CARD_START) :].decode("latin-1"))
    return Export(content, parse_card(ExportCard, fields, path))


class ExportError(Exception):
    """An export is not fit for use, and the message says why."""


def in_one_line(error: Exception | str) -> str:
    """Shortens a library's message, which may run to pages, for use inside a sentence."""
    text = " ".join(str(error).split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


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
