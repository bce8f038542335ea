"""An exported file: a network, then its card, then a checksum. Other programs read all three as their own format."""

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import xxhash

from maskline.modules.data.description import Stored
from maskline.modules.errors import InputError
from maskline.modules.exports.card import Card, parse_card

Format = Literal["onnx", "onnx-int8", "litert"]
ONNX_FILE = "assets.extra/model.onnx"  # in a SavedModel's folder
ONNX_OPSET = 17  # which runtimes have read since 2022
FEATURES_NAME = "maskline_features"  # a value inside an ONNX graph; the only output is the logits
_CARD_START = b'{"format_version":'  # no text inside the card can look like this, as its quotes would be escaped
_CHECKSUM_BYTES = 32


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
    """Whether Maskline wrote it, damaged or not."""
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
    """A library's message, which may run to pages, for use inside a sentence."""
    text = " ".join(str(error).split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
