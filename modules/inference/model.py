"""What is at a model's path, and the model itself, ready to segment images on any runtime."""

import os
import shlex
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from PIL import Image

from maskline.modules.config.data import Pages
from maskline.modules.data.decoding.images import as_image, read_image
from maskline.modules.data.decoding.rasters import Raster, UnreadableError, from_pillow, upright_pillow
from maskline.modules.data.decoding.stacks import Stack, open_stack
from maskline.modules.errors import InputError, suggestion
from maskline.modules.exports.card import CARD_FILE, Card, read_card, thresholds_below
from maskline.modules.exports.export_file import Damage, Export, Format, published_checksums, read_export, verify
from maskline.modules.inference.predictor import logits_of, segment_whole
from maskline.modules.inference.runtimes import Outputs, Prediction, Runtime, SavedModel, load_network
from maskline.modules.inference.scenes import Scene, require_flat_model
from maskline.modules.inference.volumes import VolumePrediction, segmented, slicing_of, volumes_in

if TYPE_CHECKING:
    from maskline.modules.config.model import ModelConfig

_RUNTIMES: dict[Format, tuple[Runtime, ...]] = {
    "onnx": ("onnxruntime", "openvino", "openvino-bf16"),
    "onnx-int8": ("onnxruntime", "openvino"),
    "litert": ("litert",),
}


def with_decisions(
    card: Card,
    thresholds: float | dict[str, float] | None = None,
    min_region: int | dict[str, int] | None = None,
    min_score: float | None = None,
) -> Card:
    """Gives the card with these settings in place of its own. A class that they don't name keeps its value.

    Thresholds and smallest regions that are both given decide alone, so the card's least score is then dropped.
    """
    foreground = [name for index, name in enumerate(card.class_names) if index != card.background]
    changes: dict[str, Any] = {}
    if min_score is not None or (thresholds is not None and min_region is not None):
        changes["min_score"] = min_score
    if min_score is not None:
        changes["thresholds"] = thresholds_below(min_score, card.thresholds, foreground)
    for key, stated, neutral in (("thresholds", thresholds, (0.5,)), ("min_region", min_region, (0, 1))):
        by_name = stated if isinstance(stated, dict) else {} if stated is None else dict.fromkeys(foreground, stated)
        for name in by_name:
            if name not in foreground:
                finding = "is the background" if name in card.class_names else "is not a class of this model"
                raise InputError(f"model.{key} names {name!r}, which {finding}.\n{suggestion(name, foreground)}")
        if by_name:
            values = changes.get(key, getattr(card, key)) | by_name
            changes[key] = {name: value for name, value in values.items() if value not in neutral}
    return card.model_copy(update=changes)


@dataclass(frozen=True)
class StoredModel:
    path: Path  # a SavedModel's folder, or an exported file
    card: Card
    digest: str  # of all that decides its answers
    runtimes: tuple[Runtime, ...]  # the usual one first
    export: Export | None = None
    warning: str | None = None  # if a folder has no ONNX file

    @classmethod
    def read(cls, path: Path) -> "StoredModel":
        if path.is_file():
            return cls.of(read_export(path), path)
        if not path.exists():
            raise InputError(f"{path} does not exist.\nGive a version number, a workdir, or a model's folder or file.")
        card, found = read_card(path), verify(path, published_checksums(path))
        if isinstance(found, Damage):
            raise InputError(f"The model is damaged: {found}.\n{_how_to_mend(path, found)}")
        if found.onnx:
            return cls(path, card, found.digest, (*_RUNTIMES["onnx"], "tensorflow"), found.onnx)
        warning = f"{path} has no ONNX file. So TensorFlow runs the model, which is slower."
        return cls(path, card, found.digest, ("tensorflow",), warning=warning)

    @classmethod
    def of(cls, export: Export, path: Path) -> "StoredModel":
        return cls(path, export.card, export.checksum, _RUNTIMES[export.card.export.format], export)

    def deciding_by(self, settings: "ModelConfig") -> "StoredModel":
        """Applies the stated thresholds and smallest regions. Other masks come of that, so the digest changes too."""
        card = with_decisions(self.card, settings.thresholds, settings.min_region, settings.min_score)
        if card == self.card:
            return self
        about = [self.digest, sorted(card.thresholds.items()), sorted(card.min_region.items()), card.min_score]
        return replace(self, card=card, digest=xxhash.xxh3_128_hexdigest(ascii(about).encode()))

    def reading_pages_as(self, pages: Pages | None) -> "StoredModel":
        """Applies data.pages, in place of what the model's own data was."""
        if pages in (None, slicing_of(self.card).pages):
            return self
        card = self.card.model_copy(update={"slicing": slicing_of(self.card).model_copy(update={"pages": pages})})
        return replace(self, card=card, digest=xxhash.xxh3_128_hexdigest(f"{self.digest} {pages}".encode()))

    def rounded_by(self, runtime: Runtime | None) -> "StoredModel":
        """Gives another digest for a runtime whose masks must not pass for the model's exact ones."""
        if runtime != "openvino-bf16":
            return self
        return replace(self, digest=xxhash.xxh3_128_hexdigest(f"{self.digest} {runtime}".encode()))

    def runtime_for(self, asked: Runtime | None) -> Runtime:
        if asked and asked not in self.runtimes:
            raise InputError(f"{asked} can't run {self.path}.\nChoose --runtime from: {', '.join(self.runtimes)}.")
        if asked == "openvino-bf16" and self.card.dtype != "uint8":  # it may round the pixels before it centres them
            raise InputError(
                f"{self.path} takes {self.card.dtype} images, and {asked} keeps only 8 bits of a pixel's value.\n"
                "Leave out --runtime, or use --runtime openvino."
            )
        return asked or self.runtimes[0]


def _how_to_mend(model: Path, damage: Damage) -> str:
    fix, workdir = "Restore the model's folder from a backup.", model.absolute().parent.parent
    if model.name.isdigit() and (workdir / "format.json").exists():
        command = f"maskline rollback {model.name} --workdir {shlex.quote(str(workdir))}"
        fix += f" Or, if version {model.name} is the live one, serve an intact copy of it: `{command}`."
    if damage.file == model / CARD_FILE:
        fix += "\nTo get other masks, don't edit the card. Use --set model.thresholds=... or --set model.min_region=..."
    return fix


class Model:
    """Call it with an image. Threads may share one."""

    def __init__(self, stored: StoredModel, runtime: Runtime | None = None, lanes: int = 1) -> None:
        self.path: Path = stored.path
        self.card: Card = stored.card
        self.class_names: tuple[str, ...] = stored.card.class_names
        self.runtime: Runtime = stored.runtime_for(runtime)
        self._saved_model = saved_model = SavedModel(stored.path) if self.runtime == "tensorflow" else None
        self.outputs: Outputs
        if saved_model:
            self.outputs = saved_model.outputs
        else:
            assert stored.export
            self.outputs = load_network(stored.export, self.runtime, lanes)

    @classmethod
    def load(cls, path: Path, runtime: Runtime | None = None) -> "Model":
        stored = StoredModel.read(path)
        if stored.warning and runtime is None:
            warnings.warn(stored.warning, stacklevel=3)
        return cls(stored, runtime)

    def __call__(self, image: str | os.PathLike[str] | Image.Image | np.ndarray) -> Prediction:
        """Segments a file, a Pillow image, or an array of [height, width] or [height, width, channels]."""
        with _naming(image):
            if isinstance(image, np.ndarray):
                if image.ndim not in (2, 3) or not image.size:
                    raise UnreadableError(f"has the shape {image.shape}, not [height, width, channels]")
                raster = as_image(Raster(np.atleast_3d(image)))
            elif isinstance(image, Image.Image):
                raster = as_image(upright_pillow(image, from_pillow(image)))
            elif open_stack(str(path := Path(image).expanduser())):
                raise UnreadableError("is a stack; give it to the model's method `volume`")
            else:
                raster = read_image(path)
            require_flat_model(self.card)
            return self.segment(raster)

    def volume(
        self, stack: str | os.PathLike[str] | np.ndarray, spacing: Sequence[float] | None = None
    ) -> VolumePrediction:
        """Segments a TIFF stack, a NIfTI file, or an array of [depth, height, width] with or without channels.

        `spacing` is that of an array, in millimetres along its first three axes.
        """
        with _naming(stack):
            if isinstance(stack, np.ndarray):
                opened = _held(stack, spacing, self.card)
            elif not (opened := open_stack(str(Path(stack).expanduser()))):  # type: ignore[assignment]
                read_image(Path(stack).expanduser())  # which says if it can't be read at all
                raise UnreadableError("is a single image, and not a stack")
            if not (opened.is_nifti or slicing_of(self.card).pages):
                opened = opened.named("Z")
            with segmented(self, volumes_in([opened], self.card)) as result:
                return result.prediction()

    def network(self, images: np.ndarray) -> np.ndarray:
        return self.outputs(images)[0]

    def segment(self, raster: Raster) -> Prediction:
        # The signature has the model's own thresholds inside, and knows nothing of nodata.
        if self._saved_model and self._saved_model.card == self.card and raster.missing is None:
            return self._saved_model.segment(raster)
        return segment_whole(self, raster)

    def logits(self, scene: Scene, threads: int = 0) -> Iterator[np.ndarray]:
        """Gives bands of [classes, rows, width] at the scene's own size, from the top down."""
        return logits_of(self, scene, threads)


@contextmanager
def _naming(given: object) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        name = given if isinstance(given, str | os.PathLike) else "The image"
        raise InputError(f"{name} {error}.\nGive an image like those that the model was trained on.") from error


def _held(array: np.ndarray, spacing: Sequence[float] | None, card: Card) -> Stack:
    if array.ndim not in (3, 4) or not array.size:
        raise UnreadableError(f"has the shape {array.shape}, not [depth, height, width] or the same with channels")
    if slicing_of(card).is_oriented:
        raise UnreadableError("is an array, which doesn't say where the subject's left and front are; give the file")
    sides = dict(zip("ZYX", spacing or (), strict=False))
    return Stack("", "ZYXC"[: array.ndim], array.shape, array.dtype.str, sides=sides, unit="mm", held=array)
