"""Moves tuned thresholds and smallest regions until they meet the gate's floors on the validation images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.description import Description
from maskline.modules.evaluation.operating_points import REGION_SIZES, THRESHOLDS, Aim, Curve
from maskline.modules.exports.card import handicap
from maskline.modules.inference.decision import likeliest
from maskline.modules.training.validation.logits import Seen
from maskline.modules.training.validation.thresholds import Tuning, by_class


def aimed_at(aim: Aim, usual: Tuning, seen: Seen, data: Description, stated: ModelConfig, area_ratio: float) -> Tuning:
    """One value is tried for all classes that `stated` leaves open. None stands for the `usual` values."""
    names = [name for index, name in enumerate(data.class_names) if index != data.background]
    fixed = by_class(stated.thresholds, names), by_class(stated.min_region, names)

    def thresholds_at(value: float | None) -> dict[str, float]:
        return usual.thresholds if value is None else dict.fromkeys(names, value) | fixed[0]

    def sizes_at(value: int | None) -> dict[str, int]:
        return usual.min_region if value is None else dict.fromkeys(names, value) | fixed[1]

    thresholds: Sequence[float | None] = (None, *THRESHOLDS)
    sizes: Sequence[int | None] = (None, *REGION_SIZES)
    handicaps = [[handicap(thresholds_at(own).get(name, 0.5)) for name in data.class_names] for own in thresholds]
    least = np.array([[sizes_at(own).get(name, 0) / area_ratio for name in data.class_names] for own in sizes])
    curve = Curve(len(data.classes), data.background, thresholds, sizes)
    for logits, truth in seen:
        planes = np.nan_to_num(np.array(logits.transpose(2, 0, 1), np.float32, order="C"))
        curve.add(truth, (likeliest(planes, own) for own in handicaps), least)

    points = curve.points()
    if aim.slack(points[0]) >= 1:
        return replace(usual, aim=aim, meets_aim=True)
    if not (best := aim.best_of(points)):
        return replace(usual, aim=aim)
    return replace(
        usual,
        thresholds={name: value for name, value in thresholds_at(best.threshold).items() if value != 0.5},
        min_region={name: size for name, size in sizes_at(best.min_region).items() if size > 1},
        tuned=tuple(name for name in names if not all(name in own for own in fixed)),
        too_rare={},
        aim=aim,
        meets_aim=True,
    )
