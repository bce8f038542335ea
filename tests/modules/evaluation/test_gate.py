import numpy as np
import pytest

from maskline import InputError
from maskline.modules.config.gate import GateConfig
from maskline.modules.data.description import ClassInfo
from maskline.modules.evaluation.gate.verdict import can_compare_live
from maskline.modules.releases.serving_folder import Release, Withdrawal
from maskline.modules.releases.verdicts import Released, judge
from tests.evaluations import DATA, as_candidate, card_for, evaluate, parts, record_for, sloppy
from tests.samples import described, random_for


def perfect(part):
    return part.mask


def failed(verdict):
    return {(check.rule, check.measure) for check in verdict.checks if check.outcome == "failed"}


def gains_but_fails(candidate, baseline=sloppy):
    verdict = evaluate(candidate, baseline=baseline).verdict
    assert verdict.metrics["miou"] > verdict.baseline_metrics["miou"]
    assert (verdict.decision, len(verdict.reasons)) == ("worse", len(failed(verdict)))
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
    assert verdict.advice == ["Check the labels of the images with class_2, and add more such images to the data."]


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
    assert "tune --max-false-alarms" in verdict.advice[0]


def inspected(clean, cracked=12):
    """The clean parts come first. One cracked part has a small region too."""
    images = [*(next(parts()) for _ in range(clean)), *[part for part in parts(80) if part.mask.any()][:cracked]]
    for number, part in enumerate(images):
        part.number, part.file, part.group, part.slices = number, f"part{number}.png", str(number), []
        part.mask[part.mask == 2] = 0
    images[-1].mask[44:62, 60:78] = 1
    return images


def flagging(*numbers, model=perfect):
    def flags(part):
        return np.maximum(model(part), np.eye(64, 96, 94, np.uint8) * (part.number in numbers))

    return flags


def test_false_alarms_need_proof():
    verdict = evaluate(flagging(0, 1, 2, 3, 4), inspected(6), baseline=flagging(0, 1)).verdict
    assert verdict.decision == "undecided"
    assert "it flags 5 of 6 clean test images, and version 7 flags 2" in verdict.reasons[0]
    assert "more good parts with --good" in verdict.advice[0]
    assert evaluate(flagging(0, 1), inspected(4), baseline=perfect).verdict.decision == "undecided"
    assert evaluate(flagging(0, 1), inspected(40), baseline=perfect).verdict.decision == "passed"


@pytest.mark.parametrize("clean", [1, 2, 6])
def test_no_new_false_alarm_is_proof(clean):
    assert evaluate(flagging(0), inspected(clean), baseline=flagging(0, 1)).verdict.decision == "passed"


def test_one_new_false_alarm_passes_only_if_the_other_images_show_no_rise():
    def decision(flagged, cracked=12):
        return evaluate(flagging(*flagged), inspected(6, cracked), baseline=perfect).verdict.decision

    assert [decision([0]), decision([0, 7, 8, 9]), decision([0], cracked=4)] == ["passed", "undecided", "undecided"]


def without_the_small_region(part):
    mask = part.mask.copy()
    mask[44:62, 60:78] = 0
    return mask


def test_one_small_region_does_not_outweigh_fewer_false_alarms_or_a_higher_miou():
    def verdict(flagged, live, **rules):
        candidate = flagging(*range(flagged), model=without_the_small_region)
        return evaluate(candidate, inspected(30, 40), baseline=live, rules=rules).verdict

    halved = verdict(10, flagging(*range(20)))
    (told,) = [check.text for check in halved.checks if check.measure == "recall of small regions"]
    assert halved.decision == "passed" and "too few regions to judge" in told
    assert verdict(0, sloppy).decision == "passed"
    assert verdict(10, flagging(*range(10))).decision == "undecided"  # it has gained nothing
    assert verdict(10, flagging(*range(20)), max_region_drop=0.1).decision == "worse"


def noisy(seed, worse=0):
    """Models of one seed are equally good: each is sloppy by chance, and misses a speck now and then."""

    def model(part):
        random = random_for((seed, part.number))
        return (
            sloppy(part, worse + int(random.integers(0, 14)))
            * (np.arange(64) < random.choice([52, 64, 64, 64]))[:, None]
        )

    return model


def test_an_equal_model_is_seldom_called_worse_and_a_worse_one_never_passes():
    equal = [evaluate(noisy(seed), baseline=noisy(-seed)).verdict for seed in range(1, 101)]
    assert sum(verdict.decision == "worse" for verdict in equal) <= 10
    assert 30 < sum(verdict.decision == "passed" for verdict in equal) < 70  # on 40 images, the rest is undecided
    assert sum(any(check.outcome == "noise" for check in verdict.checks) for verdict in equal) > 30
    strict = [evaluate(noisy(seed), baseline=noisy(-seed), rules={"confidence": 0}).verdict for seed in range(1, 11)]
    assert sum(verdict.decision == "worse" for verdict in strict) > 3
    assert all(evaluate(noisy(seed, worse=4), baseline=noisy(-seed)).verdict.reasons for seed in range(1, 11))


def uneven(part):
    """As good as `sloppy` on average."""
    return sloppy(part, (11, 1, 0, 12)[(part.number + part.number // 8) % 4])


def test_too_few_images_leave_it_undecided_and_as_many_as_it_asks_for_settle_it():
    verdict = evaluate(uneven, parts(16), baseline=sloppy).verdict
    (doubt,) = [check for check in verdict.checks if check.outcome == "undecided"]
    assert (verdict.decision, verdict.reasons, doubt.measure, doubt.margin) == ("undecided", [doubt.text], "mIoU", 0.03)
    assert f"add about {doubt.more_images} more test images, above all with class_2" in verdict.advice[0]
    assert evaluate(uneven, parts(16 + doubt.more_images), baseline=sloppy).verdict.decision == "passed"


def test_the_user_may_push_what_is_undecided_but_not_what_is_worse():
    lenient = {"undecided": "push"}
    verdict = evaluate(uneven, parts(16), baseline=sloppy, rules=lenient).verdict
    assert (verdict.decision, verdict.reasons) == ("passed", [])
    assert "gate.undecided is push" in verdict.warnings[0]
    assert evaluate(sloppy, baseline=perfect, rules=lenient).verdict.decision == "worse"


def test_one_test_image_proves_nothing():
    assert evaluate(perfect, list(parts(2))[1:], baseline=sloppy).verdict.decision == "undecided"


def test_a_stated_drop_is_the_margin_too():
    def decision(**rules):
        return evaluate(lambda part: sloppy(part, part.number % 3), baseline=perfect, rules=rules).verdict.decision

    assert [decision(), decision(max_drop=0.05), decision(max_drop=0.001)] == ["worse", "passed", "worse"]
    assert evaluate(uneven, parts(16), baseline=sloppy, rules={"max_drop": 0.2}).verdict.decision == "passed"
    assert evaluate(uneven, parts(80), baseline=sloppy, rules={"max_drop": 0.005}).verdict.decision == "undecided"
    assert evaluate(lambda part: sloppy(part, 30), baseline=perfect, rules={"max_drop": 1}).verdict.reasons == []


def test_a_tiny_test_split_is_no_excuse_for_a_collapse():
    verdict = evaluate(lambda part: part.mask * (part.number != 1), parts(3), baseline=perfect).verdict
    assert {("gate.max_drop", "mIoU"), ("gate.max_class_drop", "IoU of class_2")} <= failed(verdict)


def with_specks_in_four():
    for part in parts():
        part.mask[56:60] = 0
        part.mask[56:58, 2:82:8] = part.number in (1, 2, 3, 4)
        part.slices = [f"line={'b' if part.number in (5, 6, 7, 9) else 'a'}"]
        yield part


@pytest.mark.parametrize("rules", [{}, {"undecided": "push", "min_support": 10, "confidence": 0.999}])
@pytest.mark.parametrize(
    ("candidate", "measure"),
    [
        (lambda part: part.mask * (np.arange(64) < 52)[:, None], "recall of tiny regions"),
        (lambda part: part.mask * ("line=a" in part.slices), "recall of regions on line=b"),
    ],
)
def test_a_total_loss_stops_a_release_on_any_support(candidate, measure, rules):
    verdict = evaluate(candidate, with_specks_in_four(), baseline=sloppy, rules=rules).verdict
    assert verdict.decision == "worse" and ("gate.max_region_drop", measure) in failed(verdict)
    assert any(measure in reason and reason.endswith("three quarters always fails.") for reason in verdict.reasons)


def test_what_could_not_be_judged_is_listed_and_a_stated_support_waives_it():
    def misses_half(part):
        return part.mask * ((np.arange(64) < 52)[:, None] | (np.arange(96) < 40))

    verdict = evaluate(perfect, with_specks_in_four(), baseline=sloppy).verdict
    assert verdict.decision == "passed"
    assert {"mIoU on line=b (4 test images)", "recall of tiny regions (4 test images)"} <= set(verdict.not_judged)
    assert "mIoU on line=b (4 test images)" in verdict.warnings[0]
    verdict = evaluate(misses_half, with_specks_in_four(), baseline=sloppy).verdict
    assert [check.outcome for check in verdict.checks if check.measure == "recall of tiny regions"] == ["undecided"]
    waived = evaluate(misses_half, with_specks_in_four(), baseline=sloppy, rules={"min_support": 5}).verdict
    assert [check.outcome for check in waived.checks if check.measure == "recall of tiny regions"] == ["few"]


def as_box(mask):
    return np.maximum(mask, (np.pad(np.ones((40, 46), np.uint8), ((10, 14), (10, 40))) * mask.any()))


def test_new_test_images_cannot_excuse_a_drop_on_the_earlier_ones():
    images, careful = list(parts(60)), {part.number: part.mask for part in parts(60)}
    for part in images[20:]:
        part.mask = as_box(part.mask)
    models = {"baseline": lambda part: careful[part.number]}
    today = as_candidate(record_for(dict.fromkeys(range(60), "drawn"), "test"))

    def verdict(candidate, tested):
        live = Released(card_for(DATA), Release(fingerprint="", version=7), record=record_for(tested, "test"))
        return evaluate(candidate, images, earlier={"baseline": live}, about=today, **models).verdict

    def boxes(part):
        return as_box(careful[part.number])

    assert verdict(boxes, {}).decision == "passed"
    spoiled = verdict(boxes, dict.fromkeys(range(20), "drawn"))
    assert (spoiled.decision, spoiled.difference.value > 0) == ("worse", True)
    assert "mIoU on the earlier test images" in spoiled.reasons[0] and "on 20 test images" in spoiled.reasons[0]
    assert "labels that you have added" in spoiled.advice[0]
    assert verdict(perfect, dict.fromkeys(range(20), "drawn")).decision == "passed"
    relabelled = verdict(boxes, dict.fromkeys(range(20), "drawn in another way"))
    assert relabelled.decision == "passed" and "20 images whose labels have changed" in relabelled.warnings[0]


def test_new_test_images_that_agree_with_the_earlier_ones_can_settle_a_doubt():
    live = Released(
        card_for(DATA), Release(fingerprint="", version=7), record=record_for(dict.fromkeys(range(16), "m"), "test")
    )
    today = as_candidate(record_for(dict.fromkeys(range(120), "m"), "test"))
    verdict = evaluate(uneven, parts(120), earlier={"baseline": live}, about=today, baseline=sloppy).verdict
    assert verdict.decision == "passed" and any("earlier test images" in check.measure for check in verdict.checks)


def test_a_first_verdict_says_how_little_it_rests_on():
    images = [part for part in parts() if part.number % 8 == 0 or part.number == 1]
    speck = np.eye(64, 96, 94, np.uint8)
    (warning,) = evaluate(lambda part: np.maximum(part.mask, speck * (part.number == 8)), images).verdict.warnings
    assert "rests on 6 test images: crack is in only 1 of them" in warning
    assert "It flags 1 of 5 clean images" in warning and "prove little" in warning
    assert "prove little" not in evaluate(perfect).verdict.warnings[0]


def test_each_measure_is_held_to_its_own_best_release():
    def finds(specks, rows):
        return lambda part: sloppy(part, rows) * ((np.arange(64) < 52) | (part.number % 10 < specks))[:, None]

    models = {"older": finds(10, 9), "reference": finds(9, 2), "baseline": finds(8, 3)}
    assert evaluate(finds(7, 0), baseline=models["baseline"]).verdict.decision == "passed"
    verdict = evaluate(finds(7, 0), **models).verdict
    assert verdict.decision != "passed"
    assert any("recall of tiny regions is 0.6857, and version 2 gets 1.0000" in reason for reason in verdict.reasons)
    assert {check.against for check in verdict.checks if check.measure == "mIoU"} == {None, 7, 3}
    kept = evaluate(finds(9, 0), **models).verdict
    assert (kept.decision, kept.next_reference, kept.next_references) == ("passed", None, [2])
    assert evaluate(perfect, **models).verdict.next_references == []


def test_the_reference_stops_a_slide_that_each_step_would_pass():
    def after(steps):
        return lambda part: sloppy(part, part.number % 4 < steps)

    first = evaluate(after(1), baseline=perfect).verdict
    assert (first.reasons, first.next_reference) == ([], 7)
    assert evaluate(after(3), baseline=after(2)).verdict.reasons == []
    (reason,) = evaluate(after(3), baseline=after(2), reference=perfect).verdict.reasons
    assert "worse than an earlier release" in reason and "version 3 gets 1.0000" in reason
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
    assert evaluate(sloppy, baseline=perfect, rules={rule: limit}).verdict.decision == "below_floor"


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
    assert {rule for rule, _ in failed(judge(as_candidate(), good.metrics, *good.arguments))} == {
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


def live_with(classes, record=None):
    card = card_for(DATA).model_copy(update={"classes": classes})
    return {"baseline": Released(card, Release(fingerprint="earlier", version=7), record=record)}


def without_class_2(part):
    return part.mask * (part.mask != 2)


def test_a_new_class_is_left_out_of_the_comparison():
    verdict = evaluate(perfect, baseline=without_class_2, earlier=live_with(DATA.classes[:2])).verdict
    assert verdict.reasons == [] and verdict.difference.value < 0.05
    assert not [check for check in verdict.checks if check.against and "class_2" in check.measure]


@pytest.mark.parametrize("rules", [{}, {"undecided": "push", "start_anew": "new labels"}])
def test_a_class_that_the_data_has_dropped_or_renamed_stops_a_release(rules):
    live = live_with((*DATA.classes[:2], ClassInfo(name="rust", value=9)))
    verdict = evaluate(perfect, baseline=without_class_2, earlier=live, rules=rules).verdict
    assert (verdict.decision, failed(verdict)) == ("worse", {("gate.max_class_drop", "IoU of rust")})
    assert "lost the class rust" in verdict.reasons[0] and "maskline promote" in verdict.advice[0]


def test_so_does_a_class_that_is_still_listed_but_has_no_label_left():
    images, data = list(parts()), described(pixels=(40, 1, 0))
    for part in images:
        part.mask = without_class_2(part)
    assert "lost the class class_2" in evaluate(perfect, images, data, baseline=perfect).verdict.reasons[0]
    never_learned = live_with(DATA.classes, record_for({1: "cracks"}))
    assert evaluate(perfect, images, data, never_learned, baseline=perfect).verdict.decision == "passed"


def test_it_says_when_the_live_model_was_trained_on_test_images():
    live = {"baseline": Released(card_for(DATA), Release(fingerprint="", version=7), frozenset({"p3", "p4", "x"}))}
    (warning,) = evaluate(perfect, baseline=perfect, earlier=live).verdict.warnings
    assert "version 7, was trained on 2 of today's 40 test images, such as part3.png" in warning


def test_a_withdrawn_model_is_rejected_however_good():
    out = Withdrawal(fingerprint="new", version=6, run_id="r6", reason="misses rust")
    live = {"baseline": Released(card_for(DATA), Release(fingerprint="", version=7, withdrawn=[out]))}
    verdict = evaluate(perfect, baseline=sloppy, earlier=live).verdict
    (reason,) = verdict.reasons
    assert verdict.decision == "withdrawn" and "(misses rust)" in reason and "maskline promote r6" in reason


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


def test_the_verdict_says_what_a_score_on_strokes_can_not_show():
    for share, told in ((0.04, True), (0.9, False)):
        verdict = evaluate(perfect, data=DATA.model_copy(update={"labelled_share": {"test": share}})).verdict
        assert ("can't show whether outlines are right" in "".join(verdict.warnings)) == told
