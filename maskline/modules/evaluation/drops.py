"""The rules that hold the candidate against an earlier model, on the same test images."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from maskline.modules.config.gate import GateConfig
from maskline.modules.data.description import Description
from maskline.modules.evaluation.bootstrap import Ratios, paired_interval
from maskline.modules.evaluation.counts import REGION_SIZES
from maskline.modules.evaluation.image_results import BASELINE, CANDIDATE, ImageResults
from maskline.modules.evaluation.verdict import Check, Difference
from maskline.modules.wording import counted, figure

_NOISE_LIMIT = 5  # times the drop allowed: no more than this is put down to noise
_LOST = 0.25  # of the earlier score: nor is a fall to below this
_ALWAYS_JUDGED = ("max_drop", "max_class_drop")


@dataclass(frozen=True)
class Rival:
    role: str  # BASELINE or REFERENCE
    version: int
    shared_classes: list[int]


@dataclass(frozen=True)
class _Measure:
    rule: str
    name: str
    of: Callable[[str], Ratios]  # takes a model's role; higher is better


def _iou(results: ImageResults, classes: list[int], images: np.ndarray, model: str) -> Ratios:
    return Ratios(*(array[:, classes] for array in results.overlaps(model))).within(images)


def _recall(results: ImageResults, classes: list[int], sizes: list[int], images: np.ndarray, model: str) -> Ratios:
    found, total = results.regions(model)[:, classes][:, :, sizes].sum(axis=(1, 2)).T[..., None]
    return Ratios(found, total, total).within(images)


def _cleared(results: ImageResults, model: str) -> Ratios:
    clean = results.clean[:, None]
    return Ratios(clean - results.false_alarms(model)[:, None], clean, clean)


def _measures(results: ImageResults, data: Description, shared: list[int]) -> Iterator[_Measure]:
    names, everywhere, slices = data.class_names, np.ones(len(results), bool), results.distinct_slices()
    scope = "" if len(shared) == len(names) else " over the classes that both know"
    yield _Measure("max_drop", f"mIoU{scope}", partial(_iou, results, shared, everywhere))
    for index in shared:
        yield _Measure("max_class_drop", f"IoU of {names[index]}", partial(_iou, results, [index], everywhere))
    for name, images in slices.items():
        yield _Measure("max_slice_drop", f"mIoU on {name}{scope}", partial(_iou, results, shared, images))

    foreground, any_size = [index for index in shared if index != data.background], list(range(len(REGION_SIZES)))
    kinds = [("", foreground), *((f"{names[index]} ", [index]) for index in foreground if len(foreground) > 1)]
    for size, sizes in [("", any_size), *((f"{name} ", [at]) for at, name in enumerate(REGION_SIZES))]:
        for kind, classes in kinds:
            recall = partial(_recall, results, classes, sizes, everywhere)
            yield _Measure("max_region_drop", f"recall of {size}{kind}regions", recall)
    for name, images in slices.items():
        recall = partial(_recall, results, foreground, any_size, images)
        yield _Measure("max_region_drop", f"recall of regions on {name}", recall)
    yield _Measure("max_false_alarm_rise", "share of clean images with no false alarm", partial(_cleared, results))


def check_drops(results: ImageResults, data: Description, rival: Rival, rules: GateConfig) -> list[Check]:
    measures = [
        measure
        for measure in _measures(results, data, rival.shared_classes)
        if measure.rule == "max_drop" or measure.of(CANDIDATE).support.any()
    ]
    # Among many classes or slices some will look worse by luck, so each rule's doubt is shared out.
    shares = {rule: sum(other.rule == rule for other in measures) for rule in {measure.rule for measure in measures}}
    return [
        _check(measure, results, rival, rules, 1 - (1 - rules.confidence) / shares[measure.rule])
        for measure in measures
    ]


def _check(measure: _Measure, results: ImageResults, rival: Rival, rules: GateConfig, confidence: float) -> Check:
    ours, theirs, allowed = measure.of(CANDIDATE), measure.of(rival.role), rules.allowance(measure.rule)
    supporting = ours.support.any(axis=1)
    images, groups = np.count_nonzero(supporting), len(set(results.groups[supporting]))
    support = counted(images, "test image") + (f" in {counted(groups, 'group')}" if groups < images else "")
    if measure.rule == "max_region_drop":
        support = f"{counted(int(ours.support.sum()), 'region')} in {support}"

    drop, interval, outcome = theirs.value - ours.value, None, "passed"
    if not drop <= allowed + 1e-12:
        interval = paired_interval(ours, theirs, results.groups, confidence)
        could_be_luck = rules.confidence > 0 and (interval is None or interval[1] >= 0)
        moderate = drop <= _NOISE_LIMIT * allowed and ours.value >= _LOST * theirs.value
        outcome = "noise" if could_be_luck and moderate else "failed"
        if images < rules.min_support and measure.rule not in _ALWAYS_JUDGED:
            outcome = "few"

    value, their_value = (None if math.isnan(side.value) else side.value for side in (ours, theirs))
    other = "the live model" if rival.role == BASELINE else "the reference"
    lead = {
        "failed": f"It is worse than {other}",
        "noise": f"It is below {other}, though within noise",
        "few": f"It is below {other}, on too few images to judge (gate.min_support is {rules.min_support})",
    }
    text = (
        f"{lead.get(outcome)}: its {measure.name} is {figure(value, 4)}, and version {rival.version} gets "
        f"{figure(their_value, 4)}, on {support} (gate.{measure.rule} is {allowed:g})."
    )
    return Check.model_validate(
        {"rule": f"gate.{measure.rule}", "measure": measure.name, "outcome": outcome, "support": support}
        | {"value": value, "limit": allowed, "against": rival.version, "their_value": their_value}
        | {"interval": interval, "text": text if outcome in lead else ""}
    )


def miou_difference(results: ImageResults, rival: Rival, confidence: float) -> Difference | None:
    everywhere = np.ones(len(results), bool)
    ours, theirs = (_iou(results, rival.shared_classes, everywhere, model) for model in (CANDIDATE, rival.role))
    if math.isnan(ours.value):
        return None
    low, high = paired_interval(ours, theirs, results.groups, confidence) or (None, None)
    groups = len(set(results.groups))
    return Difference(value=ours.value - theirs.value, low=low, high=high, confidence=confidence, groups=groups)
