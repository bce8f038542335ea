"""What is at a model's path, and which runtimes can run it."""

from dataclasses import dataclass
from pathlib import Path

from maskline.modules.errors import InputError
from maskline.modules.exports.files import ONNX_FILE, Export, read_export
from maskline.modules.inference.runtimes import Runtime
from maskline.modules.serving.card import Card, model_digest, read_card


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
            path, card, digest, ("tensorflow",), warning=f"{finding} TensorFlow runs the model, which is slower."
        )

    @classmethod
    def of(cls, export: Export, path: Path) -> "StoredModel":
        lite = export.card.export.format == "litert"
        return cls(path, export.card, export.checksum, ("litert",) if lite else ("onnxruntime", "openvino"), export)

    def runtime_for(self, asked: Runtime | None) -> Runtime:
        if asked and asked not in self.runtimes:
            raise InputError(f"{asked} can't run {self.path}.\nChoose from: {', '.join(self.runtimes)}.")
        return asked or self.runtimes[0]
