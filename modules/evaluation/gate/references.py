"""Holds each measure to its own best release, so that small drops can't add up."""

from dataclasses import replace

from maskline.modules.config.gate import GateConfig
from maskline.modules.evaluation.gate.measures import Measure, Rival
from maskline.modules.evaluation.image_results import BASELINE, CANDIDATE

Measures = dict[str, list[Measure]]  # by the rival's role


def _lead(measure: Measure, role: str, others: list[str]) -> float:
    return measure.value(role) - max(map(measure.value, others))


def measures_led_by(reference: Rival, rivals: list[Rival], measures: list[Measure], rules: GateConfig) -> list[Measure]:
    """Those on which it is the best of the rivals, which come newest first. Of equals, the newest is the best."""
    roles = [rival.role for rival in rivals]
    newer, led = roles[: roles.index(reference.role)], []
    for measure in measures:
        if not (_lead(measure, reference.role, newer) > 0 and _lead(measure, reference.role, roles) >= 0):
            continue
        if _lead(measure, CANDIDATE, [BASELINE]) < 0:
            led.append(measure)
        elif measure.support >= rules.support_needed:
            # Nothing slides here, and the best of many releases is partly the luckiest. So only clear harm counts.
            led.append(replace(measure, needs_proof=False))
    return led


def next_references(rivals: list[Rival], measures: Measures, rules: GateConfig, most: int) -> list[Rival]:
    """Those that would still be the best at something. Past `most`, the smallest leads are given up."""
    kept: list[Rival] = []

    def importance(rival: Rival) -> tuple[bool, float]:
        others = [CANDIDATE, *(own.role for own in kept)]
        leads = [(own, _lead(own, rival.role, others)) for own in measures[rival.role]]
        sizes = [(own.needs_proof, lead / (rules.allowance(own.rule) or 1)) for own, lead in leads if lead > 0]
        return max(sizes, default=(False, 0.0))

    while len(kept) < min(most, len(rivals)):
        weighed = [(importance(rival), rival) for rival in rivals if rival not in kept]
        (_, lead), best = max(weighed, key=lambda item: item[0])
        if not lead:
            break
        kept.append(best)
    return kept
