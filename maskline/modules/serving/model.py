"""Calls an exported model, as any client would."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from maskline.modules.cache import plain_path
from maskline.modules.data.images import as_image, conform, read_image
from maskline.modules.data.rasters import Raster, UnreadableError, from_pillow
from maskline.modules.environment import tensorflow_environment
from maskline.modules.errors import InputError
from maskline.modules.serving.card import read_card


@dataclass(frozen=True)
class Prediction:
    mask: np.ndarray  # [height, width] uint8, positions in class_names
    probabilities: np.ndarray  # [height, width, classes] float32
    class_names: tuple[str, ...]


class Model:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.card = read_card(path)
        self.class_names = tuple(item.name for item in self.card.classes)

        os.environ.update(tensorflow_environment() | os.environ)
        import tensorflow as tf  # only now, so that a wrong path is refused at once

        try:
            self._saved_model = tf.saved_model.load(str(plain_path(path)))
        except Exception as error:  # TensorFlow raises many kinds for a damaged folder
            raise InputError(f"{path} can't be loaded: {error}\nRestore it, or choose another version.") from error

    def __call__(self, image: str | os.PathLike[str] | Image.Image | np.ndarray) -> Prediction:
        """Segments a file, a Pillow image, or an array of [height, width] or [height, width, channels]."""
        try:
            if isinstance(image, np.ndarray):
                if image.ndim not in (2, 3) or not image.size:
                    raise UnreadableError(f"has the shape {image.shape}, not [height, width, channels]")
                raster = as_image(Raster(np.atleast_3d(image)))
            elif isinstance(image, Image.Image):
                raster = as_image(from_pillow(image))
            else:
                raster = read_image(Path(image))
            return self.segment(raster)
        except UnreadableError as error:
            name = image if isinstance(image, str | os.PathLike) else "The image"
            raise InputError(f"{name} {error}.\nGive an image like those that the model was trained on.") from error

    def segment(self, raster: Raster) -> Prediction:
        pixels = conform(raster, self.card.channels, self.card.dtype).astype(np.float32)
        outputs = self._saved_model.signatures["pixels"](image=pixels)
        return Prediction(outputs["mask"].numpy().astype(np.uint8), outputs["probabilities"].numpy(), self.class_names)

    def segment_files(self, contents: Sequence[bytes]) -> list[bytes]:
        """JPEG or PNG files in, PNGs of class indices out."""
        files = np.array(contents, dtype=object)
        return self._saved_model.signatures["serving_default"](image_bytes=files)["mask_bytes"].numpy().tolist()
