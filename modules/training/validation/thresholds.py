"""Tunes each class's threshold and smallest region on the validation images, also to meet the gate's floors."""

from dataclasses import dataclass, replace

import numpy as np

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.labels.objects import classes_of
from maskline.modules.evaluation.operating_points import MIN_REGIONS, THRESHOLDS, Aim, Curve, aimed_score, point_at
from maskline.modules.exports.card import Evidence, logit_offset, thresholds_below
from maskline.modules.tasks.decoding import likeliest
from maskline.modules.wording import counted, share_interval

Prediction = tuple[np.ndarray, np.ndarray]  # logits [height, width, classes], and the truth [height, width]
Seen = list[Prediction]  # one for each image

KEPT_LOGITS = 100_000_000  # in float16
_SHARED_AMONG = 20  # images at least, where there are as many: a few huge ones must not use up the limit

LEAST_IMAGES = 5  # with the class; fewer would tune it to luck
_SAMPLED_PIXELS = 150_000  # of each half, where only pixels count
_MODERATE_THRESHOLDS = [threshold for threshold in THRESHOLDS if 0.1 <= threshold <= 0.9]


class ValidationLogits:
    """Keeps logits for tuning, within a limit. Of an image that is larger than its share of that, it keeps the first
    bands of rows, and the first band to show each other class."""

    def __init__(self, images: int, limit: int = KEPT_LOGITS) -> None:
        self._left, self._share = limit, limit / min(images, _SHARED_AMONG)
        self._images: list[list[Prediction]] = []  # the kept bands of each
        self._kept, self._bottom, self._classes = 0, 0, np.zeros(IGNORE, bool)  # of the latest image

    def add(self, logits: np.ndarray, truth: np.ndarray, top: int) -> None:
        """Adds a band, which starts at the row `top` of its image."""
        if self._left <= 0:
            return
        if top == 0:
            self._images.append([])
            self._kept, self._bottom, self._classes = 0, 0, np.zeros(IGNORE, bool)
        classes = np.bincount(classes_of(truth).ravel(), minlength=IGNORE)[:IGNORE] > 0
        if self._kept < self._share or (classes & ~self._classes).any():
            if top > self._bottom:  # a line of ignored pixels parts it from a band that is not its neighbour
                self._images[-1].append((np.zeros_like(logits[:1], np.float16), np.full_like(truth[:1], IGNORE)))
            self._images[-1].append((logits.astype(np.float16), truth.copy()))
            self._kept += logits.size
            self._left -= logits.size
            self._classes |= classes
            self._bottom = top + len(truth)

    def take(self) -> Seen:
        """Gives up the bands as it joins them, so that the logits are not held twice."""
        seen = []
        while self._images:
            logits, truth = map(np.concatenate, zip(*self._images.pop(0), strict=True))
            seen.append((logits, truth))
        return seen


@dataclass(frozen=True)
class Tuning:
    thresholds: dict[str, float]
    min_region: dict[str, int]  # in pixels of the original images
    images: int  # that tuning looked at
    validation_images: int
    tuned: tuple[str, ...]  # the classes for which anything was tuned
    too_rare: dict[str, int]  # those for which nothing could be, and how many of the images show each
    aim: Aim | None = None  # the gate's floors
    meets_aim: bool = False
    min_score: float | None = None
    false_alarms: float | None = None  # the share that the least score was set for


def tune(seen: Seen, data: Description, stated: ModelConfig, area_ratio: float) -> Tuning:
    """Tunes what `stated` leaves open, one class after another. `area_ratio` is original pixels for each in `seen`."""
    names = data.foreground_names
    thresholds, min_region = by_class(stated.thresholds, names), by_class(stated.min_region, names)
    # The parts of a scene are judged by their pixels alone, so a sample of those is enough.
    images = seen if data.is_sparse or len(seen) < LEAST_IMAGES else [_sample(seen[::2]), _sample(seen[1::2])]
    tuned, too_rare = [], {}
    for name in names:
        if name in thresholds and (name in min_region or not data.is_sparse):
            continue
        index = data.class_names.index(name)
        if (count := sum(bool((truth == index).any()) for _, truth in seen)) < LEAST_IMAGES:
            too_rare[name] = count
            continue
        tuned.append(name)
        tried = [thresholds[name]] if name in thresholds else THRESHOLDS if data.is_sparse else _MODERATE_THRESHOLDS
        sizes = [0] if not data.is_sparse else [min_region[name]] if name in min_region else MIN_REGIONS
        counted_classes = [other == name or not data.is_sparse for other in data.class_names]
        curve = Curve(counted_classes, tried, sizes, area_ratio=area_ratio)
        _add_images(curve, images, data, [thresholds | {name: threshold} for threshold in tried])
        if best := curve.best(Aim(), data.is_sparse, data.small_area([name])):
            thresholds[name] = best.threshold
            min_region.setdefault(name, best.min_region)
    return Tuning(*_not_neutral(thresholds, min_region), len(seen), data.splits["validation"], tuple(tuned), too_rare)


def aimed_at(aim: Aim, usual: Tuning, seen: Seen, data: Description, stated: ModelConfig, area_ratio: float) -> Tuning:
    """Keeps the `usual` values if they meet the aim. Otherwise it tries one value for all classes that are open."""
    names = data.foreground_names
    fixed_thresholds, fixed_sizes = by_class(stated.thresholds, names), by_class(stated.min_region, names)
    thresholds = {None: usual.thresholds} | {value: by_class(value, names) | fixed_thresholds for value in THRESHOLDS}
    sizes = {None: usual.min_region} | {value: by_class(value, names) | fixed_sizes for value in MIN_REGIONS}
    least = np.array([[by_name.get(name, 0) for name in data.class_names] for by_name in sizes.values()])
    curve = Curve(data.is_foreground, list(thresholds), list(sizes), least, area_ratio)
    _add_images(curve, seen, data, list(thresholds.values()))
    if aim.slack(curve.points()[0]) >= 1:
        return replace(usual, aim=aim, meets_aim=True)
    if not (best := curve.best(aim)):
        return replace(usual, aim=aim)
    tuned = tuple(name for name in names if not (name in fixed_thresholds and name in fixed_sizes))
    chosen = _not_neutral(thresholds[best.threshold], sizes[best.min_region])
    return Tuning(*chosen, usual.images, usual.validation_images, tuned, too_rare={}, aim=aim, meets_aim=True)


def with_min_score(
    usual: Tuning, evidence: Evidence | None, aim: Aim, data: Description, stated: ModelConfig
) -> Tuning:
    """Adds the least score: the stated one, or the one that the good parts give."""
    min_score, share = stated.min_score, None
    if min_score is None:
        assert evidence
        min_score, share = aimed_score(evidence, aim)
    lowered = thresholds_below(min_score, usual.thresholds, data.foreground_names)
    thresholds, _ = _not_neutral(lowered | by_class(stated.thresholds, data.foreground_names), {})
    return replace(usual, thresholds=thresholds, min_score=min_score, false_alarms=share, aim=aim)


def _add_images(curve: Curve, seen: Seen, data: Description, choices: list[dict[str, float]]) -> None:
    """Adds each image to the curve, with a mask for each choice of the classes' thresholds."""
    offsets = np.array([[logit_offset(choice.get(name, 0.5)) for name in data.class_names] for choice in choices])
    varies = np.ptp(offsets, axis=0) > 0
    for logits, truth in seen:
        # With many classes, it saves much time to find the best of those that don't vary only once.
        planes = np.nan_to_num(np.array(logits.transpose(2, 0, 1), np.float32, order="C"))
        steady = planes[~varies] - offsets[0, ~varies, None, None].astype(np.float32)
        rival = np.flatnonzero(~varies).astype(np.uint8)[likeliest(steady, [0.0] * len(steady))]
        contest = np.concatenate([steady.max(0, keepdims=True), planes[varies]])
        classes = np.array([0, *np.flatnonzero(varies)], np.uint8)
        winners = (likeliest(contest, [0.0, *row[varies]]) for row in offsets)
        curve.add(truth, (np.where(winner, classes[winner], rival) for winner in winners))


def _not_neutral(thresholds: dict[str, float], min_region: dict[str, int]) -> tuple[dict[str, float], dict[str, int]]:
    return (
        {name: value for name, value in thresholds.items() if value != 0.5},
        {name: size for name, size in min_region.items() if size > 1},
    )


def describe_tuning(tuning: Tuning, evidence: Evidence | None = None) -> list[str]:
    """Gives lines for the user: what the model will use, and why anything was not tuned."""
    if tuning.min_score is not None:
        lines = [_describe_min_score(tuning, evidence)]
        if tuning.false_alarms and tuning.aim and tuning.aim.min_recall:
            lines.append(
                "  That score does not aim at gate.min_region_recall, since no labelled defect was kept from training. "
                "The gate still checks that floor."
            )
        return lines + (_describe_thresholds(replace(tuning, aim=None)) if tuning.tuned and tuning.thresholds else [])
    return _describe_thresholds(tuning)


def _describe_min_score(tuning: Tuning, evidence: Evidence | None) -> str:
    text = f"  A part is flagged from a score of {tuning.min_score:.1f}"
    if not evidence:
        return f"{text}, as your settings say."
    unseen = counted(len(evidence.good), "good part")
    if not tuning.false_alarms:  # each training has its own scale, so a value that suited another model may not suit
        flagged = point_at(evidence, tuning.min_score or 0).false_alarms
        return f"{text}, as your settings say. That flags {flagged:,} of {unseen} that it had not seen."
    usual = "about" if (tuning.min_score or 0) > 0 else "at most"
    most = share_interval(round(tuning.false_alarms * len(evidence.good)), len(evidence.good))[1]
    return (
        f"{text}. That should flag {usual} {100 * tuning.false_alarms:.2g}% of good parts. "
        f"This rests on {unseen} that it had not seen, so the true share may be up to {most:.0%}."
    )


def _describe_thresholds(tuning: Tuning) -> list[str]:
    images = counted(tuning.validation_images, "validation image")
    if tuning.images < tuning.validation_images:
        images = f"{tuning.images:,} of the {images}"
    lines = []
    if tuning.tuned:
        lines.append(f"Tuned on {images}: the threshold and the smallest region of {', '.join(tuning.tuned)}.")
    if tuning.too_rare and not tuning.images:
        lines.append(
            "No threshold was tuned, because the validation images were trained on too. "
            "Label more images, or set model.thresholds and model.min_region yourself."
        )
    elif tuning.too_rare:
        rare = ", ".join(f"{name} is in {count}" for name, count in tuning.too_rare.items())
        lines.append(
            f"A threshold can be tuned only for a class that is in at least {LEAST_IMAGES} images. "
            f"Maskline looked at {images}, and {rare}. "
            "Label more images, or set model.thresholds and model.min_region yourself."
        )
    if tuning.aim and tuning.meets_aim:
        lines.append(f"On those images, the values below meet the gate's floors: {tuning.aim}.")
    elif tuning.aim:
        lines.append(f"No values give {tuning.aim} on the validation images. `maskline tune` shows what they can give.")
    if not lines:
        lines.append("Nothing was tuned, because your settings give every class its threshold.")
    thresholds = [f"{name} {value:g}" for name, value in tuning.thresholds.items()]
    usual = "any other class 0.5" if thresholds else "the usual 0.5 for every class"
    if thresholds or tuning.tuned:
        lines.append(f"Thresholds (the probability that a pixel needs): {', '.join([*thresholds, usual])}.")
    if sizes := [f"{name} under {size:,} pixels" for name, size in tuning.min_region.items()]:
        lines.append(f"Small regions are removed from the masks: {', '.join(sizes)}.")
    return [f"  {line}" for line in lines]


def by_class(stated: float | dict | None, names: list[str]) -> dict:
    return dict(stated) if isinstance(stated, dict) else {} if stated is None else dict.fromkeys(names, stated)


def _sample(seen: Seen) -> Prediction:
    """Takes pixels from all over the images, and lays them in one row."""
    stride = max(1, round((sum(truth.size for _, truth in seen) / _SAMPLED_PIXELS) ** 0.5))
    logits = np.concatenate([scores[::stride, ::stride].reshape(-1, scores.shape[-1]) for scores, _ in seen])
    return logits[None], np.concatenate([truth[::stride, ::stride].ravel() for _, truth in seen])[None]
