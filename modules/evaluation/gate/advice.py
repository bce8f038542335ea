"""What a user can do about a verdict, by the rule that stopped the model."""

import math
from collections.abc import Iterator

from maskline.modules.data.description import Description
from maskline.modules.evaluation.gate.bootstrap import paired_estimate
from maskline.modules.evaluation.gate.measures import Measure, Rival, iou
from maskline.modules.evaluation.gate.verdict import Check
from maskline.modules.evaluation.image_results import CANDIDATE, ImageResults
from maskline.modules.wording import counted

Finding = tuple[Check, Measure, Rival]

_LONGER = "Train for longer with --time-budget"
_FEWER_ALARMS = "Add clean images like those with false alarms, or raise model.thresholds or model.min_region."
_FOR_FLOORS = {
    "gate.blind_margin": (
        f"{_LONGER}. If that doesn't help, see that each mask fits its image: `maskline check DATA --preview sheet.png`"
    ),
    "gate.min_miou": f"{_LONGER}, or label more images.",
    "gate.min_iou": f"{_LONGER}, or label more images of the class that is below its floor.",
    "gate.min_slice_miou": "Label more images of the slice that is below its floor.",
    "gate.min_region_recall": "To find more regions, lower model.thresholds, or label more images that have them.",
    "gate.max_false_alarm_rate": _FEWER_ALARMS,
}
_CHECK_NEW_LABELS = (
    "The new model does worse on the images that were tested before than on the others. Check the labels that you have "
    "added since: they may be drawn in another way. More test images would not settle this."
)
_HOW_TO_ADD = (
    "A share of all new pairs goes to the test by itself. To send a new pair there, name it in data.hold_out. "
    "To release a model that is not clearly worse, use --set gate.undecided=push"
)

FOR_LOST_CLASS = (
    "If the labels of that class are missing or were renamed by mistake, put them back, or give the old name in "
    "data.classes. To drop or rename the class on purpose, release this model with `maskline promote`."
)


def advice_on_floor(check: Check) -> str:
    if check.value is None:
        return "Label more images, so that the test split can show every score that has a floor."
    return _FOR_FLOORS[check.rule]


def advice_on_harm(findings: list[Finding]) -> Iterator[str]:
    on_all = [measure for _, measure, _ in findings if measure.earlier is None]
    if not on_all:
        yield _CHECK_NEW_LABELS
    elif on_all[0].rule == "max_drop":
        yield f"Check the labels and settings that have changed since the last release. Or: {_LONGER.lower()}."
    else:
        for measure in on_all:
            if measure.rule == "max_false_alarm_rise":
                yield _FEWER_ALARMS
            else:
                yield f"Check the labels of the images{measure.images}, and add more such images to the data."


def advice_on_doubt(findings: list[Finding], results: ImageResults, data: Description) -> Iterator[str]:
    needed: dict[str, int] = {}  # by the kind of image
    for check, measure, rival in findings:
        if check.more_images:
            kind = measure.images or _least_certain_class(results, data, rival)
            needed[kind] = max(needed.get(kind, 0), check.more_images)
    for kind, count in needed.items():
        yield f"To settle it, add about {counted(count, 'more test image')}{kind}."
    if any(measure.rule == "max_false_alarm_rise" for _, measure, _ in findings):
        yield _FEWER_ALARMS
    yield _HOW_TO_ADD if needed else _CHECK_NEW_LABELS


def _least_certain_class(results: ImageResults, data: Description, rival: Rival) -> str:
    def error(index: int) -> float:
        ours, theirs = (iou(results, [index], role) for role in (CANDIDATE, rival.role))
        estimate = paired_estimate(ours, theirs, results.groups)
        return math.inf if estimate.groups < 2 else estimate.error

    true = results.overlaps(CANDIDATE)[2]
    present = [index for index in rival.shared_classes if index != data.background and true[:, index].any()]
    return f", above all with {data.class_names[max(present, key=error)]}" if present else ""
