"""Decides, from the Evaluator's counts, whether a model may go live."""

from collections.abc import Iterator
from dataclasses import dataclass

from maskline.modules.config.gate import GateConfig
from maskline.modules.data.class_list import match_classes
from maskline.modules.data.description import Description
from maskline.modules.evaluation.comparability import shared_classes
from maskline.modules.evaluation.drops import Rival, check_drops, miou_difference
from maskline.modules.evaluation.floors import check_floors
from maskline.modules.evaluation.image_results import BASELINE, BLIND, CANDIDATE, REFERENCE, ImageResults
from maskline.modules.evaluation.metrics import Metrics
from maskline.modules.evaluation.verdict import Verdict
from maskline.modules.serving.card import Card
from maskline.modules.serving.releases import Release
from maskline.modules.wording import counted


@dataclass(frozen=True)
class Released:
    card: Card
    release: Release
    seen: frozenset[str] = frozenset()  # digests of the pictures that it learned from


def judge(
    fingerprint: str,
    metrics: dict[str, Metrics],
    results: ImageResults,
    data: Description,
    earlier: dict[str, Released],
    rules: GateConfig,
) -> Verdict:
    """`metrics` and `earlier` are by role. An earlier model with no metrics could not be compared."""
    compared = {role: model for role, model in earlier.items() if role in metrics}
    rivals = {role: Rival(role, own.release.version, shared_classes(own.card, data)) for role, own in compared.items()}
    checks = list(check_floors(metrics[CANDIDATE], metrics[BLIND], rules))
    for rival in rivals.values():
        checks += check_drops(results, data, rival, rules)

    told: dict[tuple[str, str], str] = {}  # a measure that fails against both models is one reason
    for check in checks:
        if check.outcome == "failed":
            told.setdefault((check.rule, check.measure), check.text)
    live = earlier.get(BASELINE)
    unchanged = bool(live and live.release.fingerprint == fingerprint)
    withdrawal = live and live.release.withdrawal_of(fingerprint)
    warnings = [text for role, model in compared.items() for text in _warnings(role, model, results, data)]
    anew = rules.start_anew if live and BASELINE not in compared else None
    if live and anew:
        warnings.append(f"It was not compared with version {live.release.version}, as this run starts anew: {anew}")

    # The reference is the best release so far, so that small drops can't add up.
    best = rivals.get(REFERENCE) or rivals.get(BASELINE)
    lead = miou_difference(results, best, rules.confidence) if best else None
    stays = best and (rules.reference == best.version or not lead or lead.value < 0)
    return Verdict(
        fingerprint=fingerprint,
        reasons=[] if unchanged else [*([withdrawal.explanation] if withdrawal else []), *told.values()],
        unchanged=unchanged,
        warnings=warnings,
        checks=checks,
        metrics=metrics[CANDIDATE],
        baseline=live.release.version if live else None,
        baseline_metrics=metrics.get(BASELINE),
        difference=miou_difference(results, rivals[BASELINE], rules.confidence) if BASELINE in rivals else None,
        reference=rivals[REFERENCE].version if REFERENCE in rivals else None,
        reference_metrics=metrics.get(REFERENCE),
        next_reference=best.version if best and stays else None,
        started_anew=anew,
    )


def _warnings(role: str, model: Released, results: ImageResults, data: Description) -> Iterator[str]:
    name = f"The {'live model' if role == BASELINE else 'reference'}, version {model.release.version},"
    if seen := [image["file"] for image in results.images if image["picture"] in model.seen]:
        yield (
            f"{name} was trained on {len(seen):,} of today's {counted(len(results), 'test image')}, such as "
            f"{seen[0]}. That flatters its scores; if that stops a good model, `maskline promote` overrules the gate."
        )
    matches = match_classes(model.card.classes, data.classes)
    if lost := [item.name for item, match in zip(model.card.classes, matches, strict=True) if match is None]:
        yield f"{name} knows {', '.join(lost)}, which this data lacks and the new model can't predict."
    absent = [data.class_names[at] for at in matches if at is not None and not data.class_pixels["test"][at]]
    if absent and role == BASELINE:
        yield f"No test image has {', '.join(absent)}, so a loss there would go unseen."
