"""Times a model: for one image from its pixels to its mask, and its throughput."""

import itertools
import json
import math
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.events import Listener, with_progress
from maskline.modules.exports.card import Card
from maskline.modules.inference.model import Model, StoredModel
from maskline.modules.inference.predictor import segment_whole
from maskline.modules.inference.runtimes import Network, Prediction, Segmenter
from maskline.modules.preprocessing.geometry import Size

_LONGEST_SIDE = 1536  # that is timed; more tiles take longer in proportion
_ROUNDS, _SECONDS = (3, 15), 0.7

PERCENTILES = (50, 90, 95, 99)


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
    """Times the model on a plain image of this size, and gives the median, as `maskline benchmark` does."""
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


def summarise(seconds: Sequence[float], batch_size: int, warmup: int) -> dict:
    """Gives the throughput and latencies, from each batch's `seconds`. The first `warmup` batches are left out."""
    timed = np.array(seconds[warmup:])
    latencies = {"mean": timed.mean(), **{f"p{share}": np.percentile(timed, share) for share in PERCENTILES}}
    return {
        "batch_size": batch_size,
        "warmup": warmup,
        "iterations": len(timed),
        "images_per_second": round(batch_size / float(timed.mean()), 2),
        "latency_ms": {name: round(1000 * float(value), 2) for name, value in latencies.items()},
    }


def step_seconds(log: Path, batch_size: int) -> list[float]:
    """Reads each step's time from a run that logged all of them. Steps that were queued together share their time."""
    seconds: list[float] = []
    for entry in map(json.loads, log.read_bytes().splitlines()):
        if entry["kind"] == "train":
            seconds += [batch_size / entry["images_per_second"]] * (entry["step"] - len(seconds))
    return seconds


def inference_seconds(model: Segmenter, images: Iterable[Raster], count: int, listener: Listener) -> list[float]:
    """Times the model from pixels in memory to a mask at their size, one image at a time."""
    seconds = []
    for image in with_progress(itertools.islice(images, count), "Timing inference", count, listener):
        started = time.perf_counter()
        model.segment(image)
        seconds.append(time.perf_counter() - started)
    return seconds


def network_seconds(networks: Sequence[Network], windows: Sequence[np.ndarray], rounds: int = 4) -> list[float]:
    """Gives each network's best time for all the windows. They take turns, so that a busy moment hits them alike."""

    def once(network: Network) -> float:
        started = time.perf_counter()
        for window in windows:
            network(window)
        return time.perf_counter() - started

    return np.min([[once(network) for network in networks] for _ in range(rounds)], axis=0).tolist()
