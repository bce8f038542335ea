"""A model in any format, ready to segment images."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from maskline.modules.data.decoding.images import as_image, read_image
from maskline.modules.data.decoding.rasters import Raster, UnreadableError, from_pillow, upright_pillow
from maskline.modules.errors import InputError
from maskline.modules.exports.card import Card
from maskline.modules.inference.bands import logits_of, segment_whole
from maskline.modules.inference.prediction import Prediction
from maskline.modules.inference.runtimes import Outputs, Runtime, load_network
from maskline.modules.inference.scenes import Scene
from maskline.modules.inference.stored_model import StoredModel
from maskline.modules.inference.tensorflow_runtime import SavedModel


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
        try:
            if isinstance(image, np.ndarray):
                if image.ndim not in (2, 3) or not image.size:
                    raise UnreadableError(f"has the shape {image.shape}, not [height, width, channels]")
                raster = as_image(Raster(np.atleast_3d(image)))
            elif isinstance(image, Image.Image):
                raster = as_image(upright_pillow(image, from_pillow(image)))
            else:
                raster = read_image(Path(image).expanduser())
            return self.segment(raster)
        except UnreadableError as error:
            name = image if isinstance(image, str | os.PathLike) else "The image"
            raise InputError(f"{name} {error}.\nGive an image like those that the model was trained on.") from error

    def network(self, images: np.ndarray) -> np.ndarray:
        return self.outputs(images)[0]

    def segment(self, raster: Raster) -> Prediction:
        # The signature has the model's own thresholds inside, and knows nothing of nodata.
        if self._saved_model and self._saved_model.card == self.card and raster.missing is None:
            return self._saved_model.segment(raster)
        return segment_whole(self, raster)

    def logits(self, scene: Scene, threads: int = 0) -> Iterator[np.ndarray]:
        """Bands of [classes, rows, width] at the scene's own size, from the top down."""
        return logits_of(self, scene, threads)
