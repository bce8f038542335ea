import math
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from maskline import InputError, load_config
from maskline.modules.data.description import ClassInfo, ClassShape
from maskline.modules.planning.plan import (
    SEPARATOR,
    LiveNetwork,
    Machine,
    Situation,
    Workers,
    as_config,
    measure_machine,
    reasons,
)
from maskline.modules.planning.planner import make_plan, stored_as, window_of
from maskline.modules.planning.resolution import geometry_of
from maskline.modules.preprocessing.geometry import Geometry
from tests.samples import described, save

PHOTOS = described(pixels=(6, 3, 1))
RESNET = ("train.time_budget=5m", "model.encoder=resnet18")
DEFECTS = described((2000, 3000), pixels=(999, 1), thin=1.5, channels=1)


def machine(flops=1e11, **facts):
    return Machine(**{"flops": flops, "precision": "float32", "reason": "measured"} | facts)


def plan(data, *settings, on=None, **situation):
    config = load_config(overrides=list(settings or ["train.time_budget=5m"]))
    draft = make_plan(config, Situation(data, data.splits["train"], on or machine(), **situation))
    return replace(draft, config=draft.plan)


data_sets = st.builds(
    described,
    size=st.tuples(st.integers(1, 9000), st.integers(1, 9000)),
    pixels=st.lists(st.integers(0, 1000), min_size=2, max_size=5).map(lambda pixels: [pixels[0] + 1, *pixels[1:]]),
    thin=st.floats(1, 300),
    channels=st.sampled_from([1, 3, 13]),
    dtype=st.sampled_from(["uint8", "uint16", "float32"]),
)


@given(data_sets, st.integers(1, 10**6))
def test_any_data_and_budget_give_a_whole_plan_that_repeats_on_another_machine(tmp_path_factory, data, seconds):
    draft = plan(data, f"train.time_budget={seconds}")
    assert all(choice.reason for choice in draft.choices)
    assert geometry_of(draft.config.model) and math.prod(window_of(draft.config)) <= 1.5 * 512**2

    file = save(tmp_path_factory.getbasetemp() / "plan.yaml", as_config(draft.config, reasons(draft)))
    again = make_plan(load_config(file), Situation(data, data.splits["train"], machine(1e14, precision="bfloat16")))
    assert (again.config.model_dump(), again.choices) == (draft.config.model_dump(), [])


@pytest.mark.parametrize("size", [(4069, 1), (1, 4069)])
def test_a_strip_is_not_blown_up(size):
    assert math.prod(window_of(plan(described(size, pixels=(1, 1))).config)) <= 1.3 * 4069 + 16 * 8  # and rounding


def test_portrait_and_landscape_images_together_are_resized_to_a_square():
    assert plan(PHOTOS).config.model.input_size == (224, 288)
    assert plan(PHOTOS.model_copy(update={"mixed_orientation": True})).config.model.input_size == (256, 256)


def test_small_classes_weigh_more_even_if_none_is_rare():
    train = plan(PHOTOS).config.train
    assert (train.class_balance, train.foreground_share) == (0.5, 0)
    assert plan(described(pixels=(6, 4))).config.train.class_balance == 0


def test_what_is_printed_can_be_typed():
    draft = plan(DEFECTS)
    typed = [setting for choice, _ in reasons(draft) for setting in choice.split(SEPARATOR)]
    assert plan(DEFECTS, "train.time_budget=5m", *typed).config.model_dump() == draft.config.model_dump()


def test_what_the_user_stated_stands():
    stated = ["model.input_size=100", "model.frozen_stages=2", "train.batch_size=3", "train.augment.zoom=0"]
    draft = plan(DEFECTS, "train.time_budget=5m", *stated)
    model, train = draft.config.model, draft.config.train
    assert (model.input_size, model.patch_size, model.frozen_stages) == ((100, 100), None, 2)
    assert (train.batch_size, train.augment.zoom) == (3, 0)
    assert not {key for choice in draft.choices for key in choice.settings} & {item.split("=")[0] for item in stated}


def test_thin_and_rare_things_get_aimed_patches_at_full_resolution():
    config = plan(DEFECTS).config
    assert (config.model.scale, config.model.input_size, geometry_of(config.model).mode) == (1, None, "tiles")
    assert config.train.foreground_share > 0.5 and config.model.frozen_stages < config.model.encoder_stages


def test_large_things_get_whole_images_in_their_own_shape():
    config = plan(PHOTOS).config
    height, width = config.model.input_size
    assert width / height == pytest.approx(4 / 3, rel=0.1) and config.train.foreground_share == 0


def test_more_time_or_a_faster_machine_buys_a_stronger_encoder_then_views_and_then_its_training():
    short, usual, longer, long = (
        plan(PHOTOS, f"train.time_budget={budget}").config for budget in ("30s", "5m", "30m", "48h")
    )
    assert [config.model.encoder for config in (short, usual, longer, long)] == ["resnet18", *["dinov2-hybrid"] * 3]
    assert [config.model.frozen_stages for config in (short, usual, longer, long)] == [4, 4, 4, 0]
    assert 0 == long.train.views < usual.train.views < longer.train.views
    assert math.prod(long.model.input_size) == math.prod(stored_as(load_config(), PHOTOS))
    assert plan(PHOTOS, "train.time_budget=30s", on=machine(1e12)).config.model == usual.model


@pytest.mark.parametrize(("settings", "size"), [(RESNET, (160, 224)), ((), (224, 288))])
def test_a_faster_machine_does_not_slow_the_predictions_of_a_short_run(settings, size):
    usual, fast = (plan(PHOTOS, *settings, on=machine(flops)).config.model for flops in (1.2e11, 4.5e11))
    assert (usual.input_size, usual.frozen_stages) == (fast.input_size, fast.frozen_stages) == (size, 4)


@pytest.mark.parametrize(("thin", "scale"), [(4, 0.63), (2, 0.75), (1.5, 1)])
def test_patches_behind_a_frozen_encoder_are_only_as_fine_as_the_objects_need(thin, scale):
    scenes = described((600, 800), pixels=(60, 39, 1), thin=thin)
    usual, fast = (plan(scenes, *RESNET, on=machine(flops)).config.model for flops in (1.2e11, 4.5e11))
    assert (usual.scale, usual.frozen_stages) == (fast.scale, fast.frozen_stages) == (scale, 4)
    assert plan(scenes, "train.time_budget=48h").config.model.scale == 1


@pytest.mark.parametrize("pixels", [(99, 1), (4, 1)], ids=["sparse", "dense"])
def test_masks_that_shrinking_would_damage_keep_their_resolution_in_the_shortest_run(pixels):
    def model(*kept):
        data = described((1000, 1000), pixels, thin=5, kept=kept, channels=1)
        return plan(data, "train.time_budget=1m").config.model

    fine = model(0.94, 0.89, 0.78, 0.7, 0.6, 0.5, 0.4, 0.3)
    assert (fine.scale, fine.output_stride) == (1, 2)
    assert model(0.99, 0.98, 0.97, 0.95, 0.93, 0.9, 0.85, 0.8).scale < 0.6
    assert model(0.7, 0.55, 0.4, 0.3, 0.2, 0.1, 0.1, 0.1).output_stride == 1


@pytest.mark.parametrize(("taught", "stride"), [(0, 1), (300, 2)])
def test_a_thin_class_gets_a_logit_for_every_pixel_only_if_the_steps_suffice_for_the_images(taught, stride):
    data = described((360, 480), (6, 3, 1), thin=2.8, splits={"train": 20, "validation": 4, "test": 20})
    model = plan(data, "train.time_budget=5m", "model.scale=0.45", "model.encoder=dinov2-hybrid", taught=taught)
    assert model.config.model.output_stride == stride


@pytest.mark.parametrize(
    ("facts", "encoder", "frozen"),
    [
        ({"channels": 1, "dtype": "uint16"}, "dinov2-hybrid", 4),
        ({"pixels": (99, 1)}, "resnet18", 1),
        ({"channels": 13}, "resnet18", 0),
        ({"size": (64, 64)}, "resnet18", 4),
    ],
)
def test_with_few_labels_the_data_decides_the_encoder_and_validation_is_not_held_out_for_good(facts, encoder, frozen):
    data = described(**{"pixels": (3, 1), "splits": {"train": 20, "validation": 4, "test": 6}} | facts)
    config = plan(data).config
    assert (config.model.encoder, config.model.frozen_stages, config.train.validation_until) == (encoder, frozen, 0.5)
    assert plan(data, "train.time_budget=5m", "train.patience=3").config.train.validation_until == 1
    assert plan(PHOTOS).config.train.validation_until == 1


@pytest.mark.parametrize(
    ("labels", "setting", "schedule", "decay"),
    [
        (20, "train.time_budget=100s", "constant", 0.99),
        (300, "train.time_budget=5m", "cosine", None),
        (20, "train.time_budget=1h", "constant", 0.99),
        (20, "train={time_budget: 100s, average_decay: 0}", "cosine", 0),
        (20, "train={time_budget: 100s, schedule: step}", "step", None),
    ],
)
def test_only_few_labels_get_averaged_weights_and_a_steady_rate(labels, setting, schedule, decay):
    data = described(pixels=(6, 3, 1), splits={"train": labels, "validation": 4, "test": 6})
    train = plan(data, setting).config.train
    assert train.views and (train.schedule, train.average_decay) == (schedule, decay)


@pytest.mark.parametrize(
    ("setting", "optimiser"),
    [
        ("seed=0", "muon"),
        ("train.time_budget=1h", "muon"),
        ("train.views=0", "adamw"),
        ("train.learning_rate=0.001", "adamw"),
        ("train.weight_decay=0", "adamw"),
        ("train.optimiser=sgd", "sgd"),
    ],
)
def test_a_run_on_stored_features_takes_muon_unless_the_settings_suit_another_rule(setting, optimiser):
    assert plan(PHOTOS, "train.time_budget=5m", setting).plan.train.optimiser == optimiser


def test_next_weeks_plan_keeps_what_the_encoded_images_depend_on():
    def planned(count, flops, **situation):
        data = described(pixels=(6, 3, 1), splits={"train": count, "validation": 30, "test": 60})
        config = plan(data, on=machine(flops), **situation).config
        return geometry_of(config.model), config.train.views, config.train.augment

    geometry, views, _ = first = planned(300, 1.8e11)
    live = LiveNetwork(network={"encoder": "dinov2-hybrid"}, geometry=geometry, views=views)
    assert planned(330, 0.5e11, live=live) == first != planned(330, 0.5e11)


@pytest.mark.parametrize(("live", "encoder"), [("resnet18", "resnet18"), ("dinov2-small", "dinov2-hybrid")])
def test_a_slower_machine_does_not_replace_a_live_dinov2_with_a_weaker_encoder(live, encoder):
    data = described(pixels=(6, 3, 1), splits={"train": 330, "validation": 30, "test": 60})
    network = LiveNetwork(network={"encoder": live}, geometry=Geometry(height=224, width=288), views=1)
    assert plan(data, on=machine(0.15e11), live=network).config.model.encoder == encoder


@pytest.mark.parametrize(
    ("settings", "finding"),
    [
        (["model.encoder=dinov2-smal"], "Did you mean dinov2-small"),
        (["model.encoder=dinov2-small", "model.input_size=3000"], "takes at most 2048"),
        (["model.encoder=dinov2-small", "model.pixel_path=false"], "needs model.pixel_path"),
        (["model.frozen_stages=1", "train.views=2"], "whose stages are all frozen"),
    ],
)
def test_settings_that_an_encoder_cannot_meet_are_refused(settings, finding):
    with pytest.raises(InputError, match=finding):
        plan(PHOTOS, "train.time_budget=5m", *settings)


def test_with_no_length_a_budget_is_picked_and_explained():
    draft = plan(PHOTOS, "seed=0")
    assert 120 <= draft.config.train.time_budget <= 1800
    assert "none was given" in reasons(draft)[0][1]


def test_a_fixed_length_depends_on_neither_machine_nor_workers():
    alone, several = (
        make_plan(
            load_config(overrides=["train.epochs=3", f"runtime.workers={workers}"]), Situation(PHOTOS, 300)
        ).config
        for workers in (1, 4)
    )
    assert (alone.model, alone.train, alone.train.time_budget) == (several.model, several.train, None)
    assert alone.train.steps == math.ceil(900 / alone.train.batch_size)


def test_the_batch_divides_among_the_devices():
    assert plan(PHOTOS, on=machine(replicas=3)).config.train.batch_size == 6


def test_classes_that_keep_to_their_sides_are_not_mirrored_and_their_names_stay_text():
    shapes = [ClassShape(images=9, thin=9, thick=9, top_share=0.5, left_share=share) for share in (0.5, 0.99, 0.01)]
    classes = [ClassInfo(name=name, value=value) for value, name in enumerate(["rest", "left\nseed: 9", "right"])]
    draft = plan(PHOTOS.model_copy(update={"shapes": shapes, "classes": classes}))
    assert plan(PHOTOS).config.train.augment.flip_horizontal and not draft.config.train.augment.flip_horizontal
    text = as_config(draft.config, reasons(draft))
    assert "# train.augment.flip_horizontal=false: left seed: 9 lies" in text and yaml.safe_load(text)["seed"] == 0


@pytest.mark.parametrize(
    ("pixels", "images", "is_flipped"), [((999, 1), 5, True), ((999, 1), 40, False), ((3, 1), 5, False)]
)
def test_a_few_defects_in_the_upper_half_do_not_keep_images_upright(pixels, images, is_flipped):
    shapes = [ClassShape(images=images, thin=9, thick=9, top_share=share, left_share=0.5) for share in (0.5, 0.95)]
    data = described(pixels=pixels, channels=1, shapes=shapes)
    assert plan(data).config.train.augment.flip_vertical == is_flipped


def test_the_machine_is_measured_in_the_precision_that_was_asked_for():
    measured = measure_machine(load_config(overrides=["runtime.precision=float32", "runtime.workers=3"]).runtime)
    assert (measured.precision, measured.replicas) == ("float32", 3) and 0 < measured.flops < math.inf


def test_the_workers_that_a_launcher_started_count():
    runtime = load_config(overrides=["runtime.precision=float32"]).runtime
    assert measure_machine(runtime, Workers(processes=6, hosts=3, cores=6)).replicas == 6


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("train.time_budget=30s", "validating once, at the end; more would take too much of the time budget of 30s"),
        ("train.steps=20", "validating once, at the end; more would take too long for so few training steps"),
        ("train.time_budget=48h", "validating 5 times, evenly spread over the training"),
    ],
)
def test_the_number_of_validations_is_explained(setting, reason):
    assert reasons(plan(PHOTOS, setting))[-1][1] == reason
