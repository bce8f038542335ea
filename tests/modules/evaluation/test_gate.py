import numpy as np
import pytest

from maskline import InputError
from maskline.modules.config.gate import GateConfig
from maskline.modules.data.description import ClassInfo
from maskline.modules.evaluation.comparability import can_compare_live
from maskline.modules.evaluation.gate import Released, judge
from maskline.modules.serving.releases import Release, Withdrawal
from tests.evaluations import DATA, card_for, evaluate, parts, sloppy
from tests.samples import described, random_for


def perfect(part):
    return part.mask


def failed(verdict):
    return {(check.rule, check.measure) for check in verdict.checks if check.outcome == "failed"}


def gains_but_fails(candidate, baseline=sloppy):
    verdict = evaluate(candidate, baseline=baseline).verdict
    assert verdict.metrics["miou"] > verdict.baseline_metrics["miou"]
    assert len(verdict.reasons) == len(failed(verdict))
    return verdict


def test_a_better_model_passes_with_an_interval_above_0():
    verdict = evaluate(perfect, baseline=sloppy).verdict
    assert (verdict.reasons, verdict.warnings, verdict.baseline, verdict.next_reference) == ([], [], 7, None)
    assert 0 < verdict.difference.low < verdict.difference.value < verdict.difference.high
    assert verdict.difference.value == pytest.approx(1 - verdict.baseline_metrics["miou"])


def test_a_higher_miou_does_not_excuse_a_lost_class():
    def poor_at_cracks(part):
        return np.where(part.mask == 1, sloppy(part, 34), part.mask)

    verdict = gains_but_fails(lambda part: np.where(part.mask == 2, sloppy(part, 25), part.mask), poor_at_cracks)
    assert ("gate.max_class_drop", "IoU of class_2") in failed(verdict)
    assert verdict.reasons[0] == (
        "It is worse than the live model: its IoU of class_2 is 0.1667, and version 7 gets 1.0000, "
        "on 14 test images (gate.max_class_drop is 0.05)."
    )


def test_nor_a_lost_slice():
    verdict = gains_but_fails(lambda part: sloppy(part, 20 * ("shift=night" in part.slices)))
    assert failed(verdict) == {("gate.max_slice_drop", "mIoU on shift=night")}


def test_nor_the_small_regions():
    verdict = gains_but_fails(lambda part: part.mask * (np.arange(64) < 52)[:, None])
    assert {rule for rule, _ in failed(verdict)} == {"gate.max_region_drop"}
    tiny = "its recall of tiny regions is 0.0000, and version 7 gets 1.0000, on 35 regions in 35 test images"
    assert any(tiny in reason for reason in verdict.reasons)


def test_nor_false_alarms_on_clean_images():
    verdict = gains_but_fails(lambda part: np.maximum(part.mask, np.eye(64, 96, 94, np.uint8)))
    assert {rule for rule, _ in failed(verdict)} == {"gate.max_false_alarm_rise"}


def noisy(seed, worse=0):
    """Models of one seed are equally good: each is sloppy by chance, and misses a speck now and then."""

    def model(part):
        random = random_for((seed, part.number))
        return (
            sloppy(part, worse + int(random.integers(0, 14)))
            * (np.arange(64) < random.choice([52, 64, 64, 64]))[:, None]
        )

    return model


def test_an_equal_model_is_seldom_rejected_for_noise_and_a_worse_one_always():
    equal = [evaluate(noisy(seed), baseline=noisy(-seed)).verdict for seed in range(1, 101)]
    assert sum(bool(verdict.reasons) for verdict in equal) <= 10
    assert sum(any(check.outcome == "noise" for check in verdict.checks) for verdict in equal) > 30
    strict = {"confidence": 0}
    assert sum(bool(evaluate(noisy(s), baseline=noisy(-s), rules=strict).verdict.reasons) for s in range(1, 11)) > 3
    assert all(evaluate(noisy(seed, worse=4), baseline=noisy(-seed)).verdict.reasons for seed in range(1, 11))


def test_a_tiny_test_split_is_no_excuse_for_a_collapse_and_a_tiny_slice_is_not_judged():
    few = list(parts(3))
    verdict = evaluate(lambda part: part.mask * (part.number != 1), few, baseline=perfect).verdict
    assert {("gate.max_drop", "mIoU"), ("gate.max_class_drop", "IoU of class_2")} <= failed(verdict)
    assert {check.outcome for check in verdict.checks if check.rule == "gate.max_region_drop"} == {"few"}


def test_the_reference_stops_a_slide_that_each_step_would_pass():
    def after(steps):
        return lambda part: sloppy(part, part.number % 4 < steps)

    first = evaluate(after(1), baseline=perfect).verdict
    assert (first.reasons, first.next_reference) == ([], 7)
    assert evaluate(after(3), baseline=after(2)).verdict.reasons == []
    (reason,) = evaluate(after(3), baseline=after(2), reference=perfect).verdict.reasons
    assert "worse than the reference" in reason and "version 3 gets 1.0000" in reason
    assert evaluate(perfect, baseline=after(2), reference=after(1)).verdict.next_reference is None
    assert evaluate(perfect, baseline=after(2), reference=after(1), rules={"reference": 3}).verdict.next_reference == 3


@pytest.mark.parametrize(
    ("rule", "limit", "words"),
    [
        ("min_miou", 0.95, "Its mIoU is 0.8644 on 40 test images, and must be at least 0.95"),
        ("min_iou", {"class_2": 0.9}, "Its IoU of class_2 is 0.8000 on 12,600 test pixels"),
        ("min_slice_miou", 0.88, "Its mIoU on shift=day is"),
    ],
)
def test_a_floor_gives_its_rule_both_values_and_the_support(rule, limit, words):
    assert evaluate(perfect, rules={rule: limit}).verdict.reasons == []
    (reason,) = evaluate(sloppy, rules={rule: limit}).verdict.reasons
    assert words in reason and f"(gate.{rule})" in reason


def test_floors_for_regions_and_false_alarms():
    rules = {"min_region_recall": 0.9, "max_false_alarm_rate": 0.2}
    assert evaluate(perfect, rules=rules).verdict.reasons == []
    careless = evaluate(
        lambda part: np.maximum(part.mask * (part.mask != 2), np.eye(64, 96, 94, np.uint8)), rules=rules
    )
    assert [rule for rule, _ in sorted(failed(careless.verdict))] == [
        "gate.max_false_alarm_rate",
        "gate.min_region_recall",
    ]


def test_nan_and_what_has_no_support_pass_nothing():
    good = evaluate(perfect)
    good.metrics["candidate"]["miou"] = float("nan")
    assert {rule for rule, _ in failed(judge("new", good.metrics, *good.arguments))} == {
        "gate.blind_margin",
        "gate.min_miou",
    }
    cracks = [part for part in parts() if part.mask.max() == 1]
    verdict = evaluate(perfect, cracks, rules={"min_iou": {"class_2": 0.1}, "max_false_alarm_rate": 0.9}).verdict
    assert [reason.partition(" on ")[0] for reason in verdict.reasons] == [
        "Its IoU of class_2 is n/a",
        "Its false-alarm rate is n/a",
    ]
    clean = [part for part in parts() if not part.mask.any()]
    assert "fewer than two classes" in evaluate(perfect, clean, rules={"blind_margin": 0}).verdict.reasons[0]


@pytest.mark.parametrize("classes", [2, 3])
def test_guessing_does_not_beat_the_blind_predictor(classes):
    images = list(parts(6))
    for part in images:
        part.mask[:] = np.arange(96) * classes // 96
    guessing = evaluate(
        lambda part: random_for(part.number).integers(0, classes, (64, 96), np.uint8),
        images,
        described(pixels=(1,) * classes),
    )
    assert "ignores the image" in guessing.verdict.reasons[0]


def test_a_new_class_is_left_out_of_the_comparison_and_a_dropped_one_is_named():
    card = card_for(DATA).model_copy(update={"classes": (*DATA.classes[:2], ClassInfo(name="rust", value=9))})
    live = {"baseline": Released(card, Release(fingerprint="earlier", version=7))}
    verdict = evaluate(perfect, baseline=lambda part: part.mask * (part.mask != 2), earlier=live).verdict
    assert verdict.reasons == [] and verdict.difference.value < 0.05
    assert not [check for check in verdict.checks if check.against and "class_2" in check.measure]
    assert "knows rust, which this data lacks" in verdict.warnings[0]


def test_it_says_when_the_live_model_was_trained_on_test_images():
    live = {"baseline": Released(card_for(DATA), Release(fingerprint="", version=7), frozenset({"p3", "p4", "x"}))}
    (warning,) = evaluate(perfect, baseline=perfect, earlier=live).verdict.warnings
    assert "version 7, was trained on 2 of today's 40 test images, such as part3.png" in warning


def test_a_withdrawn_model_is_rejected_however_good():
    out = Withdrawal(fingerprint="new", version=6, run_id="r6", reason="misses rust")
    live = {"baseline": Released(card_for(DATA), Release(fingerprint="", version=7, withdrawn=[out]))}
    (reason,) = evaluate(perfect, baseline=sloppy, earlier=live).verdict.reasons
    assert "(misses rust)" in reason and "maskline promote r6" in reason


def test_the_live_model_itself_is_unchanged_and_neither_pushed_nor_rejected():
    live = {"baseline": Released(card_for(DATA), Release(fingerprint="new", version=7))}
    verdict = evaluate(sloppy, baseline=sloppy, earlier=live, rules={"min_miou": 1}).verdict
    assert (verdict.unchanged, verdict.reasons) == (True, [])


def test_starting_anew_skips_only_a_comparison_that_is_impossible():
    other, anew = card_for(described(dtype="uint16")), {"start_anew": "new camera"}
    with pytest.raises(InputError, match="--start-anew"):
        can_compare_live(other, 7, DATA, GateConfig())
    assert not can_compare_live(other, 7, DATA, GateConfig(**anew))
    assert can_compare_live(card_for(DATA), 7, DATA, GateConfig(**anew))
    verdict = evaluate(
        sloppy, earlier={"baseline": Released(other, Release(fingerprint="", version=7))}, rules=anew
    ).verdict
    assert (verdict.reasons, verdict.baseline, verdict.started_anew) == ([], 7, "new camera")
    assert evaluate(sloppy, baseline=perfect, rules=anew).verdict.reasons
