"""Fills in what the user left open. The rules rest on properties of the data, and on what the run can afford."""

import math

from maskline.modules.config.schema import Config
from maskline.modules.config.values import format_duration
from maskline.modules.data.description import Description
from maskline.modules.planning.costs import affordable_operations, training_cost
from maskline.modules.planning.data_fit import require_fit
from maskline.modules.planning.encoders import choose_encoder, choose_stages
from maskline.modules.planning.frozen import MOST_ENCODING_SHARE, choose_pixel_path, choose_views, runs_once
from maskline.modules.planning.machine import Machine
from maskline.modules.planning.network import choose_decoder, has_few_labels
from maskline.modules.planning.plan import Draft
from maskline.modules.planning.recipe import choose_augmentation, choose_loss, choose_rate
from maskline.modules.planning.resolution import choose_resolution, geometry_of
from maskline.modules.planning.situation import Situation
from maskline.modules.preprocessing.geometry import Size, stored_form
from maskline.modules.wording import counted

DEFAULT_BATCH_SIZE = 8
_USUAL_AREA = 160 * 160  # of a window, for estimates made before it is chosen
_WANTED_SAMPLES, _WANTED_PASSES = 4000, 10  # with no length given
_BUDGETS = (2, 30)  # minutes
_BATCH_SIZES = ((3e5, 32), (5e4, 16), (1e4, 8), (0, 4))  # by the samples that a run affords
_VALIDATION_SHARE = 0.04  # of the run
_MOST_VALIDATIONS = 5


def is_timed(config: Config) -> bool:
    """Otherwise the plan depends on neither timings nor the number of workers."""
    return bool(config.train.time_budget or not (config.train.steps or config.train.epochs))


def stored_as(config: Config, data: Description) -> Size | float:
    return stored_form(
        data, config.model.input_size, config.model.patch_size, config.model.scale, config.model.tile_size
    )


def window_of(config: Config) -> Size:
    """The size of a training sample."""
    window = config.model.patch_size or config.train.augment.crop or config.model.input_size
    assert window
    return window


def epoch_size(plan: Config, situation: Situation) -> float:
    """In samples: the training images, or as many patches as would cover them."""
    if not plan.model.scale:
        return situation.train_records
    pixels = sum(situation.data.class_pixels["train"]) * situation.train_records / situation.data.splits["train"]
    return max(situation.train_records, pixels * plan.model.scale**2 / math.prod(window_of(plan)))


def with_budget(config: Config, situation: Situation) -> Draft:
    """The start of a plan: how long it trains, and in which precision."""
    machine, draft = situation.machine, Draft(config)
    if machine:
        _choose_budget(draft, situation, machine)
        draft.choose(machine.reason, {"runtime.precision": machine.precision})
    draft.choose(
        "full precision, so that the same number of steps gives the same model again", {"runtime.precision": "float32"}
    )
    return draft


def make_plan(config: Config, situation: Situation) -> Draft:
    data, machine = situation.data, situation.machine
    require_fit(config, data)
    draft = with_budget(config, situation)
    operations, fixed_length = affordable_operations(draft.config, situation), config.train.steps or config.train.epochs

    choose_encoder(draft, situation)
    usual_batch = config.train.batch_size or DEFAULT_BATCH_SIZE
    stated_samples = (_stated_steps(config, situation.train_records, usual_batch) or math.inf) * usual_batch
    affordable = (operations or math.inf) / training_cost(draft.config.model)
    choose_stages(draft, data, min(affordable, stated_samples * _USUAL_AREA))
    choose_pixel_path(draft)
    encoded = runs_once(draft.config, situation)
    choose_resolution(draft, situation, stored_as(config, data), encoded)

    model = draft.config.model
    area = math.prod(model.input_size or data.median_size) * (model.scale or 1) ** 2  # of an image
    if encoded:
        is_like_live = situation.live and situation.live.geometry == geometry_of(model)
        encoding = choose_views(draft, situation, area, bool(is_like_live))
        operations = operations and operations * (1 - min(encoding / operations, MOST_ENCODING_SHARE))
    draft.choose("", {"train.views": 0, "train.augment.feature_dropout": 0.0})
    pixels = operations and operations / training_cost(model, encoded)

    window, epoch = window_of(draft.config), epoch_size(draft.config, situation)
    samples = pixels / math.prod(window) if pixels else math.inf
    _choose_batch(draft, machine, None if fixed_length else samples)
    batch_size = draft.config.train.batch_size or DEFAULT_BATCH_SIZE
    steps = _stated_steps(config, epoch, batch_size)
    draft.assign({"train.steps": steps})
    samples = min(samples, (steps or math.inf) * batch_size)

    choose_decoder(draft, data, math.sqrt(area / math.prod(data.median_size)), window, samples)
    choose_loss(draft, data)
    choose_augmentation(draft, data, samples / epoch)
    choose_rate(draft, data, samples / batch_size)
    _choose_validation_use(draft, data)
    _choose_validations(draft, data, samples, epoch)
    return draft


def _stated_steps(config: Config, epoch: float, batch_size: int) -> int | None:
    train = config.train
    by_epochs = math.ceil(train.epochs * epoch / batch_size) if train.epochs else None
    return min(filter(None, (train.steps, by_epochs)), default=None)


def _choose_budget(draft: Draft, situation: Situation, machine: Machine) -> None:
    samples = max(_WANTED_SAMPLES, _WANTED_PASSES * situation.train_records)
    seconds = samples * _USUAL_AREA * training_cost(draft.config.model) / machine.flops
    minutes = min(max(math.ceil(seconds / 60), _BUDGETS[0]), _BUDGETS[1])
    draft.choose(
        f"none was given; this is enough for a first model from {counted(situation.train_records, 'image')} on this "
        "machine, and a longer --time-budget usually gives a better one",
        {"train.time_budget": 60.0 * minutes},
    )


def _choose_batch(draft: Draft, machine: Machine | None, samples: float | None) -> None:
    size, reason = DEFAULT_BATCH_SIZE, "the usual number of images in each training step"
    if samples:
        size = next(size for least, size in _BATCH_SIZES if samples >= least)
        reason = f"the time budget then allows about {max(10, round(samples / size, -1)):,.0f} training steps"
    if machine and machine.replicas > 1:
        size = max(2, math.ceil(size / machine.replicas)) * machine.replicas
        reason = f"each of the {machine.replicas} devices gets {size // machine.replicas} images in each step"
    draft.choose(reason, {"train.batch_size": size})


def _choose_validation_use(draft: Draft, data: Description) -> None:
    train = draft.config.train
    # Each of these says that the user wants the validation images to decide something.
    is_relied_on = train.validations or train.validate_every or train.patience or train.schedule == "plateau"
    if has_few_labels(data) and not (train.steps or train.epochs or is_relied_on or train.best_metric != "miou"):
        held_out = counted(data.splits["validation"], "validation image")
        draft.choose(
            f"{held_out} can't choose a checkpoint or a threshold; so the validation split is scored once, half-way, "
            "and is then trained on too",
            {"train.validation_until": 0.5},
        )
    draft.choose("", {"train.validation_until": 1.0})
    if draft.config.train.trains_on_validation:
        draft.choose("", {"train.validations": 1})


def _choose_validations(draft: Draft, data: Description, samples: float, epoch: float) -> None:
    train = draft.config.train
    batch_size = train.batch_size or DEFAULT_BATCH_SIZE
    if train.patience or train.schedule == "plateau":
        every = math.ceil(epoch / batch_size)
        reason = "validating after each pass over the training images, to notice when the model stops improving"
        draft.choose(reason, {"train.validate_every": every})
    if not draft.config.train.validate_every:
        predicted = epoch * data.splits["validation"] / data.splits["train"] + train.calibration_batches * batch_size
        cost = predicted / samples  # at most, as predicting is quicker than training
        count = min(_MOST_VALIDATIONS, 1 + int(_VALIDATION_SHARE / cost))
        reason = f"validating {count} times" if count > 1 else "validating once, at the end"
        if count == _MOST_VALIDATIONS:
            reason += ", evenly spread over the training"
        elif train.time_budget and not train.steps:
            reason += f"; more would take too much of the time budget of {format_duration(train.time_budget)}"
        else:
            reason += "; more would take too long for so few training steps"
        draft.choose(reason, {"train.validations": count})
