"""The measures on which a candidate is held against an earlier model. On each of them, higher is better."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from maskline.modules.data.description import Description
from maskline.modules.evaluation.counts import REGION_SIZES
from maskline.modules.evaluation.gate.bootstrap import Ratios
from maskline.modules.evaluation.image_results import CANDIDATE, ImageResults

ON_EARLIER_IMAGES = " on the earlier test images"
_SMALL_SIZES = ("tiny", "small")
_RARE_IMAGES, _RARE_PIXELS = 0.5, 0.01  # a class is rare below either share of the test images
_MOST_RARE_CLASSES = 3  # more are pooled, since no model could prove itself on each of many


@dataclass(frozen=True)
class Rival:
    """An earlier model."""

    role: str  # its name in the image results
    name: str  # for people, such as `the live model`
    shared_classes: list[int]
    version: int | None = None
    judged: frozenset[str] = frozenset()  # the pictures that it was tested on, if their labels are still the same
    lost_classes: tuple[str, ...] = ()  # that it can predict, and the candidate can't


@dataclass(frozen=True)
class Measure:
    rule: str
    name: str
    scores: Callable[[str], Ratios]  # takes a model's role
    images: str = ""  # for people: the kind of test image that it rests on, such as ` with crack`
    is_whole: bool = False  # a class, a slice or a size: losing it always stops a release
    is_size: bool = False  # it counts the regions of one size
    needs_proof: bool = False
    earlier: np.ndarray | None = None  # [images] bool, if only those that the rival was tested on count
    known_values: dict[str, float] = field(default_factory=dict, init=False)

    def of(self, role: str) -> Ratios:
        return self.scores(role) if self.earlier is None else self.scores(role).within(self.earlier)

    def value(self, role: str) -> float:
        if role not in self.known_values:  # each reference is held against each other one
            self.known_values[role] = self.of(role).value
        return self.known_values[role]

    @property
    def support(self) -> int:
        """The number of test images that it rests on."""
        return int(np.count_nonzero(self.of(CANDIDATE).support.any(axis=1)))


def iou(results: ImageResults, classes: list[int], model: str) -> Ratios:
    return Ratios(*(array[:, classes] for array in results.overlaps(model)))


def _recall(results: ImageResults, classes: list[int], sizes: list[int], model: str) -> Ratios:
    found, total = results.regions(model)[:, classes][:, :, sizes].sum(axis=(1, 2)).T[..., None]
    return Ratios(found, total, total)


def cleared(results: ImageResults, model: str) -> Ratios:
    """The share of clean images with no false alarm."""
    clean = results.clean[:, None]
    return Ratios(clean - results.false_alarms(model)[:, None], clean, clean)


def free_of_stray_regions(results: ImageResults, model: str) -> Ratios:
    """The same for the other images, where a false alarm is a region apart from the labelled ones."""
    others = 1 - results.clean[:, None]
    return Ratios(others * (1 - results.stray_regions(model)[:, None]), others, others)


def _within(scores: Callable[[str], Ratios], images: np.ndarray, model: str) -> Ratios:
    return scores(model).within(images)


def measures_for(results: ImageResults, data: Description, rival: Rival) -> list[Measure]:
    """mIoU comes first. Any other is left out if no test image bears on it."""
    every = list(_on_all_images(results, data, rival.shared_classes))
    # New labels may share the candidate's fault, so the images from before them are judged by themselves too.
    earlier = np.array([image["picture"] in rival.judged for image in results.images])
    again = [
        replace(own, name=own.name + ON_EARLIER_IMAGES, is_whole=False, earlier=earlier)
        for own in every
        if own.rule != "max_false_alarm_rise"  # a clean image has no labels that could be drawn in another way
        and (own.needs_proof or own.rule == "max_class_drop")
        and own.of(CANDIDATE).denominators[~earlier].any()
    ]
    return [every[0], *(measure for measure in (*every[1:], *again) if measure.support)]


def _on_all_images(results: ImageResults, data: Description, shared: list[int]) -> Iterator[Measure]:
    names, slices, miou = data.class_names, results.distinct_slices(), partial(iou, results, shared)
    scope = "" if len(shared) == len(names) else " over the classes that both know"
    yield Measure("max_drop", f"mIoU{scope}", miou, needs_proof=True)
    for index in shared:
        scores = partial(iou, results, [index])
        yield Measure("max_class_drop", f"IoU of {names[index]}", scores, f" with {names[index]}", is_whole=True)
    for name, images in slices.items():
        scores = partial(_within, miou, images)
        yield Measure("max_slice_drop", f"mIoU on {name}{scope}", scores, f" of {name}", is_whole=True)

    foreground = [index for index in shared if index != data.background]
    yield from _recalls(results, names, foreground)
    for name, images in slices.items():
        scores = partial(_within, partial(_recall, results, foreground, list(range(len(REGION_SIZES)))), images)
        yield Measure("max_region_drop", f"recall of regions on {name}", scores, f" of {name}", is_whole=True)
    name = "share of clean images with no false alarm"
    yield Measure("max_false_alarm_rise", name, partial(cleared, results), " that are clean", needs_proof=True)


def _recalls(results: ImageResults, names: list[str], foreground: list[int]) -> Iterator[Measure]:
    def recall(what: str, classes: list[int], sizes: list[int], **kind: bool) -> Measure:
        scores = partial(_recall, results, classes, sizes)
        return Measure("max_region_drop", f"recall of {what}", scores, f" with {what}", **kind)  # type: ignore[arg-type]

    any_size, rare = list(range(len(REGION_SIZES))), _rare_classes(results, foreground)
    proven = rare if len(rare) <= _MOST_RARE_CLASSES else []
    several = foreground if len(foreground) > 1 else []
    whole = recall("regions", foreground, any_size, is_whole=True, needs_proof=bool(rare) and not several)
    yield whole if several else replace(whole, images=f" with {' or '.join(names[index] for index in foreground)}")
    for index in several:
        yield recall(f"{names[index]} regions", [index], any_size, is_whole=True, needs_proof=index in proven)
    if rare != proven:
        yield recall(f"the {len(rare)} rare classes' regions", rare, any_size, needs_proof=True)
    for at, size in enumerate(REGION_SIZES):
        yield recall(f"{size} regions", foreground, [at], is_whole=True, is_size=True, needs_proof=size in _SMALL_SIZES)
        yield from (recall(f"{size} {names[index]} regions", [index], [at], is_size=True) for index in several)


def _rare_classes(results: ImageResults, classes: list[int]) -> list[int]:
    true = results.overlaps(CANDIDATE)[2]  # [images, classes]
    is_rare = ((true > 0).mean(axis=0) < _RARE_IMAGES) | (true.sum(axis=0) < _RARE_PIXELS * true.sum())
    return [index for index in classes if is_rare[index] and true[:, index].any()]
