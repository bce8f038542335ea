"""Tunes each class's threshold and smallest region on the validation images, also to meet the gate's floors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.evaluation import operating_points
from maskline.modules.evaluation.counts import Regions, count_confusion, score
from maskline.modules.evaluation.operating_points import Aim, Curve
from maskline.modules.exports.card import logit_offset
from maskline.modules.inference.predictor import likeliest
from maskline.modules.wording import counted

Prediction = tuple[np.ndarray, np.ndarray]  # logits [height, width, classes], and the truth [height, width]
Seen = list[Prediction]  # one for each image

KEPT_LOGITS = 100_000_000  # in float16
_SHARED_AMONG = 20  # images at least, where there are as many: a few huge ones must not use up the limit

THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_EVEN = THRESHOLDS.index(0.5)
_REGION_SIZES = np.array([0, 4, 8, 16, 32, 64, 128, 256, 512])
_LEAST_IMAGES = 5  # with the class; fewer would tune it to luck
_SAMPLED_PIXELS = 150_000  # of each half
_CAUTION = 0.002  # of IoU, that each step away from an even threshold must gain


class ValidationLogits:
    """Of an image that is larger than its share, the first pieces are kept, and the first to show each other class."""

    def __init__(self, images: int, limit: int = KEPT_LOGITS) -> None:
        self._left, self._share = limit, limit / min(images, _SHARED_AMONG)
        self._images: list[tuple[Sequence[int], list[Prediction]]] = []  # the grid of each, and its kept pieces
        self._kept, self._classes = 0, np.zeros(IGNORE, bool)  # of the latest image

    def add(self, logits: np.ndarray, truth: np.ndarray, place: Sequence[int]) -> None:
        """`place` is the piece's number in reading order, and its image's rows and columns of pieces."""
        if self._left <= 0:
            return
        if place[0] == 0 or not self._images:
            self._images.append((place[1:], []))
            self._kept, self._classes = 0, np.zeros(IGNORE, bool)
        classes = np.bincount(truth.ravel(), minlength=IGNORE)[:IGNORE] > 0
        if self._kept < self._share or (classes & ~self._classes).any():
            self._images[-1][1].append((logits, truth.astype(np.uint8)))
            self._kept += logits.size
            self._left -= logits.size
            self._classes |= classes

    def take(self) -> Seen:
        """Gives up the pieces as it joins them, so that the logits are not held twice."""
        seen = []
        while self._images:
            (rows, columns), pieces = self._images.pop(0)
            seen.append(joined(pieces, columns) if len(pieces) == rows * columns else _stacked(pieces))
        return seen


def joined(pieces: list[Prediction], columns: int) -> Prediction:
    rows = [pieces[start : start + columns] for start in range(0, len(pieces), columns)]
    return (
        np.block([[[logits] for logits, _ in row] for row in rows]),
        np.block([[truth for _, truth in row] for row in rows]),
    )


def _stacked(pieces: list[Prediction]) -> Prediction:
    """Pieces that may not be neighbours, with a line of ignored pixels between them."""
    width = max(truth.shape[1] for _, truth in pieces)
    margins = [((0, 1), (0, width - truth.shape[1])) for _, truth in pieces]
    padded = [
        (np.pad(logits, (*margin, (0, 0))), np.pad(truth, margin, constant_values=IGNORE))
        for (logits, truth), margin in zip(pieces, margins, strict=True)
    ]
    return joined(padded, columns=1)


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


def tune(seen: Seen, data: Description, stated: ModelConfig, area_ratio: float) -> Tuning:
    """Only what `stated` leaves open. `area_ratio` is original pixels for each one in `seen`."""
    names = {index: name for index, name in enumerate(data.class_names) if index != data.background}
    thresholds, min_region = (by_class(value, list(names.values())) for value in (stated.thresholds, stated.min_region))
    logit_offsets = np.array([logit_offset(thresholds.get(name, 0.5)) for name in data.class_names], np.float32)
    samples = None if data.is_sparse or len(seen) < _LEAST_IMAGES else [_sample(half) for half in _halves(seen)]
    tuned, too_rare = [], {}
    for index, name in names.items():
        if name in thresholds and (name in min_region or not data.is_sparse):
            continue
        if (images := sum(bool((truth == index).any()) for _, truth in seen)) < _LEAST_IMAGES:
            too_rare[name] = images
            continue
        tuned.append(name)
        if samples:
            thresholds[name] = _tune_for_pixels(samples, logit_offsets, index)
        else:
            sizes = np.array([min_region[name] / area_ratio]) if name in min_region else _REGION_SIZES
            tried = (thresholds[name],) if name in thresholds else THRESHOLDS
            thresholds[name], size = _tune_for_regions(seen, logit_offsets, index, tried, sizes)
            min_region.setdefault(name, round(size * area_ratio))
        logit_offsets[index] = logit_offset(thresholds.get(name, 0.5))
    return Tuning(
        {name: value for name, value in thresholds.items() if value != 0.5},
        {name: size for name, size in min_region.items() if size > 1},
        len(seen),
        data.splits["validation"],
        tuple(tuned),
        too_rare,
    )


def describe_tuning(tuning: Tuning) -> list[str]:
    """Lines for the user: what the model will use, and why anything was not tuned."""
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
            f"A threshold can be tuned only for a class that is in at least {_LEAST_IMAGES} images. "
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
    lines.append(f"Thresholds (the probability that a pixel needs): {', '.join([*thresholds, usual])}.")
    if sizes := [f"{name} under {size:,} pixels" for name, size in tuning.min_region.items()]:
        lines.append(f"Small regions are removed from the masks: {', '.join(sizes)}.")
    return [f"  {line}" for line in lines]


def by_class(stated: float | dict | None, names: list[str]) -> dict:
    return dict(stated) if isinstance(stated, dict) else {} if stated is None else dict.fromkeys(names, stated)


def _sample(seen: Seen) -> tuple[np.ndarray, np.ndarray]:
    stride = max(1, round((sum(truth.size for _, truth in seen) / _SAMPLED_PIXELS) ** 0.5))
    logits = np.concatenate([scores[::stride, ::stride].reshape(-1, scores.shape[-1]) for scores, _ in seen])
    return logits.astype(np.float32), np.concatenate([truth[::stride, ::stride].ravel() for _, truth in seen])


def _halves(seen: Seen) -> tuple[Seen, Seen]:
    return seen[::2], seen[1::2]


def _cautious_best(scores: np.ndarray, in_halves: np.ndarray, caution: float) -> int:
    """Of THRESHOLDS. One that loses in either half of the images, [2, thresholds], has gained by luck."""
    is_luck = (in_halves < in_halves[:, _EVEN, None]).any(0)
    return int(np.argmax(np.where(is_luck, -np.inf, scores - caution * np.abs(np.arange(len(scores)) - _EVEN))))


def _tune_for_pixels(samples: list[tuple[np.ndarray, np.ndarray]], logit_offsets: np.ndarray, index: int) -> float:
    classes, names = len(logit_offsets), list(map(str, range(len(logit_offsets))))

    def confusions(logits: np.ndarray, truth: np.ndarray) -> list[np.ndarray]:
        rivals = logits - logit_offsets
        rivals[:, index] = -np.inf
        lead, runner_up = logits[:, index] - rivals.max(-1), rivals.argmax(-1)
        return [
            count_confusion(truth, np.where(lead > logit_offset(threshold), index, runner_up), classes)
            for threshold in THRESHOLDS
        ]

    first, second = (np.array(confusions(*sample)) for sample in samples)
    scores = np.array(
        [[score(confusion, names)["miou"] or 0 for confusion in part] for part in (first + second, first, second)]
    )
    return THRESHOLDS[_cautious_best(scores[0] * classes, scores[1:], _CAUTION)]


def _tune_for_regions(
    seen: Seen, logit_offsets: np.ndarray, index: int, thresholds: tuple[float, ...], sizes: np.ndarray
) -> tuple[float, float]:
    """Weighs IoU and the F1 score of regions alike, and gives up no found region for a cleaner mask."""
    counts = np.zeros((2, 4, len(thresholds), len(sizes)))  # for each half of the images
    true_areas: tuple[list[int], list[int]] = ([], [])
    # Sorted, so that each half gets as many of the images with the class.
    for half, images in enumerate(_halves(sorted(seen, key=lambda image: bool((image[1] == index).any())))):
        for logits, truth in images:
            rivals = [
                logits[..., at].astype(np.float32) - shift for at, shift in enumerate(logit_offsets) if at != index
            ]
            lead = np.where(truth == IGNORE, -np.inf, logits[..., index] - np.maximum.reduce(rivals))
            true = Regions.of(truth == index)
            true_areas[half].extend(true.areas.tolist())
            for row, threshold in enumerate(thresholds):
                counts[half, :, row] += _count(true, lead > logit_offset(threshold), sizes)
    all_areas = [*true_areas[0], *true_areas[1]]
    scores, found = _region_scores(counts.sum(0), all_areas), counts.sum(0)[2]
    if len(sizes) > 1:
        # Regions smaller than the validation images show may yet exist, hence the half.
        scores[(found < found[:, :1]) | (sizes > np.quantile(all_areas, 0.1) / 2)] = -np.inf
    row, columns = 0, scores.argmax(1)
    if len(thresholds) > 1:  # a lone peak is luck, so neighbouring thresholds are averaged
        smooth = np.convolve(np.pad(scores.max(1), 1, "edge"), [0.25, 0.5, 0.25], "valid")
        in_halves = np.array([_region_scores(*half) for half in zip(counts, true_areas, strict=True)])
        row = _cautious_best(smooth, in_halves[:, range(len(thresholds)), columns], 5 * _CAUTION)
    return thresholds[row], float(sizes[columns[row]])


def _region_scores(counts: np.ndarray, true_areas: list[int]) -> np.ndarray:
    hit_pixels, predicted_pixels, found, false_alarms = counts  # [thresholds, sizes] each
    iou = hit_pixels / (sum(true_areas) + predicted_pixels - hit_pixels)
    return iou + 2 * found / (len(true_areas) + found + false_alarms)


def _count(true: Regions, predicted: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """[4, sizes]: pixels hit, pixels predicted, true regions found, and predicted regions that touch none."""
    counts = np.zeros((4, len(sizes)))
    if not predicted.any():
        return counts
    regions, inside = Regions.of(predicted), true.labels > 0
    hits, owners = regions.covered_by(inside), regions.labels[inside]
    only_true = Regions(true.labels[inside], true.areas)
    for column, size in enumerate(sizes):
        kept = regions.areas >= size
        found = only_true.found_by(np.concatenate([[False], kept])[owners])
        counts[:, column] = hits[kept].sum(), regions.areas[kept].sum(), found.sum(), (kept & (hits == 0)).sum()
    return counts


def aimed_at(aim: Aim, usual: Tuning, seen: Seen, data: Description, stated: ModelConfig, area_ratio: float) -> Tuning:
    """One value is tried for all classes that `stated` leaves open. None stands for the `usual` values."""
    names = [name for index, name in enumerate(data.class_names) if index != data.background]
    fixed = by_class(stated.thresholds, names), by_class(stated.min_region, names)

    def thresholds_at(value: float | None) -> dict[str, float]:
        return usual.thresholds if value is None else dict.fromkeys(names, value) | fixed[0]

    def sizes_at(value: int | None) -> dict[str, int]:
        return usual.min_region if value is None else dict.fromkeys(names, value) | fixed[1]

    thresholds: Sequence[float | None] = (None, *operating_points.THRESHOLDS)
    sizes: Sequence[int | None] = (None, *operating_points.REGION_SIZES)
    logit_offsets = [
        [logit_offset(thresholds_at(threshold).get(name, 0.5)) for name in data.class_names] for threshold in thresholds
    ]
    least = np.array([[sizes_at(size).get(name, 0) / area_ratio for name in data.class_names] for size in sizes])
    curve = Curve(len(data.classes), data.background, thresholds, sizes)
    for logits, truth in seen:
        planes = np.nan_to_num(np.array(logits.transpose(2, 0, 1), np.float32, order="C"))
        curve.add(truth, (likeliest(planes, logit_offset) for logit_offset in logit_offsets), least)

    points = curve.points()
    if aim.slack(points[0]) >= 1:
        return replace(usual, aim=aim, meets_aim=True)
    if not (best := aim.best_of(points)):
        return replace(usual, aim=aim)
    return replace(
        usual,
        thresholds={name: value for name, value in thresholds_at(best.threshold).items() if value != 0.5},
        min_region={name: size for name, size in sizes_at(best.min_region).items() if size > 1},
        tuned=tuple(name for name in names if not all(name in stated_values for stated_values in fixed)),
        too_rare={},
        aim=aim,
        meets_aim=True,
    )
