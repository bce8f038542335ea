"""How long a model takes for one image on this machine, from its pixels in memory to its mask."""

import math
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.exports.card import Card
from maskline.modules.inference.bands import segment_whole
from maskline.modules.inference.model import Model
from maskline.modules.inference.prediction import Prediction, Segmenter
from maskline.modules.inference.runtimes import Network
from maskline.modules.inference.stored_model import StoredModel
from maskline.modules.preprocessing.geometry import Size

_LONGEST_SIDE = 1536  # that is timed; more tiles take longer in proportion
_ROUNDS, _SECONDS = (3, 15), 0.7


@dataclass
class BareModel:
    """A network that has no file."""

    card: Card
    network: Network

    def segment(self, raster: Raster) -> Prediction:
        return segment_whole(self, raster)


def milliseconds_of_stored(model: Path, size: Size) -> float:
    return milliseconds_for(Model(StoredModel.read(model)), size)


def milliseconds_for(model: Segmenter, size: Size) -> float:
    """The median, as `maskline benchmark` measures it, on a plain image of this size."""
    card = model.card
    timed = tuple(min(side, _LONGEST_SIDE) for side in size) if card.geometry.mode == "tiles" else size
    image = Raster(np.full((*timed, card.channels), card.normalisation.mean).astype(card.dtype))
    model.segment(image)  # the first call sets the runtime up
    seconds: list[float] = []
    while len(seconds) < _ROUNDS[0] or (len(seconds) < _ROUNDS[1] and sum(seconds) < _SECONDS):
        started = time.perf_counter()
        model.segment(image)
        seconds.append(time.perf_counter() - started)
    return round(1000 * statistics.median(seconds) * math.prod(size) / math.prod(timed), 1)
