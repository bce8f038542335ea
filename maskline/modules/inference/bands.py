"""Segments an image in bands of rows, so that the logits of a large one are never in memory whole."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.inference.drawing import Drawing, softmax
from maskline.modules.inference.resampling import at_own_size, at_working_size
from maskline.modules.inference.scenes import Scene
from maskline.modules.inference.tiling import logits_in_bands
from maskline.modules.serving.card import Card
from maskline.modules.serving.prediction import Segmenter

_MOST_WHOLE_VALUES = 2**24  # 67 MB as floats, of which a signature holds several copies


def fits_whole(card: Card, shape: tuple[int, ...]) -> bool:
    """Whether `segment`, which gives every class's probability at every pixel, needs little memory."""
    pixels = math.prod(shape[:2]) * max(1, card.geometry.scale) ** 2
    return pixels * max(len(card.classes), card.channels) <= _MOST_WHOLE_VALUES


def logits_of(model: Segmenter, scene: Scene, threads: int = 0) -> Iterator[np.ndarray]:
    """Bands of [classes, rows, width] at the scene's own size, from the top down."""
    working = at_working_size(scene, model.card.geometry)
    bands = logits_in_bands(model.network, working, model.card.geometry, threads)
    return at_own_size(bands, working.size, scene.size)


def segment_in_bands(
    model: Segmenter, raster: Raster, on_band: Callable[[slice, np.ndarray], None] | None = None
) -> np.ndarray:
    """Gives the mask. `on_band` gets each band's rows, and their probabilities as [rows, width, classes]."""
    drawing, top = Drawing(model.card), 0
    for logits in logits_of(model, Scene.of(raster, model.card)):
        drawing.add(logits)
        if on_band:
            on_band(slice(top, top + logits.shape[1]), softmax(logits).transpose(1, 2, 0))
        top += logits.shape[1]
    return np.concatenate(list(drawing.bands()))
