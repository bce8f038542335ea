"""Decides whether a model may replace another, says how much that rests on, and what the user can do."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from maskline.modules.config.gate import MOST_REFERENCES, GateConfig
from maskline.modules.data.description import Description
from maskline.modules.evaluation.gate.measures import (
    CLEAN_IMAGES,
    ON_EARLIER_IMAGES,
    Measure,
    Rival,
    f1,
    iou,
    measures_for,
    measures_led_by,
    next_references,
    paired_estimate,
)
from maskline.modules.evaluation.gate.rules import (
    check_classes,
    check_drops,
    check_first_false_alarms,
    check_floors,
    miou_difference,
)
from maskline.modules.evaluation.gate.verdict import Check, Decision, Verdict
from maskline.modules.evaluation.metrics import (
    BASELINE,
    BLIND,
    CANDIDATE,
    ImageResults,
    Metrics,
    describe_joined_regions,
    is_about_parts,
)
from maskline.modules.exports.card import Card
from maskline.modules.tasks.counts import REGION_SIZES
from maskline.modules.wording import counted, listed

_FEW_IMAGES = 10  # with a class, for a first model's scores
_NAMED, _NAMED_MEASURES = 6, 3
_LEAST_MORE = 30  # good parts that are worth asking for

Finding = tuple[Check, Measure, Rival]

_LONGER = "Train for longer with --time-budget"
_FEWER_ALARMS = "Add good parts like those with false alarms, or ask for fewer: `maskline tune --max-false-alarms`"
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


def decide(
    metrics: dict[str, Metrics],
    results: ImageResults,
    data: Description,
    rivals: list[Rival],
    rules: GateConfig,
    card: Card | None = None,
) -> Verdict:
    """Gives the verdict on the model of `card`.

    `metrics` are by role. `rivals` are the live model and then the references, newest first.
    """
    floors = list(check_floors(metrics[CANDIDATE], metrics[BLIND], rules, bool(card and card.has_prototypes)))
    floors += [] if rivals else check_first_false_alarms(metrics[CANDIDATE], rules)
    measures = {rival.role: measures_for(results, data, rival) for rival in rivals}
    findings: list[Finding] = []
    for rival in rivals:
        of_rival = measures[rival.role]
        if rival.role != BASELINE and rival.version != rules.reference:
            of_rival = measures_led_by(rival, rivals, of_rival, rules)
        checks = check_drops(results, of_rival, rival, rules)
        findings += [(check, measure, rival) for check, measure in zip(checks, of_rival, strict=True)]

    below = [check for check in floors if check.outcome == "failed"]
    harm, doubt = ([finding for finding in findings if finding[0].outcome == kind] for kind in ("failed", "undecided"))
    lost = list(check_classes(rivals[0], rules)) if rivals else []
    decision: Decision = "passed"
    reasons, next_steps, warnings = _texts([*below, *lost, *(item[0] for item in harm)]), [], []
    if below:
        decision, next_steps = "below_floor", [advice_on_floor(check, card) for check in below]
    elif lost:
        decision, next_steps = "worse", [FOR_LOST_CLASS]
    elif harm:
        decision, next_steps = "worse", list(advice_on_harm(harm))
    elif doubt and rules.undecided == "keep":
        decision, reasons = "undecided", _texts(item[0] for item in doubt)
        next_steps = list(advice_on_doubt(doubt, results, data))
    elif doubt:
        warnings = [f"{text} It passes since gate.undecided is push." for text in _texts(item[0] for item in doubt)]

    unjudged = not_judged(measures[BASELINE], results, data, rivals[0], rules) if rivals else []
    if unjudged and not (below or lost or harm):  # a rejection needs no word on what else may be worse
        warnings.append(describe_not_judged(unjudged))
    if not (rivals or below) and (len(data.classes) > 2 or not is_about_parts(metrics[CANDIDATE])):
        warnings.append(describe_first_verdict(metrics[CANDIDATE], results, data))
    elif is_about_parts(metrics[CANDIDATE]) and not below:
        warnings += describe_missing_parts(metrics[CANDIDATE], data)
    warnings += filter(None, [describe_joined_regions(metrics[CANDIDATE])])
    if data.is_scribbled("test"):
        warnings.append(
            f"The test masks are scribbles, on {data.labelled_share['test']:.1%} of the pixels. "
            "A score on strokes can't show whether outlines are right, or whether anything is marked falsely between "
            "the strokes, so it is too high. "
            "Label a few test images in full, and give them as a source with `split: test`."
        )
    kept = next_references(rivals, measures, rules, MOST_REFERENCES)
    return Verdict(
        fingerprint="",
        decision=decision,
        reasons=reasons,
        advice=list(dict.fromkeys(next_steps)),
        warnings=warnings,
        not_judged=unjudged,
        checks=[*floors, *lost, *(finding[0] for finding in findings)],
        metrics=metrics[CANDIDATE],
        baseline_metrics=metrics.get(BASELINE),
        difference=miou_difference(results, rivals[0], rules.confidence) if rivals else None,
        next_references=sorted(rival.version for rival in kept if rival.version),
    )


def _texts(checks: Iterable[Check]) -> list[str]:
    """Gives one reason for each measure, even if it fails against several models, or on the earlier images too."""
    told: dict[tuple[str, str], str] = {}
    for check in checks:
        told.setdefault((check.rule, check.measure.removesuffix(ON_EARLIER_IMAGES)), check.text)
    return list(told.values())


def not_judged(
    measures: list[Measure], results: ImageResults, data: Description, rival: Rival, rules: GateConfig
) -> list[str]:
    true = results.overlaps(CANDIDATE)[2]
    shared = [] if rival.only_parts else rival.shared_classes
    absent = [data.class_names[index] for index in shared if not true[:, index].any()]
    few = [measure for measure in measures if measure.earlier is None and measure.support < rules.support_needed]
    few.sort(key=lambda measure: not measure.is_whole)
    return [
        *(f"IoU of {name} (no test image)" for name in absent),
        *(f"{measure.name} ({counted(measure.support, 'test image')})" for measure in few),
    ]


def describe_not_judged(names: list[str]) -> str:
    some = listed(names, _NAMED_MEASURES, "; ")
    return f"There are too few test images to judge these, so a drop there may go unseen: {some}."


def describe_first_verdict(metrics: Metrics, results: ImageResults, data: Description) -> str:
    images = (results.overlaps(CANDIDATE)[2] > 0).sum(axis=0).tolist()  # of each class
    foreground = sorted((count, at) for at, count in enumerate(images) if at != data.background and data.pixels[at])
    scarce = [
        f"{data.class_names[at]} is in {f'only {count}' if count else 'none'} of them"
        for count, at in foreground
        if count < min(_FEW_IMAGES, len(results))
    ]
    tested = counted(len(results), "test image")
    if data.has_volumes:
        tested = f"{counted(len(results), 'test slice')} of {counted(data.stacks.get('test', 0), 'volume')}"
    text = f"There is no earlier model to compare with, and this verdict rests on {tested}"
    sentences = [f"{text}: {listed(scarce, _NAMED)}." if scarce else f"{text}."]

    every = list(range(len(data.classes)))
    name, ours = "mIoU", iou(results, every, CANDIDATE)
    if data.has_objects:
        name, ours = "F1", f1(results, every, list(range(len(REGION_SIZES))), CANDIDATE)
    nothing = replace(ours, numerators=0 * ours.numerators)
    if interval := paired_estimate(ours, nothing, results.groups).interval(0.95):
        sentences.append(f"On other images, its {name} could be from {max(0, interval[0]):.2f} to {interval[1]:.2f}.")
    if metrics["false_alarms"]:
        clean = counted(metrics["clean_images"], "clean slice" if data.has_volumes else "clean image")
        sentences.append(f"It flags {metrics['false_alarms']:,} of {clean}.")
    if scarce or len(results) < _FEW_IMAGES:
        sentences.append("So few test images prove little. Label more before you rely on this model.")
    return " ".join(sentences)


def describe_missing_parts(metrics: Metrics, data: Description) -> Iterator[str]:
    """Says what the test lacks to tell what a model does on the line."""
    defects, good = metrics["defective_images"], metrics["clean_images"]
    if not defects:
        yield (
            "How many defects it catches is not known until some are in the test. "
            "To find some to label, use `maskline suggest`."
        )
    elif defects < _FEW_IMAGES:
        yield f"The test has only {counted(defects, 'defect')}. Label more before you rely on how many it catches."
    if good < _FEW_IMAGES:
        more = max(_LEAST_MORE, _in_all(_FEW_IMAGES - good, data))
        yield f"The test has only {counted(good, 'good part')}, too few to judge false alarms. Add {more} with --good."


def _in_all(for_the_test: int, data: Description) -> int:
    """Says how many images must be added, so that this many join the test."""
    return 10 * math.ceil(for_the_test * sum(data.splits.values()) / max(1, data.splits["test"]) / 10)


def advice_on_floor(check: Check, card: Card | None) -> str:
    if check.value is None:
        return "Label more images, so that the test split can show every score that has a floor."
    if check.rule == "gate.min_region_recall" and card and card.min_score is not None:  # which no threshold overrules
        return (
            f"To flag more parts, set model.min_score below {card.min_score:.1f}. `maskline tune` shows how many good "
            "parts that costs. Or label more defects."
        )
    return _FOR_FLOORS[check.rule]


def advice_on_harm(findings: list[Finding]) -> Iterator[str]:
    on_all = [measure for _, measure, _ in findings if measure.earlier is None]
    if not on_all:
        yield _CHECK_NEW_LABELS
    elif on_all[0].rule in ("max_drop", "max_f1_drop", "max_count_error_rise"):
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
    for kind, count in sorted(
        needed.items(), key=lambda item: (item[0] != CLEAN_IMAGES, item[1])
    ):  # the cheapest first
        brought = _in_all(count, data)
        if kind == CLEAN_IMAGES:
            yield f"To settle it, add about {brought:,} more good parts with --good. They need no masks."
        else:
            images = counted(count, "more test image")
            yield f"To settle it, add about {images}{kind}. That is about {brought:,} more labels."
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
