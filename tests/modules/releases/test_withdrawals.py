"""What a rollback keeps out, through the real gate, on made-up records."""

import pytest

from maskline.modules.data.description import ClassInfo
from maskline.modules.exports.export_file import WEIGHTS_FILE
from maskline.modules.releases.serving_folder import Release, Withdrawal
from maskline.modules.releases.training_record import RecordedPair, TrainingRecord, change_between
from maskline.modules.releases.verdicts import Released
from tests.evaluations import DATA, as_candidate, card_for, evaluate, parts, record_for, sloppy

CAREFUL = dict.fromkeys(range(100, 120), "careful")
BOXES = dict.fromkeys(range(200, 210), "box")


def verdict_on(candidate, withdrawn, before=None, live=None, weights=None, live_weights="good", action="rollback"):
    before = before or record_for(CAREFUL)
    change = change_between(before, withdrawn)
    out = Withdrawal(fingerprint="bad", version=6, run_id="r6", reason="too wide", change=change, weights="bad")
    release = Release(fingerprint="", action=action, version=7, withdrawn=[out], checksums={WEIGHTS_FILE: live_weights})
    earlier = {"baseline": Released(card_for(DATA), release, record=live or before)}
    about = as_candidate(candidate, weights=weights)
    return evaluate(lambda part: part.mask, parts(10), earlier=earlier, about=about, baseline=sloppy).verdict


@pytest.mark.parametrize(
    "candidate",
    [
        record_for(CAREFUL | BOXES | dict.fromkeys(range(3), "careful")),
        record_for(CAREFUL | BOXES, seed=1, steps=9),
        record_for(CAREFUL | BOXES | dict.fromkeys(range(200, 204), "mended")),
    ],
    ids=["three more pairs", "other settings", "a few mended"],
)
def test_most_of_a_withdrawn_batch_keeps_a_better_model_out(candidate):
    verdict = verdict_on(candidate, record_for(CAREFUL | BOXES))
    boxes = [f"part{pair.image[1:]}.png" for pair in candidate.pairs if pair.mask == "box"]
    assert (verdict.decision, verdict.withdrawn_files) == ("withdrawn", boxes)
    assert "version 6 (too wide)" in verdict.reasons[0] and boxes[-1] in verdict.reasons[0]


@pytest.mark.parametrize("masks", [CAREFUL, CAREFUL | BOXES | dict.fromkeys(range(200, 206), "mended")])
def test_taking_the_pairs_out_or_mending_most_lets_the_gate_judge(masks):
    assert verdict_on(record_for(masks), record_for(CAREFUL | BOXES)).decision == "passed"


def test_relabelled_pairs_count_as_added_ones_do():
    relabelled = CAREFUL | dict.fromkeys(range(100, 103), "box")
    verdict = verdict_on(record_for(relabelled | {1: "careful"}), record_for(relabelled))
    assert verdict.withdrawn_files == ["part100.png", "part101.png", "part102.png"]
    assert verdict_on(record_for(CAREFUL | {1: "careful"}), record_for(relabelled)).decision == "passed"


def test_lost_pairs_are_a_change_too():
    fewer = dict(list(CAREFUL.items())[:10])
    assert "lost 10 training pairs" in verdict_on(record_for(fewer, seed=1), record_for(fewer)).reasons[0]
    assert verdict_on(record_for(CAREFUL, seed=1), record_for(fewer)).decision == "passed"


def test_on_the_same_data_the_settings_are_the_change():
    withdrawn = record_for(CAREFUL, rate=0.5, seed=1)
    verdict = verdict_on(record_for(CAREFUL | {1: "careful"}, rate=0.5, seed=2), withdrawn)
    assert verdict.decision == "withdrawn" and "still has that change: rate=0.5." in verdict.reasons[0]
    assert verdict_on(record_for(CAREFUL, rate=0.1, seed=1), withdrawn).decision == "passed"


def test_a_release_that_changed_nothing_is_not_simply_trained_again():
    same = record_for(CAREFUL)
    assert verdict_on(record_for(CAREFUL, seed=1), same).decision == "withdrawn"
    assert verdict_on(record_for(CAREFUL | {1: "careful"}), same).decision == "passed"


def test_a_promotion_accepts_the_change():
    boxes = record_for(CAREFUL | BOXES)
    assert verdict_on(record_for(CAREFUL | BOXES, seed=2), boxes, live=boxes, action="promote").decision == "passed"


def test_the_same_weights_stay_out_unless_the_live_model_has_them_too():
    arguments = record_for(CAREFUL), record_for(CAREFUL | BOXES)
    assert verdict_on(*arguments, weights="bad").decision == "withdrawn"
    assert verdict_on(*arguments, weights="bad", live_weights="bad").decision == "passed"


def test_giving_the_classes_names_neither_relabels_nor_mends():
    made_up = [ClassInfo(name=f"class_{value}", value=value, named=False) for value in (0, 1, 2)]
    unnamed = DATA.model_copy(update={"classes": made_up})
    before = record_for(CAREFUL, data=unnamed)
    assert len(change_between(before, record_for(CAREFUL | BOXES)).pairs) == len(BOXES)
    verdict = verdict_on(record_for(CAREFUL | BOXES), record_for(CAREFUL | BOXES, data=unnamed), before)
    assert len(verdict.withdrawn_files) == len(BOXES)


def test_the_pictures_alone_serve_where_no_labels_were_stored():
    def seen(masks):
        pairs = [RecordedPair(image=f"p{number}", split="train") for number in masks]
        return TrainingRecord(classes=DATA.classes, pairs=pairs)

    verdict = verdict_on(record_for(CAREFUL | BOXES), seen(CAREFUL | BOXES), seen(CAREFUL))
    assert len(verdict.withdrawn_files) == len(BOXES) and verdict.advice[0].startswith("Take these pairs out")
