"""Chooses how `predict` runs a model: in how many lanes, and whether OpenVINO is quicker on this machine."""

import platform
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from maskline.modules.cache import cache_folder
from maskline.modules.data.decoding.rasters import Raster, UnreadableError
from maskline.modules.exports.export_file import ExportError
from maskline.modules.files import whole_or_not_at_all
from maskline.modules.inference.agreement import MOST_DIFFERING, compare
from maskline.modules.inference.batch.jobs import Job
from maskline.modules.inference.model import Model
from maskline.modules.inference.runtimes import Runtime, has_openvino
from maskline.modules.inference.scenes import Scene, open_scene
from maskline.modules.inference.stored_model import StoredModel
from maskline.modules.threads import in_threads, usable_cores

MOST_LANES = 8  # each holds an image
_WORTH_A_TRIAL = 100  # images; for fewer, starting OpenVINO takes longer than it can save
_TRIAL_IMAGES, _TRIAL_SIDE = 6, 768
_CLEAR_LEAD = 0.95


def lanes_for(jobs: list[Job]) -> int:
    """A core for each image is quicker than all cores for one image after another."""
    return min(usable_cores(), MOST_LANES, _amount(jobs))


def _amount(jobs: list[Job]) -> int:
    return sum(_WORTH_A_TRIAL if job.tiff.huge else 1 for job in jobs)


def _verdict_file(stored: StoredModel) -> Path | None:
    """None where there is no choice."""
    if not (stored.export and stored.export.card.export.format == "onnx" and has_openvino()):
        return None
    setting = [stored.digest, platform.node(), usable_cores(), *map(metadata.version, ("onnxruntime", "openvino"))]
    return cache_folder("runtimes", repr(setting))


def known_fastest(stored: StoredModel) -> Runtime | None:
    """From an earlier trial on this machine."""
    with suppress(OSError):
        if verdict := _verdict_file(stored):
            return "openvino" if verdict.read_text() == "openvino" else "onnxruntime"
    return None


def fastest_model(stored: StoredModel, jobs: list[Job], lanes: int) -> Model:
    if _amount(jobs) < _WORTH_A_TRIAL or not (verdict := _verdict_file(stored)):
        return Model(stored, lanes=lanes)
    if runtime := known_fastest(stored):
        return Model(stored, runtime, lanes)

    winner = usual = Model(stored, "onnxruntime", lanes)
    if not (images := list(_trial_images(usual, jobs))):
        return usual
    with suppress(ExportError, RuntimeError, ImportError, UnreadableError):  # then it is not the one
        other = Model(stored, "openvino", lanes)
        assert stored.export
        compare(usual, other, images).require(MOST_DIFFERING - stored.export.card.export.differing_share)
        times = [[_seconds(model, images, lanes) for model in (usual, other)] for _ in range(2)]
        usual_time, other_time = map(min, zip(*times, strict=True))
        winner = other if other_time < _CLEAR_LEAD * usual_time else usual
    with suppress(OSError), whole_or_not_at_all(verdict) as partial:
        partial.write_text(winner.runtime)
    return winner


def _trial_images(model: Model, jobs: list[Job]) -> Iterator[Raster]:
    for job in jobs[:: max(1, len(jobs) // _TRIAL_IMAGES)][:_TRIAL_IMAGES]:
        with suppress(UnreadableError), open_scene(job.image, job.more_channels, job.tiff, model.card) as scene:
            top, left = (max(0, side - _TRIAL_SIDE) // 2 for side in scene.size)
            yield Raster(scene.rows(top, min(scene.size[0], top + _TRIAL_SIDE))[:, left : left + _TRIAL_SIDE].copy())


def _seconds(model: Model, images: list[Raster], lanes: int) -> float:
    started = time.perf_counter()
    scenes = [Scene.of(images[at % len(images)], model.card) for at in range(max(len(images), lanes))]
    deque(in_threads(lambda scene: deque(model.logits(scene), 0), scenes, lanes), 0)
    return time.perf_counter() - started
