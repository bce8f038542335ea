"""The rules that need no other model. Each test is written so that NaN, or no value, fails it."""

import math
from collections.abc import Iterator

from maskline.modules.config.gate import GateConfig
from maskline.modules.evaluation.gate.verdict import Check
from maskline.modules.evaluation.metrics import Metrics
from maskline.modules.wording import counted, figure


def check_floors(metrics: Metrics, blind: Metrics, rules: GateConfig) -> Iterator[Check]:
    images = counted(metrics["images"], "test image")
    yield _check_learning(metrics, blind, rules, images)
    yield _floor("min_miou", "mIoU", metrics["miou"], rules.min_miou, images)

    present = [name for name, pixels in metrics["pixels"].items() if pixels]
    floors = rules.min_iou if isinstance(rules.min_iou, dict) else dict.fromkeys(present, rules.min_iou)
    for name, floor in floors.items():
        if floor:
            pixels = counted(metrics["pixels"].get(name, 0), "test pixel")
            yield _floor("min_iou", f"IoU of {name}", metrics["iou"].get(name), floor, pixels)
    for name, own in metrics["slices"].items() if rules.min_slice_miou else ():
        support = counted(own["images"], "test image")
        yield _floor("min_slice_miou", f"mIoU on {name}", own["miou"], rules.min_slice_miou, support)
    if rules.min_region_recall:
        regions = counted(metrics["regions"]["total"], "region")
        yield _floor(
            "min_region_recall", "region recall", metrics["regions"]["recall"], rules.min_region_recall, regions
        )
    if rules.max_false_alarm_rate < 1:
        rate, limit = metrics["false_alarm_rate"], rules.max_false_alarm_rate
        clean = counted(metrics["clean_images"], "clean test image")
        yield _floor("max_false_alarm_rate", "false-alarm rate", rate, limit, clean, ceiling=True)


def _floor(rule: str, measure: str, value: float | None, limit: float, support: str, ceiling: bool = False) -> Check:
    value = value if value is not None and math.isfinite(value) else None
    passed = value is not None and (value <= limit if ceiling else value >= limit)
    text = (
        f"Its {measure} is {figure(value, 4)} on {support}, and must be "
        f"{'at most' if ceiling else 'at least'} {limit:g} (gate.{rule})."
    )
    return Check(
        rule=f"gate.{rule}",
        measure=measure,
        outcome="passed" if passed else "failed",
        value=value,
        limit=limit,
        support=support,
        text="" if passed else text,
    )


def _check_learning(metrics: Metrics, blind: Metrics, rules: GateConfig, support: str) -> Check:
    present = [count for count in metrics["pixels"].values() if count]
    if len(present) < 2:
        text = (
            f"The {support} hold fewer than two classes, so they can't show that a model works (gate.blind_margin). "
            "Label more."
        )
        return _floor("blind_margin", "mIoU", None, rules.blind_margin, support).model_copy(update={"text": text})
    # Guessing each class as often as it occurs beats the commonest class where classes are balanced.
    guessing = sum(count / (2 * sum(present) - count) for count in present) / len(present)
    margin = rules.blind_margin * (2 / len(present)) ** 0.5  # luck averages out over more classes
    check = _floor("blind_margin", "mIoU", metrics["miou"], max(blind["miou"] + margin, guessing + margin / 2), support)
    text = (
        f"The model has learned too little: its mIoU is {figure(check.value)} on {support}, and a predictor that "
        f"ignores the image gets {max(blind['miou'], guessing):.3f}. To beat that clearly, it needs {check.limit:.3f} "
        "(gate.blind_margin)."
    )
    return check.model_copy(update={"text": check.text and text})
