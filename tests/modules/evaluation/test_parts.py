"""The gate, where each image is a part to flag or to pass."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from maskline.modules.releases.serving_folder import Release
from maskline.modules.releases.verdicts import Released
from maskline.modules.wording import describe_parts, percentage
from tests.evaluations import as_candidate, card_for, evaluate
from tests.samples import described

DATA = described(pixels=(999, 1), clean_images={"train": 280, "validation": 28, "test": 40})
FROM_GOOD_PARTS = card_for(DATA).model_copy(update={"task": "anomalies", "network": {"prototypes": 8}})


def line(defects=20, good=40):
    for number in range(defects + good):
        mask = np.zeros((64, 64), np.uint8)
        mask[10:14, 10:14] = number < defects
        yield SimpleNamespace(mask=mask, file=f"{number}.png", group=str(number), slices=[], number=number)


def blots(caught, flagged, defects=20):
    """A model that draws a large blot on so many defective and good parts."""

    def predict(part):
        mask = np.zeros_like(part.mask)
        mask[:40, :40] = part.number < caught or defects <= part.number < defects + flagged
        return mask

    return predict


def test_a_first_model_that_catches_half_of_the_defects_is_no_blind_guess():
    found = evaluate(blots(10, 2), line(), DATA)
    assert found.verdict.decision == "passed" and found.verdict.metrics["miou"] < 0.5
    expected = "catches 10 of 20 defects (30% to 70%), flags 2 of 40 good parts (1% to 17%)"
    assert describe_parts(found.verdict.metrics) == expected


def test_parts_are_judged_as_parts_even_if_defects_fill_most_of_the_pixels():
    def stained(number):
        mask = np.zeros((64, 64), np.uint8)
        mask[2:, 2:] = number < 30
        return SimpleNamespace(mask=mask, file=f"{number}.png", group=str(number), slices=[], number=number)

    def dot(part):
        return part.mask * np.pad(np.ones((8, 8), np.uint8), 28)

    data = DATA.model_copy(update={"has_large_defects": True})
    verdict = evaluate(dot, map(stained, range(40)), data).verdict
    assert verdict.decision == "passed" and verdict.metrics["miou"] < 0.3
    assert evaluate(blots(30, 10, defects=30), map(stained, range(40)), data).verdict.decision == "below_floor"


@pytest.mark.parametrize(("caught", "flagged"), [(0, 0), (2, 0), (20, 40), (20, 25)])
def test_a_first_model_must_tell_defects_from_good_parts(caught, flagged):
    verdict = evaluate(blots(caught, flagged), line(), DATA).verdict
    assert verdict.decision == "below_floor" and f"flags {flagged} of 40 good parts" in verdict.reasons[0]


@pytest.mark.parametrize("defects", [3, 20])
def test_a_first_model_that_marks_most_of_each_flagged_part_is_rejected(defects):
    verdict = evaluate(lambda part: np.full_like(part.mask, part.number < defects), line(defects), DATA).verdict
    assert verdict.decision == "below_floor" and "marks about 100% of each flagged part" in verdict.reasons[0]


@pytest.mark.parametrize(("min_score", "advice"), [(None, "lower model.thresholds"), (7.24, "min_score below 7.2")])
def test_the_advice_on_a_low_recall_names_the_setting_that_decides(min_score, advice):
    about = replace(as_candidate(), card=card_for(DATA).model_copy(update={"min_score": min_score}))
    verdict = evaluate(blots(10, 2), line(), DATA, rules={"min_region_recall": 0.8}, about=about).verdict
    assert advice in verdict.advice[0]


def test_only_a_model_with_prototypes_goes_live_with_no_defect_in_the_test():
    verdict = evaluate(blots(0, 1, 0), line(0), DATA, about=replace(as_candidate(), card=FROM_GOOD_PARTS)).verdict
    assert verdict.decision == "passed" and "is not known until" in verdict.warnings[0]
    assert evaluate(blots(0, 1, 0), line(0), DATA).verdict.decision == "below_floor"


@pytest.mark.parametrize(("caught", "flagged", "decision"), [(18, 2, "passed"), (8, 2, "worse"), (18, 20, "worse")])
def test_a_model_from_good_parts_is_replaced_by_what_is_caught_and_flagged(caught, flagged, decision):
    live = {"baseline": Released(FROM_GOOD_PARTS, Release(fingerprint="earlier", version=7))}
    verdict = evaluate(blots(caught, flagged), line(), DATA, live, baseline=blots(16, 2)).verdict
    assert verdict.decision == decision
    assert {check.rule for check in verdict.checks if check.against} == {
        "gate.max_region_drop",
        "gate.max_false_alarm_rise",
    }


def test_doubt_about_false_alarms_asks_for_good_parts():
    live = {"baseline": Released(FROM_GOOD_PARTS, Release(fingerprint="earlier", version=7))}
    verdict = evaluate(blots(16, 2), line(good=10), DATA, live, baseline=blots(16, 0)).verdict
    assert verdict.decision == "undecided" and "more good parts with --good" in verdict.advice[0]


@pytest.mark.parametrize(("share", "text"), [(0, "0.00%"), (0.1234, "12.34%"), (1e-4, "0.01%"), (3.2e-5, "0.003%")])
def test_a_rare_defect_does_not_read_as_none(share, text):
    assert percentage(share) == text
