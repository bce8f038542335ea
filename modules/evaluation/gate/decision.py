"""Decides, from each test image's counts, whether a model may take another's place."""

from collections.abc import Iterable

from maskline.modules.config.gate import MOST_REFERENCES, GateConfig
from maskline.modules.data.description import Description
from maskline.modules.evaluation.gate import advice, support
from maskline.modules.evaluation.gate.drops import check_classes, check_drops, miou_difference
from maskline.modules.evaluation.gate.floors import check_floors
from maskline.modules.evaluation.gate.measures import ON_EARLIER_IMAGES, Rival, measures_for
from maskline.modules.evaluation.gate.references import measures_led_by, next_references
from maskline.modules.evaluation.gate.verdict import Check, Decision, Verdict
from maskline.modules.evaluation.image_results import BASELINE, BLIND, CANDIDATE, ImageResults
from maskline.modules.evaluation.metrics import Metrics


def decide(
    metrics: dict[str, Metrics], results: ImageResults, data: Description, rivals: list[Rival], rules: GateConfig
) -> Verdict:
    """`metrics` are by role. `rivals` are the live model and then the references, newest first; or none at all."""
    floors = list(check_floors(metrics[CANDIDATE], metrics[BLIND], rules))
    measures = {rival.role: measures_for(results, data, rival) for rival in rivals}
    findings: list[advice.Finding] = []
    for rival in rivals:
        own = measures[rival.role]
        if rival.role != BASELINE and rival.version != rules.reference:
            own = measures_led_by(rival, rivals, own, rules)
        checks = check_drops(results, own, rival, rules)
        findings += [(check, measure, rival) for check, measure in zip(checks, own, strict=True)]

    below = [check for check in floors if check.outcome == "failed"]
    harm, doubt = ([own for own in findings if own[0].outcome == kind] for kind in ("failed", "undecided"))
    lost = list(check_classes(rivals[0], rules)) if rivals else []
    decision: Decision = "passed"
    reasons, next_steps, warnings = _texts([*below, *lost, *(own[0] for own in harm)]), [], []
    if below:
        decision, next_steps = "below_floor", list(map(advice.advice_on_floor, below))
    elif lost:
        decision, next_steps = "worse", [advice.FOR_LOST_CLASS]
    elif harm:
        decision, next_steps = "worse", list(advice.advice_on_harm(harm))
    elif doubt and rules.undecided == "keep":
        decision, reasons = "undecided", _texts(own[0] for own in doubt)
        next_steps = list(advice.advice_on_doubt(doubt, results, data))
    elif doubt:
        warnings = [f"{text} It passes since gate.undecided is push." for text in _texts(own[0] for own in doubt)]

    unjudged = support.not_judged(measures[BASELINE], results, data, rivals[0], rules) if rivals else []
    if unjudged:
        warnings.append(support.describe_not_judged(unjudged))
    if not (rivals or below):
        warnings.append(support.describe_first_verdict(metrics[CANDIDATE], results, data))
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
        checks=[*floors, *lost, *(own[0] for own in findings)],
        metrics=metrics[CANDIDATE],
        baseline_metrics=metrics.get(BASELINE),
        difference=miou_difference(results, rivals[0], rules.confidence) if rivals else None,
        next_references=sorted(rival.version for rival in kept if rival.version),
    )


def _texts(checks: Iterable[Check]) -> list[str]:
    """A measure that fails against several models, or on all images and on the earlier ones, is one reason."""
    told: dict[tuple[str, str], str] = {}
    for check in checks:
        told.setdefault((check.rule, check.measure.removesuffix(ON_EARLIER_IMAGES)), check.text)
    return list(told.values())
