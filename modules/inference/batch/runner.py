"""From image files to mask files. Several images are under way at once, on the quickest runtime."""

import itertools
import platform
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from maskline.modules import events
from maskline.modules.cache import cache_folder
from maskline.modules.data.decoding.rasters import Raster, UnreadableError
from maskline.modules.data.decoding.scales import pixel_size_of, scale_of
from maskline.modules.data.decoding.stacks import open_stack
from maskline.modules.data.overlays import OBJECT_COLOURS, by_object, class_colours, overlay, to_rgb
from maskline.modules.environment import in_threads, usable_cores
from maskline.modules.events import Listener
from maskline.modules.exports.card import Card
from maskline.modules.exports.export_file import ExportError
from maskline.modules.files import atomic_write, remove_abandoned
from maskline.modules.inference.agreement import MOST_DIFFERING, compare
from maskline.modules.inference.batch.image_writers import (
    Picture,
    as_texts,
    content_digest,
    in_own_values,
    of_numbers,
    read_findings,
    read_stamp,
    with_nodata,
    write_png,
    write_tiff,
)
from maskline.modules.inference.batch.jobs import ImageJob
from maskline.modules.inference.batch.outline_writers import write_geojson, write_rois
from maskline.modules.inference.batch.region_table import RegionTable
from maskline.modules.inference.batch.stack_writers import write_stack
from maskline.modules.inference.model import Model, StoredModel
from maskline.modules.inference.predictor import logits_of
from maskline.modules.inference.runtimes import Runtime, has_openvino
from maskline.modules.inference.scenes import Scene, open_scene
from maskline.modules.inference.unfamiliarity import Examination, Unfamiliarity
from maskline.modules.inference.volumes import segmented, slicing_of, volumes_in
from maskline.modules.tasks import task_of
from maskline.modules.tasks.decoding import Judgement, MaskBuilder, Region, softmax

MOST_LANES = 8  # each holds an image
_WORTH_A_TRIAL = 100  # images; for fewer, starting OpenVINO takes longer than it can save
_TRIAL_IMAGES, _TRIAL_SIDE = 6, 768
_CLEAR_LEAD = 0.95

_WITH_SCALE = {"tiff", "probabilities", "objects", "geojson"}  # so another data.pixel_size writes them again
_OVERLAY_SIDE = 6000  # at most; a larger image is thinned


def lanes_for(jobs: list[ImageJob]) -> int:
    """Says how many images to predict at once. A core for each is quicker than all cores for one after another."""
    return min(usable_cores(), MOST_LANES, _amount(jobs))


def _amount(jobs: list[ImageJob]) -> int:
    return sum(_WORTH_A_TRIAL if job.tiff.huge else MOST_LANES if job.is_stack else 1 for job in jobs)


def _verdict_file(stored: StoredModel) -> Path | None:
    """Gives the file that remembers the fastest runtime, or None if there is no choice."""
    if not (stored.export and stored.export.card.export.format == "onnx" and has_openvino()):
        return None
    setting = [stored.digest, platform.node(), usable_cores(), *map(metadata.version, ("onnxruntime", "openvino"))]
    return cache_folder("runtimes", repr(setting))


def known_fastest(stored: StoredModel) -> Runtime | None:
    """Gives the fastest runtime from an earlier trial on this machine."""
    with suppress(OSError):
        if verdict := _verdict_file(stored):
            return "openvino" if verdict.read_text() == "openvino" else "onnxruntime"
    return None


def fastest_model(stored: StoredModel, jobs: list[ImageJob], lanes: int) -> Model:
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
    with suppress(OSError), atomic_write(verdict) as partial:
        partial.write_text(winner.runtime)
    return winner


def _trial_images(model: Model, jobs: list[ImageJob]) -> Iterator[Raster]:
    for job in jobs[:: max(1, len(jobs) // _TRIAL_IMAGES)][:_TRIAL_IMAGES]:
        with suppress(UnreadableError), open_scene(job.image, job.more_channels, job.tiff, model.card) as scene:
            top, left = (max(0, side - _TRIAL_SIDE) // 2 for side in scene.size)
            yield Raster(scene.rows(top, min(scene.size[0], top + _TRIAL_SIDE))[:, left : left + _TRIAL_SIDE].copy())


def _seconds(model: Model, images: list[Raster], lanes: int) -> float:
    started = time.perf_counter()
    scenes = [Scene.of(images[at % len(images)], model.card) for at in range(max(len(images), lanes))]
    deque(in_threads(lambda scene: deque(model.logits(scene), 0), scenes, lanes), 0)
    return time.perf_counter() - started


@dataclass(frozen=True)
class ImageOutcome:
    job: ImageJob
    stamp: str = ""
    skipped: bool = False
    problem: str | None = None
    regions: list[Region] | None = None  # if they were asked for
    unfamiliarity: Unfamiliarity | None = None
    judgement: Judgement | None = None


class Predictor:
    def __init__(
        self,
        model: Model,
        model_digest: str,
        lanes: int,
        table: RegionTable | None = None,
        pixel_size: str | None = None,
    ) -> None:
        self._pixel_size = pixel_size
        self._model, self._digest, self._lanes, self._table = model, model_digest, lanes, table

    def run(self, jobs: list[ImageJob], listener: Listener) -> list[ImageOutcome]:
        """Finishes every image that can be read. The outcomes are in the jobs' order."""
        outcomes: dict[int, ImageOutcome] = {}
        for folder in {path.parent for job in jobs for path in job.outputs.values()}:
            remove_abandoned(folder)

        def show(part: float = 0) -> None:
            note = f"{len(outcomes):,} of {len(jobs):,}" + (f", and {part:.0%} of the next" if part else "")
            done = len(outcomes) + part
            listener(events.progress("Predicting", done, len(jobs), note))

        usual, huge = ([job for job in jobs if (job.tiff.huge or job.is_stack) == kind] for kind in (False, True))
        # One thread more than the network has lanes, for the time that each spends on files.
        finished = in_threads(self._attempt, usual, self._lanes + 1)
        for outcome in itertools.chain(finished, (self._attempt(job, show) for job in huge)):
            outcomes[id(outcome.job)] = outcome
            if self._table and outcome.regions is not None and not outcome.skipped:
                self._table.remember(outcome.stamp, outcome.regions)
            show()
        ordered = [outcomes[id(job)] for job in jobs]
        if self._table:
            self._table.write((outcome.job.image, outcome.regions) for outcome in ordered)
        return ordered

    def _attempt(self, job: ImageJob, show: Callable[[float], None] = lambda _: None) -> ImageOutcome:
        stamp = ""
        try:
            stamp = f"{self._digest}:{content_digest([job.image, *job.more_channels])}"
            if self._pixel_size and job.outputs.keys() & _WITH_SCALE:
                stamp += f"@{self._pixel_size}"
            regions = self._table.known.get(stamp) if self._table else None
            is_done = all(read_stamp(path, whole=True) == stamp for path in job.outputs.values())
            if is_done and not (self._table and regions is None):
                judgement, found = read_findings(job.outputs["mask"])
                if judgement:
                    return ImageOutcome(job, stamp, True, regions=regions, unfamiliarity=found, judgement=judgement)
            if job.is_stack:
                return self._segment_stack(job, stamp, show)
            with open_scene(job.image, job.more_channels, job.tiff, self._model.card) as scene:
                return self._segment(job, scene, stamp, show)
        except UnreadableError as error:
            for path in job.outputs.values() if stamp else ():
                # A mask of what the file held before would pass for this one's.
                if (old := read_stamp(path)) and old.partition(":")[2] != stamp.partition(":")[2]:
                    path.unlink()
            return ImageOutcome(job, problem=f"{job.image} {error}.")

    def _segment_stack(self, job: ImageJob, stamp: str, show: Callable[[float], None]) -> ImageOutcome:
        pages = slicing_of(self._model.card).pages
        stacks = [open_stack(str(file), pages) for file in (job.image, *job.more_channels)]
        if None in stacks:
            raise UnreadableError("is a stack, but a file that holds another of its channels is not")
        volumes = volumes_in(list(filter(None, stacks)), self._model.card)
        with segmented(self._model, volumes, self._lanes + 1, show) as result:
            if path := job.outputs.get("objects"):
                write_stack(path, result, "pieces", stamp)
            write_stack(job.outputs["mask"], result, "mask", stamp)
        return ImageOutcome(job, stamp, regions=[*result.solids] if self._table else None, judgement=result.judgement)

    def _segment(self, job: ImageJob, scene: Scene, stamp: str, show: Callable[[float], None]) -> ImageOutcome:
        card, outputs, place = self._model.card, job.outputs, job.tiff.georeferencing
        is_measured = bool(self._table or "geojson" in outputs)
        scale = scale_of(job.image, self._pixel_size, card.pixel_size) if outputs.keys() & _WITH_SCALE else None
        drawing, examination = task_of(card).decoder(card, is_measured or "rois" in outputs), Examination(self._model)

        def drawn() -> Iterator[np.ndarray]:
            rows = 0
            for logits in logits_of(examination, scene, self._lanes if job.tiff.huge else 0):
                drawing.add(logits)
                rows += logits.shape[1]
                show(rows / scene.size[0])
                yield logits

        if path := outputs.get("probabilities"):
            bands = (softmax(logits[: len(card.classes)]).transpose(1, 2, 0) for logits in drawn())
            picture = Picture(scene.size, len(card.classes), np.dtype(np.float32), bands)
            write_tiff(path, with_nodata(picture, scene), stamp, place, scale)
        else:
            deque(drawn(), maxlen=0)
        if path := outputs.get("overlay"):
            write_png(path, overlay_of(scene, drawing, card), stamp)
        if path := outputs.get("tiff"):
            picture = in_own_values(scene.size, drawing.bands(), card.classes)
            write_tiff(
                path,
                with_nodata(picture, scene, [item.value for item in card.classes]),
                stamp,
                place,
                scale,
                tiled=job.tiff.huge,
            )
        found, judgement = examination.result(scene), drawing.judgement()
        regions = drawing.regions(scene.rows) if is_measured else []
        if path := outputs.get("objects"):
            picture = of_numbers(scene.size, drawing.numbers(), judgement.regions)
            write_tiff(path, with_nodata(picture, scene), stamp, place, scale)
        if path := outputs.get("geojson"):
            outlined, size = (
                zip(regions, drawing.patches(), strict=True),
                pixel_size_of(job.image, self._pixel_size, card.pixel_size),
            )
            write_geojson(path, outlined, job.image, stamp, size, bool(card.objects))
        if path := outputs.get("rois"):
            write_rois(path, drawing.patches(), card.class_names, stamp)
        write_png(
            outputs["mask"], in_own_values(scene.size, drawing.bands(), card.classes), stamp, as_texts(judgement, found)
        )
        return ImageOutcome(
            job, stamp, regions=regions if self._table else None, unfamiliarity=found, judgement=judgement
        )


def overlay_of(scene: Scene, drawing: MaskBuilder, card: Card, side: int = _OVERLAY_SIDE) -> Picture:
    """Colours each class, or each object if the model keeps them apart."""
    masks, colours, background = drawing.bands(), class_colours(len(card.classes), card.background), card.background
    if card.objects:
        masks, colours, background = (by_object(band) for band in drawing.numbers()), OBJECT_COLOURS, 0
    step, top, parts = -(-max(scene.size) // side), 0, []
    for mask in masks:
        kept = np.s_[-top % step :: step, ::step]
        parts.append((scene.rows(top, top + len(mask))[kept][..., :3].copy(), mask[kept].copy()))
        top += len(mask)
    image, mask = to_rgb(np.concatenate([part for part, _ in parts])), np.concatenate([part for _, part in parts])
    bands = (overlay(image[at : at + 256], mask[at : at + 256], colours, background) for at in range(0, len(mask), 256))
    return Picture((len(mask), mask.shape[1]), 3, np.dtype(np.uint8), bands, is_colour=True)
