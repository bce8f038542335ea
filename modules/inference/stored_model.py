"""What is at a model's path, and which runtimes can run it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from maskline.modules.errors import InputError, suggestion
from maskline.modules.exports.card import Card, model_digest, read_card
from maskline.modules.exports.export_file import ONNX_FILE, Export, read_export
from maskline.modules.inference.runtimes import Runtime

if TYPE_CHECKING:
    from maskline.modules.config.model import ModelConfig


def with_decisions(
    card: Card, thresholds: float | dict[str, float] | None = None, min_region: int | dict[str, int] | None = None
) -> Card:
    """The card with these settings in place of its own. A class that they don't name keeps its value."""
    foreground = [name for index, name in enumerate(card.class_names) if index != card.background]
    changes: dict[str, Any] = {}
    for key, stated, neutral in (("thresholds", thresholds, (0.5,)), ("min_region", min_region, (0, 1))):
        by_name = stated if isinstance(stated, dict) else {} if stated is None else dict.fromkeys(foreground, stated)
        for name in by_name:
            if name not in foreground:
                finding = "is the background" if name in card.class_names else "is not a class of this model"
                raise InputError(f"model.{key} names {name!r}, which {finding}.\n{suggestion(name, foreground)}")
        if by_name:
            changes[key] = {name: own for name, own in (getattr(card, key) | by_name).items() if own not in neutral}
    return card.model_copy(update=changes)


@dataclass(frozen=True)
class StoredModel:
    path: Path  # a SavedModel's folder, or an exported file
    card: Card
    digest: str  # of all that decides its answers
    runtimes: tuple[Runtime, ...]  # the usual one first
    export: Export | None = None
    warning: str | None = None  # why a folder's ONNX file is not used

    @classmethod
    def read(cls, path: Path) -> "StoredModel":
        if path.is_file():
            return cls.of(read_export(path), path)
        if not path.exists():
            raise InputError(f"{path} does not exist.\nGive a version number, a workdir, or a model's folder or file.")
        card, digest = read_card(path), model_digest(path)
        try:
            export = read_export(path / ONNX_FILE)
        except InputError as error:
            finding = str(error).partition("\n")[0]
        else:
            if (export.card.export.format, export.card.export.saved_model) == ("onnx", digest):
                return cls(path, card, digest, ("onnxruntime", "openvino", "tensorflow"), export)
            finding = f"{path / ONNX_FILE} was not made from the SavedModel as it is now."
        return cls(
            path,
            card,
            digest,
            ("tensorflow",),
            warning=f"{finding} So TensorFlow runs the model. The masks are the same, but it is slower.",
        )

    @classmethod
    def of(cls, export: Export, path: Path) -> "StoredModel":
        lite = export.card.export.format == "litert"
        return cls(path, export.card, export.checksum, ("litert",) if lite else ("onnxruntime", "openvino"), export)

    def deciding_by(self, settings: "ModelConfig") -> "StoredModel":
        """With the stated thresholds and smallest regions. Other masks come of that, so the digest changes too."""
        card = with_decisions(self.card, settings.thresholds, settings.min_region)
        if card == self.card:
            return self
        about = [self.digest, sorted(card.thresholds.items()), sorted(card.min_region.items())]
        return replace(self, card=card, digest=xxhash.xxh3_128_hexdigest(ascii(about).encode()))

    def runtime_for(self, asked: Runtime | None) -> Runtime:
        if asked and asked not in self.runtimes:
            raise InputError(f"{asked} can't run {self.path}.\nChoose --runtime from: {', '.join(self.runtimes)}.")
        return asked or self.runtimes[0]
