"""Decides, from the Evaluator's counts, whether a model may go live."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from maskline.modules.config.schema import GateConfig
from maskline.modules.data.class_list import match_classes
from maskline.modules.data.description import Description
from maskline.modules.data.images import DEPTH_NAMES, convertible
from maskline.modules.errors import InputError
from maskline.modules.evaluation.confusion import mean_of
from maskline.modules.serving.card import Card

Scores = dict[str, Any]


@dataclass(frozen=True)
class Baseline:
    version: int
    scores: Scores
    shared_classes: Sequence[str]  # those of today's classes that the live model knows


def shared_classes(live: Card, data: Description) -> list[str]:
    matches = match_classes(live.classes, data.classes)
    return [name for index, name in enumerate(data.class_names) if index in matches]


def why_incomparable(live: Card, data: Description) -> str | None:
    if live.dtype != data.dtype or not convertible(data.channels, False, live.channels):
        return (
            f"it takes {DEPTH_NAMES[live.dtype]} images of {live.channels} channels, and this data has "
            f"{DEPTH_NAMES[data.dtype]} images of {data.channels}"
        )
    if not set(shared_classes(live, data)) - {data.class_names[data.background]}:
        return (
            f"its classes are {', '.join(item.name for item in live.classes)}, and this data's are "
            f"{', '.join(data.class_names)}"
        )
    return None


def require_comparable(live: Card, version: int, data: Description) -> None:
    if reason := why_incomparable(live, data):
        raise InputError(
            f"The live model, version {version}, can't be compared with one trained on this data: {reason}.\n"
            "For a new task, use another --workdir. For renamed classes, give the old names with data.classes."
        )


def refusals(candidate: Scores, blind: Scores, baseline: Baseline | None, rules: GateConfig) -> list[str]:
    """Why the candidate may not go live. Each test is written so that NaN fails it."""
    miou = candidate["miou"]
    present = [count for count in candidate["pixels"].values() if count]
    if len(present) < 2:
        return ["The test images hold fewer than two classes, so they can't show that a model works. Label more."]

    reasons = []
    # Guessing each class as often as it occurs beats the commonest class where classes are balanced.
    guessing = sum(count / (2 * sum(present) - count) for count in present) / len(present)
    margin = rules.blind_margin * (2 / len(present)) ** 0.5  # luck averages out over more classes
    floor = max(blind["miou"] + margin, guessing + margin / 2)
    if not miou >= floor:
        reasons.append(
            f"The model has learned too little: its mIoU is {miou:.3f}, and a predictor that ignores the image "
            f"gets {max(blind['miou'], guessing):.3f}. It needs {floor:.3f} (gate.blind_margin)."
        )
    if not miou >= rules.min_miou:
        reasons.append(f"Its mIoU of {miou:.4f} is below the floor of {rules.min_miou:g} (gate.min_miou).")
    if baseline:
        ours, theirs = (
            mean_of(s["iou"][name] for name in baseline.shared_classes) for s in (candidate, baseline.scores)
        )
        scope = "" if len(baseline.shared_classes) == len(candidate["iou"]) else " on the classes that both know"
        if ours is None or theirs is None:
            reasons.append(f"The test images hold no class that the live model, version {baseline.version}, knows.")
        elif not ours >= theirs - rules.max_drop:
            reasons.append(
                f"It is worse than the live model: its mIoU{scope} is {ours:.4f}, and version "
                f"{baseline.version} gets {theirs:.4f} on the same test images (gate.max_drop is {rules.max_drop:g})."
            )
    return reasons
