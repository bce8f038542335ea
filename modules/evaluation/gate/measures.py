"""The measures on which a candidate is held against an earlier model, and how far a difference may be luck."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy import special

from maskline.modules.config.gate import GateConfig
from maskline.modules.data.description import Description
from maskline.modules.evaluation.metrics import BASELINE, CANDIDATE, ImageResults
from maskline.modules.tasks import Proof, task_of
from maskline.modules.tasks.counts import REGION_SIZES
from maskline.modules.tasks.matching import FOUND, PREDICTED, TRUE

_RESAMPLES = 2000
_MOST_NUMBERS = 10**6  # in one round of resamples, to bound the memory

ON_EARLIER_IMAGES = " on the earlier test images"
CAUGHT = "share of defects caught"
CLEAN_IMAGES = " that are clean"
_SMALL_SIZES = ("tiny", "small")
_RARE_IMAGES, _RARE_PIXELS = 0.5, 0.01  # a class is rare below either share of the test images
_MOST_RARE_CLASSES = 3  # more are pooled, since no model could prove itself on each of many


@dataclass(frozen=True)
class Ratios:
    """A score that is the mean of pooled ratios, as mIoU is. Each array is [images, ratios]."""

    numerators: np.ndarray
    denominators: np.ndarray
    support: np.ndarray  # a ratio counts only if this is above 0 somewhere

    def within(self, images: np.ndarray) -> "Ratios":
        return Ratios(*(array * images[:, None] for array in self.arrays))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.numerators, self.denominators, self.support

    @property
    def value(self) -> float:
        return float(_score(np.stack(self.arrays, 1).sum(axis=0)))


def _score(sums: np.ndarray) -> np.ndarray:  # [..., 3, ratios] -> [...], NaN where nothing counts
    numerators, denominators, support = np.moveaxis(sums, -2, 0)
    with np.errstate(invalid="ignore"):
        return np.where(support > 0, numerators / denominators, 0).sum(axis=-1) / (support > 0).sum(axis=-1)


@dataclass(frozen=True)
class Estimate:
    """Of our score less theirs."""

    value: float
    error: float  # the standard error; NaN with under two groups
    groups: int  # that the score rests on
    none_worse: bool  # whether we have as many hits as they do in every group

    def reach(self, confidence: float) -> float:
        """Says how far the truth may lie from the value, on one side.

        It is the standard error times Student's t: the bootstrap's percentiles are far too narrow for a few groups.
        """
        return float(self.error * special.stdtrit(self.groups - 1, confidence)) if self.groups > 1 else 2.0

    def interval(self, confidence: float) -> tuple[float, float] | None:
        reach = self.reach((1 + confidence) / 2)
        return (max(-1.0, self.value - reach), min(1.0, self.value + reach)) if self.groups > 1 else None


def paired_estimate(ours: Ratios, theirs: Ratios, groups: np.ndarray) -> Estimate:
    """Estimates our score less theirs by a bootstrap. It draws whole groups, the same for both."""
    images = np.stack([np.stack(side.arrays, 1) for side in (ours, theirs)], 1)  # [images, 2, 3, ratios]
    sums = np.zeros((groups.max() + 1, *images.shape[1:]))
    np.add.at(sums, groups, images)
    supporting = int(np.count_nonzero(sums[:, 0, 2].any(axis=-1)))
    sums = sums[sums.any(axis=(1, 2, 3))]
    error = _spread(sums) * (supporting / (supporting - 1)) ** 0.5 if supporting > 1 else math.nan
    return Estimate(ours.value - theirs.value, error, supporting, bool((sums[:, 0, 0] >= sums[:, 1, 0]).all()))


def confidence_interval(ours: Ratios, groups: np.ndarray, confidence: float) -> list[float] | None:
    """Gives the interval of one model's score, or None if that rests on under two groups."""
    if not ours.support.any():
        return None
    nothing = Ratios(0 * ours.numerators, ours.denominators, ours.support)
    interval = paired_estimate(ours, nothing, groups).interval(confidence)
    return [max(0.0, interval[0]), interval[1]] if interval else None


def _spread(sums: np.ndarray) -> float:  # [groups, 2, 3, ratios]
    random, differences = np.random.default_rng(0), []
    at_once = max(1, _MOST_NUMBERS // (len(sums) + sums[0].size))
    for done in range(0, _RESAMPLES, at_once):
        draws = random.multinomial(len(sums), np.full(len(sums), 1 / len(sums)), min(at_once, _RESAMPLES - done))
        scores = _score(np.tensordot(draws, sums, 1))  # [resamples, 2]
        differences.append(scores[:, 0] - scores[:, 1])
    return float(np.nanstd(np.concatenate(differences)))


@dataclass(frozen=True)
class Rival:
    """An earlier model."""

    role: str  # its name in the image results
    name: str  # for people, such as `the live model`
    shared_classes: list[int]
    version: int | None = None
    judged: frozenset[str] = frozenset()  # the pictures that it was tested on, if their labels are still the same
    lost_classes: tuple[str, ...] = ()  # that it can predict, and the candidate can't
    only_parts: bool = False  # one of the two has learned from good parts alone, so it knows no classes or outlines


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
    """Gives the share of clean images with no false alarm."""
    clean = results.clean[:, None]
    return Ratios(clean - results.false_alarms(model)[:, None], clean, clean)


def caught(results: ImageResults, background: int, model: str) -> Ratios:
    """Gives the share of the images with a defect in which some of it is marked."""
    defective = np.delete(results.overlaps(CANDIDATE)[2], background, 1).any(axis=1)[:, None].astype(int)
    return Ratios(results.caught(model)[:, None], defective, defective)


def free_of_stray_regions(results: ImageResults, model: str) -> Ratios:
    """Gives the share of the other images with no false alarm, which there is a region apart from the labelled ones."""
    others = 1 - results.clean[:, None]
    return Ratios(others * (1 - results.stray_regions(model)[:, None]), others, others)


def f1(results: ImageResults, classes: list[int], sizes: list[int], model: str) -> Ratios:
    table = results.objects(model)[:, classes][:, :, sizes].sum(axis=(1, 2))[:, None]  # [images, 1, 6]
    return Ratios(2 * table[..., FOUND], table[..., TRUE] + table[..., PREDICTED], table[..., TRUE])


def count_accuracy(results: ImageResults, classes: list[int], model: str) -> Ratios:
    """Gives one less the error of the count, so that more is better, as with every measure."""
    table = results.objects(model)[:, classes].sum(axis=(1, 2))[:, None]
    true = table[..., TRUE]
    return Ratios(true - np.abs(true - table[..., PREDICTED]), true, true)


def _within(scores: Callable[[str], Ratios], images: np.ndarray, model: str) -> Ratios:
    return scores(model).within(images)


def measures_for(results: ImageResults, data: Description, rival: Rival) -> list[Measure]:
    """Lists the measures, the main one first. Any other is left out if no test image bears on it."""
    parts = partial(caught, results, data.background)
    of_parts = Measure("max_region_drop", CAUGHT, parts, " with a defect", is_whole=True)
    if rival.only_parts:
        both = replace(of_parts, needs_proof=True), _false_alarms(results, needs_proof=True)
        return [measure for measure in both if measure.support]
    every = list(_on_all_images(results, data, rival.shared_classes))
    every += [of_parts] if data.is_inspection else []
    # New labels may share the candidate's fault, so the images from before them are judged by themselves too.
    earlier = np.array([image["picture"] in rival.judged for image in results.images])
    again = [
        replace(measure, name=measure.name + ON_EARLIER_IMAGES, is_whole=False, earlier=earlier)
        for measure in every
        if measure.rule != "max_false_alarm_rise"  # a clean image has no labels that could be drawn in another way
        and (measure.needs_proof or measure.rule == "max_class_drop")
        and measure.of(CANDIDATE).denominators[~earlier].any()
    ]
    return [every[0], *(measure for measure in (*every[1:], *again) if measure.support)]


def _on_all_images(results: ImageResults, data: Description, shared: list[int]) -> Iterator[Measure]:
    names, slices, miou = data.class_names, results.distinct_slices(), partial(iou, results, shared)
    proofs = task_of(data).needs_proof
    scope = "" if len(shared) == len(names) else " over the classes that both know"
    if "objects" in proofs:
        yield from _of_objects(results, data, [index for index in shared if index != data.background])
    yield Measure("max_drop", f"mIoU{scope}", miou, needs_proof="miou" in proofs)
    for index in shared:
        scores = partial(iou, results, [index])
        yield Measure("max_class_drop", f"IoU of {names[index]}", scores, f" with {names[index]}", is_whole=True)
    for name, images in slices.items():
        scores = partial(_within, miou, images)
        yield Measure("max_slice_drop", f"mIoU on {name}{scope}", scores, f" of {name}", is_whole=True)

    foreground = [index for index in shared if index != data.background]
    yield from _recalls(results, names, foreground, proofs)
    for name, images in slices.items():
        scores = partial(_within, partial(_recall, results, foreground, list(range(len(REGION_SIZES)))), images)
        yield Measure("max_region_drop", f"recall of regions on {name}", scores, f" of {name}", is_whole=True)
    yield _false_alarms(results, "false_alarms" in proofs)


def _of_objects(results: ImageResults, data: Description, classes: list[int]) -> Iterator[Measure]:
    any_size, images = list(range(len(REGION_SIZES))), " with objects"
    overall = partial(f1, results, classes, any_size)
    yield Measure("max_f1_drop", "F1 of objects", overall, images, needs_proof=True)
    counts = partial(count_accuracy, results, classes)
    yield Measure("max_count_error_rise", "error of the count", counts, images, needs_proof=True)
    for index in classes if len(classes) > 1 else ():
        name, scores = data.class_names[index], partial(f1, results, [index], any_size)
        yield Measure("max_class_drop", f"F1 of {name}", scores, f" with {name}", is_whole=True)
    for at, size in enumerate(REGION_SIZES):
        yield Measure(
            "max_region_drop", f"F1 of {size} objects", partial(f1, results, classes, [at]), f" with {size} objects"
        )
    for name, in_slice in results.distinct_slices().items():
        yield Measure(
            "max_slice_drop", f"F1 on {name}", partial(_within, overall, in_slice), f" of {name}", is_whole=True
        )


def _false_alarms(results: ImageResults, needs_proof: bool) -> Measure:
    name = "share of clean images with no false alarm"
    return Measure("max_false_alarm_rise", name, partial(cleared, results), CLEAN_IMAGES, needs_proof=needs_proof)


def _recalls(
    results: ImageResults, names: list[str], foreground: list[int], proofs: Container[Proof]
) -> Iterator[Measure]:
    def recall(what: str, classes: list[int], sizes: list[int], **kind: bool) -> Measure:
        scores = partial(_recall, results, classes, sizes)
        return Measure("max_region_drop", f"recall of {what}", scores, f" with {what}", **kind)  # type: ignore[arg-type]

    any_size = list(range(len(REGION_SIZES)))
    rare = _rare_classes(results, foreground) if "rare_regions" in proofs else []
    small = _SMALL_SIZES if "small_regions" in proofs else ()
    proven = rare if len(rare) <= _MOST_RARE_CLASSES else []
    several = foreground if len(foreground) > 1 else []
    whole = recall("regions", foreground, any_size, is_whole=True, needs_proof=bool(rare) and not several)
    yield whole if several else replace(whole, images=f" with {' or '.join(names[index] for index in foreground)}")
    for index in several:
        yield recall(f"{names[index]} regions", [index], any_size, is_whole=True, needs_proof=index in proven)
    if rare != proven:
        yield recall(f"the {len(rare)} rare classes' regions", rare, any_size, needs_proof=True)
    for at, size in enumerate(REGION_SIZES):
        yield recall(f"{size} regions", foreground, [at], is_whole=True, is_size=True, needs_proof=size in small)
        yield from (recall(f"{size} {names[index]} regions", [index], [at], is_size=True) for index in several)


def _rare_classes(results: ImageResults, classes: list[int]) -> list[int]:
    true = results.overlaps(CANDIDATE)[2]  # [images, classes]
    is_rare = ((true > 0).mean(axis=0) < _RARE_IMAGES) | (true.sum(axis=0) < _RARE_PIXELS * true.sum())
    return [index for index in classes if is_rare[index] and true[:, index].any()]


Measures = dict[str, list[Measure]]  # by the rival's role


def _lead(measure: Measure, role: str, others: list[str]) -> float:
    return measure.value(role) - max(map(measure.value, others))


def measures_led_by(reference: Rival, rivals: list[Rival], measures: list[Measure], rules: GateConfig) -> list[Measure]:
    """Picks the measures on which a reference is the best of the rivals. Of equals, the newest is the best."""
    roles = [rival.role for rival in rivals]
    newer, led = roles[: roles.index(reference.role)], []
    for measure in measures:
        if not (_lead(measure, reference.role, newer) > 0 and _lead(measure, reference.role, roles) >= 0):
            continue
        if _lead(measure, CANDIDATE, [BASELINE]) < 0:
            led.append(measure)
        elif measure.support >= rules.support_needed:
            # Nothing slides here, and the best of many releases is partly the luckiest. So only clear harm counts.
            led.append(replace(measure, needs_proof=False))
    return led


def next_references(rivals: list[Rival], measures: Measures, rules: GateConfig, most: int) -> list[Rival]:
    """Picks the rivals that would still be the best at something. Past `most`, the smallest leads are given up."""
    kept: list[Rival] = []

    def importance(rival: Rival) -> tuple[bool, float]:
        others = [CANDIDATE, *(reference.role for reference in kept)]
        leads = [(measure, _lead(measure, rival.role, others)) for measure in measures[rival.role]]
        sizes = [
            (measure.needs_proof, lead / (rules.allowance(measure.rule) or 1)) for measure, lead in leads if lead > 0
        ]
        return max(sizes, default=(False, 0.0))

    while len(kept) < min(most, len(rivals)):
        weighed = [(importance(rival), rival) for rival in rivals if rival not in kept]
        (_, lead), best = max(weighed, key=lambda item: item[0])
        if not lead:
            break
        kept.append(best)
    return kept
