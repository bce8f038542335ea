"""From image files to mask files. Several images are under way at once, so reading, inference and writing overlap."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.overlays import class_colours, overlay, to_rgb
from maskline.modules.events import Listener
from maskline.modules.exports.card import Card
from maskline.modules.inference.bands import logits_of
from maskline.modules.inference.batch.image_writers import Picture, in_own_values, with_nodata, write_png, write_tiff
from maskline.modules.inference.batch.jobs import Job
from maskline.modules.inference.batch.region_outlines import write_geojson
from maskline.modules.inference.batch.region_table import RegionTable
from maskline.modules.inference.batch.stamps import content_digest, read_stamp, read_unfamiliarity
from maskline.modules.inference.decision import MaskBuilder, Region, softmax
from maskline.modules.inference.model import Model
from maskline.modules.inference.scenes import Scene, open_scene
from maskline.modules.inference.unfamiliarity.examination import Examination, Unfamiliarity
from maskline.modules.threads import in_threads

_OVERLAY_SIDE = 6000  # at most; a larger image is thinned


@dataclass(frozen=True)
class Outcome:
    job: Job
    stamp: str = ""
    skipped: bool = False
    problem: str | None = None
    regions: list[Region] | None = None  # if they were asked for
    unfamiliarity: Unfamiliarity | None = None


class Predictor:
    def __init__(self, model: Model, model_digest: str, lanes: int, table: RegionTable | None = None) -> None:
        self._model, self._digest, self._lanes, self._table = model, model_digest, lanes, table

    def run(self, jobs: list[Job], listener: Listener) -> list[Outcome]:
        """Finishes every image that can be read. The outcomes are in the jobs' order."""
        outcomes: dict[int, Outcome] = {}

        def show(part: float = 0) -> None:
            note = f"{len(outcomes):,} of {len(jobs):,}" + (f", and {part:.0%} of the next" if part else "")
            done = len(outcomes) + part
            listener({"kind": "progress", "task": "Predicting", "done": done, "total": len(jobs), "note": note})

        usual, huge = ([job for job in jobs if job.tiff.huge == kind] for kind in (False, True))
        # One thread more than the network has lanes, for the time that each spends on files.
        finished = in_threads(self._attempt, usual, self._lanes + 1)
        for outcome in itertools.chain(finished, (self._attempt(job, show) for job in huge)):
            outcomes[id(outcome.job)] = outcome
            if self._table and outcome.regions is not None and not outcome.skipped:
                self._table.remember(outcome.stamp, outcome.regions)
            show()
        ordered = [outcomes[id(job)] for job in jobs]
        if self._table:
            self._table.write((own.job.image, own.regions) for own in ordered)
        return ordered

    def _attempt(self, job: Job, show: Callable[[float], None] = lambda _: None) -> Outcome:
        stamp = ""
        try:
            stamp = f"{self._digest}:{content_digest([job.image, *job.more_channels])}"
            regions = self._table.known.get(stamp) if self._table else None
            is_done = all(read_stamp(path, whole=True) == stamp for path in job.outputs.values())
            if is_done and not (self._table and regions is None):
                found = read_unfamiliarity(job.outputs["mask"])
                return Outcome(job, stamp, skipped=True, regions=regions, unfamiliarity=found)
            with open_scene(job.image, job.more_channels, job.tiff, self._model.card) as scene:
                return self._segment(job, scene, stamp, show)
        except UnreadableError as error:
            for path in job.outputs.values() if stamp else ():
                # A mask of what the file held before would pass for this one's.
                if (old := read_stamp(path)) and old.partition(":")[2] != stamp.partition(":")[2]:
                    path.unlink()
            return Outcome(job, problem=f"{job.image} {error}.")

    def _segment(self, job: Job, scene: Scene, stamp: str, show: Callable[[float], None]) -> Outcome:
        card, outputs, place = self._model.card, job.outputs, job.tiff.georeferencing
        drawing, examination = MaskBuilder(card, with_regions=bool(self._table)), Examination(self._model)

        def drawn() -> Iterator[np.ndarray]:
            rows = 0
            for logits in logits_of(examination, scene, self._lanes if job.tiff.huge else 0):
                drawing.add(logits)
                rows += logits.shape[1]
                show(rows / scene.size[0])
                yield logits

        if path := outputs.get("probabilities"):
            bands = (softmax(logits).transpose(1, 2, 0) for logits in drawn())
            picture = Picture(scene.size, len(card.classes), np.dtype(np.float32), bands)
            write_tiff(path, with_nodata(picture, scene), stamp, place)
        else:
            deque(drawn(), maxlen=0)
        if path := outputs.get("overlay"):
            write_png(path, overlay_of(scene, drawing.bands(), card), stamp)
        if path := outputs.get("tiff"):
            picture = in_own_values(scene.size, drawing.bands(), card.classes)
            write_tiff(path, with_nodata(picture, scene, [item.value for item in card.classes]), stamp, place)
        if path := outputs.get("geojson"):
            write_geojson(path, np.concatenate(list(drawing.bands())), card, job.image, stamp)
        found = examination.result(scene)
        write_png(outputs["mask"], in_own_values(scene.size, drawing.bands(), card.classes), stamp, found)
        return Outcome(job, stamp, regions=drawing.regions() if self._table else None, unfamiliarity=found)


def overlay_of(scene: Scene, masks: Iterable[np.ndarray], card: Card, side: int = _OVERLAY_SIDE) -> Picture:
    step, top, parts = -(-max(scene.size) // side), 0, []
    for mask in masks:
        kept = np.s_[-top % step :: step, ::step]
        parts.append((scene.rows(top, top + len(mask))[kept][..., :3].copy(), mask[kept].copy()))
        top += len(mask)
    image, mask = to_rgb(np.concatenate([own for own, _ in parts])), np.concatenate([own for _, own in parts])
    colours, starts = class_colours(len(card.classes), card.background), range(0, len(mask), 256)
    bands = (overlay(image[at : at + 256], mask[at : at + 256], colours, card.background) for at in starts)
    return Picture((len(mask), mask.shape[1]), 3, np.dtype(np.uint8), bands, is_colour=True)
