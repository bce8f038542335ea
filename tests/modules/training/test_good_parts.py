"""Prototypes, the part's score and its limit, from the plan to the exported graphs."""

import math

import numpy as np
import pytest
import tensorflow as tf

from maskline import load_config
from maskline.modules.config.model import ModelConfig
from maskline.modules.errors import InputError
from maskline.modules.evaluation.operating_points import least_score, worthwhile_score
from maskline.modules.exports.card import Evidence
from maskline.modules.exports.onnx_graph import to_onnx
from maskline.modules.exports.saved_model import decide, part_score
from maskline.modules.inference.runtimes import onnxruntime_network
from maskline.modules.models.anomalies import FLAWS_NAME, AddFlaws, flaw_strengths, with_prototypes
from maskline.modules.planning.anomalies import score_area
from maskline.modules.planning.latency import choose_speed, describe_speed
from maskline.modules.planning.plan import PROTOTYPE_KEYS, SHAPE_KEYS, LiveNetwork, Machine, Option, Situation, Speed
from maskline.modules.planning.planner import make_plan
from maskline.modules.planning.resolution import geometry_of
from maskline.modules.tasks.decoding import MaskBuilder
from maskline.modules.training.input.parts import Part, parts_to_hold_back
from maskline.modules.training.prototypes import Prototypes, Tile, cluster_patches, defect_prototypes, nearest
from maskline.modules.training.validation.calibration import name_the_highest
from tests.exports import TILES, card_for, random_network, with_random_weights
from tests.samples import described, random_for


def part(name, group=None, is_clean=True):
    return Part(f"0/{name}", str(name), str(group or name), (64, 64), is_clean, f"picture {name}")


@pytest.mark.parametrize(
    ("defects", "kind", "words"),
    [
        ((2, 6, 20), "warning", "half of the defects: d, b."),
        ((2, 12, 20), "note", "of 4 good parts, in case a defect has slipped in: d, b, c"),
        ((), "note", "d, b, c"),
        ((-9, -8), "warning", "half of the defects: d, b, c."),  # one with nothing marked is no suspect
    ],
)
def test_good_parts_that_score_like_defects_are_named(defects, kind, words):
    scores, told = {part(name): score for name, score in zip("abcd", (-4, 7, 1, 9), strict=True)}, []
    name_the_highest(scores | {part(score, is_clean=False): score for score in defects}, told.append)
    assert [(event["kind"], words in event["text"]) for event in told] == [(kind, True)]


@pytest.mark.parametrize(
    ("defects", "fill"),
    [
        ([[0.25] * 9, [0.25, 0], [0, 0]], 0.25),  # long or short
        ([[0.25], [0.25], [0.25], [1, 1], [1]], 1),  # not all are narrow
        ([[0, 0]], 1),  # lost in shrinking
    ],
)
def test_defects_count_as_narrow_only_if_nearly_all_fill_little_of_their_patches(defects, fill):
    tiles = {at: Tile(part(at, is_clean=False), at, [], np.array([shares])) for at, shares in enumerate(defects)}
    assert Prototypes({}, tiles, {}, []).patch_fill == fill


@pytest.mark.parametrize(("count", "share"), [(9, 0.05), (60, 0.05), (60, 0.2), (200, 0.01)])
def test_new_good_parts_reach_the_least_score_as_often_as_was_asked(count, share):
    scores = np.sort(random_for(count).gumbel(size=(2000, count)))
    limits = np.array([least_score(Evidence(good=row), share) for row in scores.tolist()])
    assert 0.5 * share < np.mean(1 - np.exp(-np.exp(-limits))) < 1.15 * share


@pytest.mark.parametrize(
    ("defects", "score", "share"),
    [
        ((), 20, 0.04),
        ((9, 10, 11, 25), 9, 0.065),
        ((9, *[25] * 40), 20, 0.04),  # one more defect in 41 is not worth it
        ((1, 25), 20, 0.04),  # that would flag over twice the share
    ],
)
def test_six_photos_of_one_odd_part_do_not_lift_the_least_score_above_most_defects(defects, score, share):
    evidence = Evidence(good=(*[-5] * 83, *[2] * 10, 18, 19, *[20] * 4), defective=defects)
    assert worthwhile_score(evidence, 0.04) == pytest.approx((score, share))


@pytest.mark.parametrize(
    ("side", "margin", "area", "is_kept"),
    [
        (3, 12, None, True),
        (30, 1, None, True),
        (3, 1, None, False),
        (3, -2, None, False),
        (30, 1, 20, False),
        (3, 6, 20, True),
    ],
)
def test_a_small_clear_defect_is_kept_and_a_faint_speck_is_not(side, margin, area, is_kept):
    card, logits = card_for(min_score=10, score_area=area), np.zeros((2, 64, 64), np.float32)
    logits[1], logits[1, 30 : 30 + side, :side] = -5, margin
    builder = MaskBuilder(card)
    for band in np.split(logits, 2, axis=1):
        builder.add(band)
    mask, score = (
        np.concatenate(list(builder.bands())),
        margin + 2 * np.log(min(side**2, area or np.inf)) * (margin > 0),
    )
    assert mask.sum() == side**2 * is_kept
    assert builder.judgement() == (pytest.approx(score, abs=1e-3), is_kept)
    served = tf.constant(logits.transpose(1, 2, 0))
    assert float(part_score(served, card)) == pytest.approx(score, abs=1e-3)
    np.testing.assert_array_equal(decide(served, card), mask)


@pytest.mark.parametrize("outputs", [0, 3, 5])  # of the U-Net: there is none, one of classes, or one with flaws too
def test_the_onnx_graph_of_prototypes_gives_the_same_logits(outputs):
    unet, config = random_network(classes=outputs or 3), ModelConfig(prototypes=5, anomaly_size=(64, 32))
    network = with_prototypes(unet.input, unet.output if outputs else None, config, 3, 1, knows_defects=outputs == 3)
    network, card = with_random_weights(network), card_for(geometry=TILES)
    network.layers[-1].set_weights([np.float32(value) for value in (3, 1, -0.2)])
    if outputs == 5:
        network.get_layer(FLAWS_NAME).set_weights(np.float32([[2, 4], [-1, 0]]))
    images = random_for(0).uniform(100, 160, (1, 75, 50, 3)).astype(np.float32)
    expected = network((images - 128.5) / 10).numpy()
    assert expected.shape[-1] == 3 and expected[..., 1].std() > 1e-4
    np.testing.assert_allclose(onnxruntime_network(to_onnx(network, card), 1)(images), expected, atol=2e-3)


def test_each_kind_of_flaw_counts_only_above_its_own_floor():
    layer = AddFlaws()
    layer.build(None)
    layer.set_weights(np.float32([[2, 1], [1, 6]]))
    # Three pixels: a clean one, a spot as good parts have them, and a line that is less strong.
    outputs = np.full((1, 8, 8, 4), -9, np.float32)
    outputs[0, 0, 1, 3], outputs[0, 0, 2, 2] = 5, 16
    np.testing.assert_allclose(layer([np.ones((1, 8, 8, 1), np.float32), outputs])[0, 0, :3, 0], [1, 1, 7])


def test_a_long_faint_line_outweighs_a_short_clear_one_and_stays_thin():
    outputs = np.full((1, 256, 128, 4), -9, np.float32)
    outputs[0, 20, 16:112, 2], outputs[0, 200, 60:68, 2] = 1.5, 8
    lines = flaw_strengths(outputs).numpy()[0, ..., 0]
    assert [lines[20].max(), lines[200].max()] == pytest.approx([12, 8])
    np.testing.assert_array_equal(lines > 0, outputs[0, ..., 2] > 0)


def test_no_part_is_compared_with_itself_and_a_defect_among_the_good_is_left_out():
    random = random_for("patches")
    usual, defect = random.normal(size=(4, 16)), random.normal(size=16)

    def tile(of_part, odd=None):
        patches = usual[random.integers(0, 4, (6, 6))] + random.normal(0, 0.1, (6, 6, 16))
        patches[:2] = patches[:2] if odd is None else odd
        return Tile(of_part, of_part.key, [patches.astype(np.float16)])

    first = tile(part("a"), defect)
    twins = [first, Tile(part("b"), "b", [first.features[0] * 0.7])]  # one part, under another light
    tiles = [*(tile(part(number)) for number in range(1, 30)), *twins, tile(part("c", is_clean=False), defect)]
    prototypes, peaks, suspects = cluster_patches(tiles, 32)
    assert sorted(suspect.file for suspect in suspects) == ["a", "b"]
    assert peaks[tiles[-1].part] > max(peaks[good.part] for good in tiles[:29]) + 2
    assert (prototypes[0] @ defect / np.linalg.norm(defect)).max() < 0.9


@pytest.mark.parametrize(("in_one_group", "least"), [(0, 0.46), (48, 0.35)])  # those 48 are compared with only 12
def test_good_parts_lie_as_far_from_the_prototypes_as_new_ones_do(in_one_group, least):
    ranks = []
    for draw in range(20):
        random = random_for(draw)
        # Each part has one mark of its own, which pulls a cluster towards it.
        patches = random.normal(size=(120, 36, 8)) + 2
        patches[:, :12] = patches[:, :12] / 4 + random.normal(1.5, 1.5, (120, 1, 8))
        patches /= np.linalg.norm(patches, axis=2, keepdims=True)
        groups = ["lot"] * in_one_group + [None] * (60 - in_one_group)
        tiles = [Tile(part(at, group), at, [patches[at].reshape(6, 6, 8)]) for at, group in enumerate(groups)]
        (prototypes,), peaks, _ = cluster_patches(tiles, 128)
        new = [np.log(nearest(of_part, prototypes)[0].max()) for of_part in patches[60:]]
        ranks.append(np.mean(np.greater.outer(new, list(peaks.values()))))
    assert least < np.mean(ranks) < 0.54


def test_whole_groups_are_held_back_and_single_images_only_if_those_are_too_few():
    alone = [part(1, "x"), part(2, "x"), part(3, "y")]
    mixed = [part(4, "z"), part(5, "z", is_clean=False), part(6, "z")]
    assert parts_to_hold_back(mixed + alone, 1) == alone[:2]
    assert parts_to_hold_back(mixed + alone, 4) == [*alone, mixed[0]]


def test_no_group_is_held_back_that_the_starting_weights_have_learned_from():
    parts = [part(1, "x"), part(2, "x"), part(3, "y")]
    assert parts_to_hold_back(parts, 3, learned={"picture 2"}) == parts[2:]


def test_a_patch_like_a_labelled_defect_counts_as_odder():
    usual, defect, other = np.eye(3, dtype=np.float16)
    labelled = Tile(part(1, is_clean=False), "1", [np.stack([usual, defect])[None]], np.array([[0, 0.1]]))
    new = Tile(part(2), "2", [np.stack([usual, other, defect + usual / 4])[None]])
    labelled.distances, new.distances = np.zeros((1, 2)), np.zeros((1, 3))
    np.testing.assert_allclose(np.unique(defect_prototypes([labelled, new], 0), axis=0), [defect], atol=1e-3)
    assert new.distances[0, 0] == pytest.approx(new.distances[0, 1])
    assert new.distances[0, 2] > new.distances[0, 1] + 0.5


def situation_with(defects, **facts):
    data = described(pixels=(999, 1), clean_images={"train": 300 - defects, "validation": 30 * (defects < 300)})
    return Situation(data, 300, Machine(flops=1e11, precision="float32", reason=""), **facts)


def plan_for(defects, *settings, **facts):
    return make_plan(load_config(overrides=["train.time_budget=100", *settings]), situation_with(defects, **facts)).plan


def as_live(plan):
    network = plan.model.model_dump(mode="json", include=SHAPE_KEYS | PROTOTYPE_KEYS, exclude_none=True)
    return LiveNetwork(network=network, geometry=geometry_of(plan.model), views=0)


def test_prototypes_see_smaller_images_before_they_are_given_up_for_latency():
    def clock(plan):
        return 10 + math.prod(plan.model.anomaly_size or [0]) / 1000

    def following(live, milliseconds):
        config, facts = load_config(overrides=["train.time_budget=100"]), {"live": as_live(live)}
        speed = choose_speed(config, situation_with(8, **facts), clock, lambda: milliseconds)
        return plan_for(8, speed=speed, **facts), speed and describe_speed(speed, config, (300, 400))[-1]

    best, unet = plan_for(8), plan_for(8, "model.prototypes=0")
    coarse, offer = following(unet, 45)
    assert coarse.model.prototypes and clock(coarse) <= 1.5 * 45 < clock(best) and "with larger images" in offer
    assert geometry_of(coarse.model) == geometry_of(best.model)  # thin defects stay as wide for the U-Net
    assert clock(following(coarse, clock(coarse))[0]) <= 1.5 * clock(coarse)
    alone, offer = following(unet, 10)
    assert not alone.model.prototypes and "with prototypes" in offer
    assert following(best, clock(best)) == (best, None)


@pytest.mark.parametrize(
    ("defects", "settings", "prototypes"),
    [(8, [], 1024), (200, [], None), (8, ["model.encoder=resnet18"], None), (200, ["model.prototypes=64"], 64)],
)
def test_the_plan_adds_prototypes_for_few_defects(defects, settings, prototypes):
    plan = plan_for(defects, *settings)
    assert (plan.model.prototypes, bool(plan.model.anomaly_size)) == (prototypes, bool(prototypes))


def plan_for_good_parts(count, *settings, size=(600, 800), speed=None):
    splits = {"train": count - 2, "validation": 2, "test": 5}
    data = described(size, pixels=(1, 0), task="anomalies", splits=splits, clean_images=splits, shapes=())
    situation = Situation(data, count - 2, Machine(flops=1e11, precision="float32", reason=""), speed=speed)
    return make_plan(load_config(overrides=["train.time_budget=100", *settings]), situation).plan


@pytest.mark.parametrize(
    ("count", "settings", "has_unet"),
    [
        (80, [], True),
        (10, [], False),
        (10, ["model.encoder=resnet18"], True),
        (80, ["train.time_budget=10"], False),
        (80, ["model.architecture=none"], False),
        (80, ["model.encoder=dinov2-small"], True),
        (80, ["model.scale=0.5", "train.foreground_share=1", "train.input.images=with_foreground"], True),
    ],
)
def test_good_parts_alone_get_a_unet_where_there_are_parts_and_time_for_one(count, settings, has_unet):
    plan = plan_for_good_parts(count, *settings)
    assert plan.model.prototypes and plan.model.is_trained == has_unet
    assert (plan.train.views, plan.train.foreground_share, plan.train.input.images) == (0, 0, "all")


def test_a_model_of_good_parts_sees_large_images_at_a_bounded_size_and_drops_its_unet_for_latency():
    assert not plan_for_good_parts(80, size=(400, 400)).model.is_trained  # the prototypes see all there is
    plan = plan_for_good_parts(80, size=(4000, 4000))
    assert (plan.model.input_size, plan.model.anomaly_size) == ((768, 768), (384, 384))
    quick = Speed(option=Option(encoder="none", shrink=0.5), milliseconds=1)
    model = plan_for_good_parts(80, size=(4000, 4000), speed=quick).model
    assert (model.architecture, model.input_size, model.anomaly_size) == ("none", (192, 192), (192, 192))


@pytest.mark.parametrize(
    ("plan", "settings", "words"),
    [
        (plan_for, ["model.architecture=none"], "nothing would learn from your labels"),
        (plan_for_good_parts, ["model.prototypes=0"], "needs prototypes"),
        (plan_for_good_parts, ["train.views=2", "model.encoder=resnet18"], "new flaws in each step"),
    ],
)
def test_a_plan_that_would_learn_nothing_is_refused(plan, settings, words):
    with pytest.raises(InputError, match=words):
        plan(50, *settings)


@pytest.mark.parametrize(("defects", "has_peaks", "optimiser"), [(200, True, "muon"), (300, False, "adamw")])
def test_the_plan_trains_the_score_only_where_there_are_good_parts(defects, has_peaks, optimiser):
    train = plan_for(defects).train
    assert ("peaks" in train.loss, train.optimiser) == (has_peaks, optimiser)


@pytest.mark.parametrize(
    ("defects", "setting", "picks_a_checkpoint"),
    [(200, "seed=0", False), (200, "train.best_metric=loss", True), (300, "seed=0", True)],
)
def test_the_miou_picks_no_half_trained_model_for_parts(defects, setting, picks_a_checkpoint):
    assert (plan_for(defects, "train.time_budget=30m", setting).train.validations > 1) == picks_a_checkpoint


@pytest.mark.parametrize(
    ("small_area", "good_parts", "prototypes", "expected"),
    [(400, 100, 0, 100), (2, 100, 0, 1), (None, 100, 0, None), (400, 0, 0, None), (400, 100, 64, None)],
)
def test_a_unets_score_grows_only_up_to_a_share_of_a_small_defect(small_area, good_parts, prototypes, expected):
    data = described(pixels=(999, 1), clean_images={"train": good_parts})
    shapes = tuple(shape.model_copy(update={"small_area": small_area}) for shape in data.shapes)
    config = load_config(overrides=f"model.prototypes={prototypes}")
    assert score_area(config, data.model_copy(update={"shapes": shapes})) == expected
