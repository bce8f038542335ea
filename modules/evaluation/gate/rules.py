"""The gate's rules: floors, which need no other model, and drops against an earlier one.

Every measure is searched for harm. On a few, the candidate must also prove that it has done none.
Each test is written so that NaN fails it.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from scipy import special

from maskline.modules.config.gate import GateConfig
from maskline.modules.evaluation.gate.measures import (
    CAUGHT,
    Estimate,
    Measure,
    Rival,
    cleared,
    free_of_stray_regions,
    iou,
    paired_estimate,
)
from maskline.modules.evaluation.gate.verdict import Check, Difference
from maskline.modules.evaluation.metrics import CANDIDATE, ImageResults, Metrics, is_about_parts
from maskline.modules.wording import counted, describe_objects, describe_parts, figure, share_interval

_NOISE_LIMIT = 5  # times the drop allowed: no more than this is put down to noise
_LOST = 0.25  # of the earlier score: a fall to below this is a total loss
_PROOF = 0.87  # one-sided: a model that loses the whole margin passes about one time in eight
_SETTLING = 0.95  # the same, for the number of images to ask for; at _PROOF they would settle it only half the time
_FEW_REGIONS = 2  # of one size: to lose no more than these is no total loss, and a gain elsewhere outweighs it
_LEAST_CAUGHT, _MOST_FIRST_ALARMS = 1 / 3, 0.3
_LEAST_F1 = 0.2  # a guess that ignores the image finds next to no object
_MAIN = ("max_drop", "max_f1_drop", "max_count_error_rise")
_ALWAYS_JUDGED = (*_MAIN, "max_class_drop")
_MOST_MARKED = 0.5  # of a flagged part's sound pixels; a U-Net that marks more touches defects by chance


def check_floors(metrics: Metrics, blind: Metrics, rules: GateConfig, has_prototypes: bool = False) -> Iterator[Check]:
    images = counted(metrics["images"], "test image")
    learning = _check_learning(metrics, blind, rules, images)
    if learning.outcome == "failed" and is_about_parts(metrics):
        learning = _check_catching(metrics, rules, has_prototypes) or learning
    yield learning
    if (objects := metrics.get("objects")) and objects["true"] and rules.blind_margin:
        check = _floor("blind_margin", "F1 of objects", objects["f1"], _LEAST_F1, images)
        text = (
            f"The model has learned too little: it {describe_objects(objects)}. Its F1 must be at least {_LEAST_F1:g}."
        )
        yield check.model_copy(update={"text": check.text and f"{text} gate.blind_margin=0 lifts that floor."})
    yield _floor("min_miou", "mIoU", metrics["miou"], rules.min_miou, images)

    present = [name for name, pixels in metrics["pixels"].items() if pixels]
    floors = rules.min_iou if isinstance(rules.min_iou, dict) else dict.fromkeys(present, rules.min_iou)
    for name, floor in floors.items():
        if floor:
            pixels = counted(metrics["pixels"].get(name, 0), "test pixel")
            yield _floor("min_iou", f"IoU of {name}", metrics["iou"].get(name), floor, pixels)
    for name, of_slice in metrics["slices"].items() if rules.min_slice_miou else ():
        support = counted(of_slice["images"], "test image")
        yield _floor("min_slice_miou", f"mIoU on {name}", of_slice["miou"], rules.min_slice_miou, support)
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


def _check_catching(metrics: Metrics, rules: GateConfig, has_prototypes: bool) -> Check | None:
    """Judges by parts a model whose outlines are no better than a guess. Gives None if no test image has a defect."""
    defective, flagged = metrics["defective_images"], metrics["false_alarm_rate"]
    share, support = metrics["caught"] / defective if defective else None, counted(defective, "defect")
    check = _floor("blind_margin", CAUGHT, share, max(_LEAST_CAUGHT, flagged + rules.blind_margin), support)
    if has_prototypes and defective < rules.support_needed:  # they need no defect to work, and so few show nothing
        return check.model_copy(update={"outcome": "passed", "text": ""})
    if not defective:
        return None
    cause = f"To clearly beat a guess that ignores the image, it must catch {check.limit:.0%}"
    if check.outcome == "passed" and not has_prototypes:
        marked = _marked_share(metrics)
        check = _floor("blind_margin", "share of a flagged part that is marked", marked, _MOST_MARKED, support, True)
        cause = (
            f"But it marks about {marked:.0%} of each flagged part. "
            "With so large a mask, even a guess that ignores the image touches defects"
        )
    text = f"The model has learned too little: it {describe_parts(metrics)}. {cause} (gate.blind_margin)."
    return check.model_copy(update={"text": check.text and text})


def _marked_share(metrics: Metrics) -> float:
    """Estimates the share of the background that is marked in a flagged part. Parts that pass don't thin it out."""
    (background,) = metrics["pixels"].keys() - metrics["regions_by_class"].keys()
    flagged = metrics["defective_images"] + metrics["false_alarms"]
    return min(1.0, (1 - metrics["recall"][background]) * metrics["images"] / flagged)


def check_first_false_alarms(metrics: Metrics, rules: GateConfig) -> Iterator[Check]:
    """Fails a first model that clearly scraps good parts by the dozen. A later one is held to the live model."""
    if not (is_about_parts(metrics) and rules.blind_margin and rules.max_false_alarm_rate == 1):
        return
    flagged, clean = metrics["false_alarms"], metrics["clean_images"]
    if share_interval(flagged, clean)[0] > _MOST_FIRST_ALARMS:
        check = _floor(
            "max_false_alarm_rate",
            "false-alarm rate",
            flagged / clean,
            _MOST_FIRST_ALARMS,
            counted(clean, "good part"),
            ceiling=True,
        )
        text = (
            f"It flags {flagged:,} of {counted(clean, 'good part')}, which is clearly over {_MOST_FIRST_ALARMS:.0%}. "
            "To allow that, set gate.max_false_alarm_rate."
        )
        yield check.model_copy(update={"text": text})


class _Comparison:
    """Of the candidate and one rival, on one measure."""

    def __init__(self, measure: Measure, results: ImageResults, rival: Rival, rules: GateConfig) -> None:
        self.measure, self.rival, self._rules, self._groups = measure, rival, rules, results.groups
        self._results, self._ours, self._theirs = results, measure.of(CANDIDATE), measure.of(rival.role)
        self._fewer = int(self._theirs.numerators.sum() - self._ours.numerators.sum())  # regions, or cleared images
        self._loses_few_regions = measure.is_size and self._fewer <= _FEW_REGIONS and rules.max_region_drop is None
        self.drop, self._allowed = self._theirs.value - self._ours.value, rules.allowance(measure.rule)
        self.images = measure.support
        always_judged = measure.rule in _ALWAYS_JUDGED and measure.earlier is None
        self._few = self.images < rules.support_needed and not always_judged
        self._waived = self._few and rules.min_support is not None  # the user has said not to judge so few
        self._margin = rules.margin(measure.rule) if measure.needs_proof and not self._waived else None

    @cached_property
    def _estimate(self) -> Estimate:
        return paired_estimate(self._ours, self._theirs, self._groups)

    def check(self, confidence: float) -> Check:
        outcome = self._harm(confidence)
        if outcome != "failed" and self._margin is not None and not self._is_proven(self._margin):
            outcome = "undecided"
        if outcome == "undecided" and self._loses_few_regions and self._gains_elsewhere():
            outcome = "few"
        value, their_value = (None if math.isnan(side.value) else side.value for side in (self._ours, self._theirs))
        return Check.model_validate(
            {"rule": f"gate.{self.measure.rule}", "measure": self.measure.name, "outcome": outcome}
            | {"value": value, "their_value": their_value, "against": self.rival.version, "support": self._support}
            | {"limit": self._allowed, "margin": self._margin}
            | {"interval": None if outcome == "passed" else self._estimate.interval(confidence)}
            | {"more_images": self._more_images() if outcome == "undecided" else None}
            | {"text": "" if outcome == "passed" else self._text(outcome, value, their_value)}
        )

    @property
    def _is_lost(self) -> bool:
        return self.measure.rule != "max_count_error_rise" and self._ours.value < _LOST * self._theirs.value

    def _harm(self, confidence: float) -> str:
        if self.drop <= self._allowed + 1e-12:
            return "passed"
        if self._is_lost and self.measure.is_whole and not self._loses_few_regions:
            return "failed"
        large = self._is_lost or not self.drop <= _NOISE_LIMIT * self._allowed  # NaN is large
        if self._few or self._loses_few_regions:
            return "undecided" if large and not self._waived else "few"
        interval = self._estimate.interval(confidence)
        could_be_luck = self._rules.confidence > 0 and (interval is None or interval[1] >= 0)
        return "noise" if could_be_luck and not large else "failed"

    def _is_proven(self, margin: float) -> bool:
        estimate = self._estimate
        if _is_within(estimate, margin):
            return True
        if self.measure.rule not in _MAIN and estimate.none_worse:
            return True
        if self.measure.rule == "max_false_alarm_rise":
            return self._is_one_unlucky_alarm(margin)
        if self.measure.earlier is None or self.drop > margin:
            return False
        # The earlier test images are too few for proof, so the later ones count too. They don't if the candidate
        # does clearly better on them, since that could hide a drop on the earlier ones.
        ours, theirs = (
            self.measure.scores(role).within(~self.measure.earlier) for role in (CANDIDATE, self.rival.role)
        )
        return not ours.value - theirs.value > estimate.value + estimate.reach(_PROOF)

    def _is_one_unlucky_alarm(self, margin: float) -> bool:
        """Says whether the proof lacks just one clean image, and the images with defects give it in that one's place.

        Equal models seldom flag the very same images, so among a few clean ones a single alarm is often bad luck.
        A model that really flags more also marks more stray regions beside the defects.
        """
        ours, theirs = (free_of_stray_regions(self._results, role) for role in (CANDIDATE, self.rival.role))
        elsewhere = paired_estimate(ours, theirs, self._groups)
        if elsewhere.groups < self._rules.support_needed or not _is_within(elsewhere, margin):
            return False
        hits = self._ours.numerators.copy()
        hits[(self._theirs.numerators - hits).argmax()] = 1
        without_it = paired_estimate(replace(self._ours, numerators=hits), self._theirs, self._groups)
        return without_it.none_worse or _is_within(without_it, margin)

    def _gains_elsewhere(self) -> bool:
        """Says whether the candidate is shown to raise fewer false alarms, or to have a higher mIoU."""
        results, roles = self._results, (CANDIDATE, self.rival.role)
        ours, theirs = (cleared(results, role) for role in roles)
        spared = ours.numerators.sum() - theirs.numerators.sum()  # clean images
        if spared > self._fewer and _is_within(paired_estimate(ours, theirs, self._groups), 0):
            return True
        ours, theirs = (iou(results, self.rival.shared_classes, role) for role in roles)
        return _is_within(paired_estimate(ours, theirs, self._groups), -self._rules.allowance("max_drop"))

    @property
    def _largest_drop(self) -> float:
        """That the test images leave possible."""
        return min(1.0, self.drop + self._estimate.reach(_PROOF))

    def _more_images(self) -> int | None:
        """Estimates how many more test images would settle it. Gives None for the earlier ones, which can't be added
        to."""
        if self.measure.earlier is not None:
            return None
        least = max(2, self._rules.support_needed - self.images)
        if not self._margin or self._estimate.groups < 2:
            return least
        # A drop right at the margin could never be settled, and most likely the truth is not just there.
        distance = max(abs(self._margin - self.drop), self._margin / 2)
        needed = self.images * (self._estimate.error * special.ndtri(_SETTLING) / distance) ** 2
        return max(least, _round_up(needed - self.images))

    @property
    def _support(self) -> str:
        supporting = self._ours.support.any(axis=1)
        scenes = len(set(self._groups[supporting]))
        text = counted(self.images, "test image") + (f" of {counted(scenes, 'scene')}" if scenes < self.images else "")
        if self.measure.rule == "max_region_drop":
            return f"{counted(int(self._ours.support.sum()), 'region')} in {text}"
        return text

    def _text(self, outcome: str, value: float | None, their_value: float | None) -> str:
        other, rule = self.rival.name, f"gate.{self.measure.rule}"
        subject = f"version {self.rival.version}" if self.rival.version else other
        scores = (
            f"its {self.measure.name} is {figure(value, 4)}, and {subject} gets {figure(their_value, 4)}, "
            f"on {self._support}"
        )
        change = "drop"
        if self.measure.rule == "max_false_alarm_rise":
            ours, theirs = (self.images - side.numerators.sum() for side in (self._ours, self._theirs))
            clean = counted(self.images, "clean test image")
            change, scores = "rise", f"it flags {ours:,} of {clean}, and {subject} flags {theirs:,}"
        elif self.measure.rule == "max_count_error_rise":
            ours, theirs = (1 - side.value for side in (self._ours, self._theirs))
            change, scores = (
                "rise",
                f"its counts are off by {ours:.1%}, and those of {subject} by {theirs:.1%}, on {self._support}",
            )
        elif self.measure.name == CAUGHT:
            ours, theirs = (side.numerators.sum() for side in (self._ours, self._theirs))
            scores = f"it catches {ours:,} of {counted(self.images, 'defect')}, and {subject} catches {theirs:,}"
        if outcome == "failed":
            always = " A score that falls by more than three quarters always fails." * (
                self._is_lost and self._few and change == "drop"
            )
            return f"It is worse than {other}: {scores} ({rule} is {self._allowed:g}).{always}"
        if outcome == "noise":
            return f"It is below {other}, though that may be chance: {scores}."
        if outcome == "few":
            scarce = "regions" if self._loses_few_regions else "images"
            return f"It is below {other}, on too few {scarce} to judge: {scores}."
        if self._margin is None or self._estimate.groups < 2:
            return f"It may be worse than {other}: {scores}. That is too few to tell."
        return (
            f"It may be worse than {other}: {scores}. The true {change} could be as much as {self._largest_drop:.3f}, "
            f"and must be shown to be under {self._margin:g} ({rule})."
        )


def _is_within(estimate: Estimate, margin: float) -> bool:
    """Says whether the test images prove that our score is at most this much below theirs."""
    return min(1.0, estimate.reach(_PROOF) - estimate.value) <= margin + 1e-12


def _round_up(count: float) -> int:
    """Rounds up to a figure that claims no more precision than it has."""
    unit = 1 if count <= 10 else 5 if count <= 50 else 10 ** int(math.log10(count))
    return math.ceil(count / unit) * unit


def check_drops(results: ImageResults, measures: list[Measure], rival: Rival, rules: GateConfig) -> list[Check]:
    """Compares the candidate with a rival, and gives a check for each measure."""
    # Among many classes or slices some will look worse by luck, so each rule's doubt is shared out.
    shares = Counter(measure.rule for measure in measures)
    return [
        _Comparison(measure, results, rival, rules).check(1 - (1 - rules.confidence) / shares[measure.rule])
        for measure in measures
    ]


def check_classes(rival: Rival, rules: GateConfig) -> Iterator[Check]:
    """Fails each class that the candidate has lost. No score could: the test images have lost it too."""
    for name in rival.lost_classes:
        yield Check(
            rule="gate.max_class_drop",
            measure=f"IoU of {name}",
            outcome="failed",
            value=None,
            limit=rules.allowance("max_class_drop"),
            support="no test image",
            against=rival.version,
            text=f"It has lost the class {name}, which {rival.name} can find. It learned from no label of that name.",
        )


def miou_difference(results: ImageResults, rival: Rival, confidence: float) -> Difference | None:
    ours, theirs = (iou(results, rival.shared_classes, model) for model in (CANDIDATE, rival.role))
    if math.isnan(ours.value) or rival.only_parts:
        return None
    estimate = paired_estimate(ours, theirs, results.groups)
    low, high = estimate.interval(confidence) or (None, None)
    support = {"groups": len(set(results.groups)), "images": len(results)}
    return Difference(value=estimate.value, low=low, high=high, confidence=confidence, **support)
