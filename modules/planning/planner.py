"""Fills in what the user left open. The rules rest on properties of the data, and on no particular set."""

import math
from collections.abc import Iterable

from maskline.modules.config.schema import Config
from maskline.modules.config.train import DEFAULT_BATCH_SIZE
from maskline.modules.config.values import format_duration
from maskline.modules.data.description import Description
from maskline.modules.errors import InputError, suggestion
from maskline.modules.models.pretrained import RANDOM
from maskline.modules.planning.anomalies import (
    choose_anomaly_size,
    choose_prototypes,
    plan_from_good_parts,
    reserved_seconds,
    wants_prototypes,
)
from maskline.modules.planning.encoders import (
    MOST_ENCODING_SHARE,
    choose_encoder,
    choose_pixel_path,
    choose_stages,
    choose_views,
    runs_once,
)
from maskline.modules.planning.plan import (
    Draft,
    Machine,
    Situation,
    affordable_operations,
    choose_decoder,
    has_few_labels,
    is_frozen,
    is_photographs,
    training_cost,
)
from maskline.modules.planning.resolution import choose_resolution, geometry_of
from maskline.modules.preprocessing.geometry import RARE_SHARE, Size, has_small_slices, stored_form
from maskline.modules.wording import counted, percentage

_USUAL_AREA = 160 * 160  # of a window, for estimates made before it is chosen
_WANTED_SAMPLES, _WANTED_PASSES = 4000, 10  # with no length given
_BUDGETS = (2, 30)  # minutes
_BATCH_SIZES = ((3e5, 32), (5e4, 16), (1e4, 8), (0, 4))  # by the samples that a run affords
_VALIDATION_SHARE = 0.04  # of the run
_MOST_VALIDATIONS = 5
_LEAST_PLACED = 20  # images with a class of sparse data; in fewer, its regions may lie in one half by chance

# For each optimiser: rate, momentum, decay of squared gradients, weight decay.
_OPTIMISERS = {
    "sgd": (3e-2, 0.9, 0.0, 0.0),
    "rmsprop": (1e-3, 0.0, 0.9, 0.0),
    "centered_rmsprop": (1e-3, 0.0, 0.9, 0.0),
    "adam": (3e-3, 0.9, 0.999, 0.0),
    "adamw": (3e-3, 0.9, 0.999, 1e-2),
    "muon": (3e-3, 0.9, 0.999, 0.2),
}
_LONG_RUN = 3000  # steps


def is_timed(config: Config) -> bool:
    """Says whether the clock ends the run. If not, the plan depends on neither timings nor the number of workers."""
    return bool(config.train.time_budget or not (config.train.steps or config.train.epochs))


def stored_as(config: Config, data: Description) -> Size | float:
    return stored_form(
        data, config.model.input_size, config.model.patch_size, config.model.scale, config.model.tile_size
    )


def window_of(config: Config) -> Size:
    """Gives the size of a training sample."""
    window = config.model.patch_size or config.train.augment.crop or config.model.input_size
    assert window
    return window


def epoch_size(plan: Config, situation: Situation) -> float:
    """Counts the samples of one epoch: the training images, or as many patches as would cover them."""
    records = situation.train_records + situation.taught
    if not plan.model.scale:
        return records
    pixels = sum(situation.data.class_pixels["train"]) * records / situation.data.splits["train"]
    return max(records, pixels * plan.model.scale**2 / math.prod(window_of(plan)))


def with_budget(config: Config, situation: Situation) -> Draft:
    """Starts a plan, with how long it trains and in which precision."""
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
    if data.task == "anomalies":
        plan_from_good_parts(draft, situation, stored_as(config, data))
    if not draft.config.model.is_trained:
        return draft
    operations, fixed_length = affordable_operations(draft.config, situation), config.train.steps or config.train.epochs

    choose_prototypes(draft, situation, wants_prototypes(draft.config, situation))
    choose_encoder(draft, situation)
    usual_batch = config.train.batch_size or DEFAULT_BATCH_SIZE
    stated_samples = (_stated_steps(config, situation.train_records, usual_batch) or math.inf) * usual_batch
    affordable = (operations or math.inf) / training_cost(draft.config.model)
    choose_stages(draft, data, min(affordable, stated_samples * _USUAL_AREA))
    choose_pixel_path(draft)
    encoded = runs_once(draft.config, situation)
    choose_resolution(draft, situation, stored_as(config, data), encoded)

    choose_anomaly_size(draft, situation)
    model = draft.config.model
    if operations and machine:
        operations -= reserved_seconds(draft.config, situation) * machine.flops
    area = math.prod(model.input_size or data.median_size) * (model.scale or 1) ** 2  # of an image
    if encoded:
        is_like_live = situation.live and situation.live.geometry == geometry_of(model)
        encoding = choose_views(draft, situation, area, bool(is_like_live))
        operations = operations and operations * (1 - min(encoding / operations, MOST_ENCODING_SHARE))
    pixels = operations and operations / training_cost(model, encoded)

    window, epoch = window_of(draft.config), epoch_size(draft.config, situation)
    samples = pixels / math.prod(window) if pixels else math.inf
    _choose_batch(draft, machine, None if fixed_length else samples)
    batch_size = draft.plan.train.batch_size
    steps = _stated_steps(config, epoch, batch_size)
    draft.config = draft.config.with_settings({"train.steps": steps})
    samples = min(samples, (steps or math.inf) * batch_size)
    passes = samples / epoch

    choose_decoder(draft, data, math.sqrt(area / math.prod(data.median_size)), window, samples, passes)
    choose_loss(draft, data)
    choose_augmentation(draft, data, passes)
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
        reason = "the largest batch that leaves enough training steps in the time budget"
    if machine and machine.replicas > 1:
        size = max(2, math.ceil(size / machine.replicas)) * machine.replicas
        reason = f"each of the {machine.replicas} devices gets {size // machine.replicas} images in each step"
    draft.choose(reason, {"train.batch_size": size})


def _choose_validation_use(draft: Draft, data: Description) -> None:
    train = draft.config.train
    # Each of these says that the user wants the validation images to decide something.
    is_scheduled = train.validations or train.validate_every or train.patience or train.schedule == "plateau"
    is_relied_on = is_scheduled or train.best_metric != "miou"
    if has_few_labels(data) and not (train.steps or train.epochs or is_relied_on):
        held_out = counted(data.splits["validation"], "validation image")
        draft.choose(
            f"{held_out} can't choose a checkpoint or a threshold; so the validation split is scored once, half-way, "
            "and is then trained on too" + (", apart from its good parts" if data.is_inspection else ""),
            {"train.validation_until": 0.5},
        )
    if draft.plan.train.trains_on_validation:
        draft.choose("", {"train.validations": 1})
    if data.is_inspection and not is_relied_on:
        reason = "validating once, at the end; a few large defects decide the mIoU, so it can't choose a checkpoint"
        draft.choose(reason, {"train.validations": 1})


def _choose_validations(draft: Draft, data: Description, samples: float, epoch: float) -> None:
    train = draft.plan.train
    if train.patience or train.schedule == "plateau":
        every = math.ceil(epoch / train.batch_size)
        reason = "validating after each pass over the training images, to notice when the model stops improving"
        draft.choose(reason, {"train.validate_every": every})
    if not draft.config.train.validate_every:
        predicted = (
            epoch * data.splits["validation"] / data.splits["train"] + train.calibration_batches * train.batch_size
        )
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


def _learns_peaks(data: Description) -> bool:
    return data.is_inspection and not data.has_objects


def choose_loss(draft: Draft, data: Description) -> None:
    if _learns_peaks(data):
        reason = "Dice suits small regions, and `peaks` teaches the score by which a part is flagged or passed"
        draft.choose(reason, {"train.loss": {"cross_entropy": 1.0, "dice": 2.0, "peaks": 1.0}})
    if data.is_sparse:
        reason = f"only {percentage(data.foreground_share)} of the pixels are foreground, and Dice suits small regions"
        draft.choose(reason, {"train.loss": {"cross_entropy": 1.0, "dice": 2.0}})
    draft.choose(
        "cross-entropy learns quickly, and Dice makes small classes count as much as large ones",
        {"train.loss": {"cross_entropy": 1.0, "dice": 1.0}},
    )
    name, share = data.rarest_class
    rarest = f"the rarest class, {name}, is {percentage(share)} of the pixels"
    if share >= RARE_SHARE:
        draft.choose(f"{rarest}, so no class needs to be shown more often", {"train.foreground_share": 0.0})
    aimed = 0.7 if data.is_sparse and not data.has_volumes else 0.5
    draft.choose(f"{rarest}, so rare classes are shown more often", {"train.foreground_share": aimed})
    if len(data.classes) > 2 and not data.has_volumes:  # there the weights only made every organ too large
        reason = "small classes weigh more in the loss, because every class counts alike in the score"
        draft.choose(reason, {"train.class_balance": 0.5})


def choose_rate(draft: Draft, data: Description, steps: float) -> None:
    model, train = draft.config.model, draft.config.train
    suits_muon = train.views or (model.has_encoder and _learns_peaks(data) and steps < _LONG_RUN)
    # A stated rate or decay was most likely chosen for AdamW.
    if suits_muon and train.learning_rate is None and train.weight_decay is None:
        draft.choose("the decoder learns more from each step than with AdamW", {"train.optimiser": "muon"})
    draft.choose("", {"train.optimiser": "adamw"})
    optimiser = draft.plan.train.optimiser
    rate, momentum, square_decay, weight_decay = _OPTIMISERS[optimiser]
    if is_frozen(model):
        draft.choose(
            "only the small decoder is trained, and it can learn at a high rate",
            {"train.learning_rate": round((1.5 if train.views else 2.5) * rate, 6)},
        )
    elif model.has_encoder:
        factor = 1.0 if model.encoder_weights == RANDOM else 0.3 if is_photographs(data) else 0.6
        settings = {"train.learning_rate": rate, "train.encoder_rate_factor": factor}
        reason = "the pretrained encoder learns more slowly than the decoder, so that it keeps what it knows"
        draft.choose(reason if factor < 1 else "the encoder starts from random weights, as the decoder does", settings)
        if steps < _LONG_RUN and weight_decay:
            draft.choose(
                "in so few steps, weight decay would cost time and change nothing", {"train.weight_decay": 0.0}
            )
    elif has_small_slices(data):
        draft.choose("a small network can learn at a high rate", {"train.learning_rate": 2 * rate})
    draft.choose(f"the usual learning rate for {optimiser}", {"train.learning_rate": rate})
    draft.choose(
        "", {"train.momentum": momentum, "train.square_decay": square_decay, "train.weight_decay": weight_decay}
    )
    is_open = not (train.schedule or train.final_factor or train.average_decay == 0)
    if is_open and train.views and has_few_labels(data):
        draft.choose(
            "from few labels, rare classes are learned better at a steady rate, with the last steps' weights averaged",
            {"train.schedule": "constant", "train.average_decay": 0.99},
        )
    draft.choose("the learning rate falls smoothly until training ends", {"train.schedule": "cosine"})


def choose_augmentation(draft: Draft, data: Description, passes: float) -> None:
    if data.slicing and data.slicing.is_oriented:
        draft.choose(
            "the files say where the subject's left and front are, so slices are never mirrored",
            {"train.augment.flip_horizontal": False, "train.augment.flip_vertical": False},
        )
    if has_small_slices(data):
        draft.choose(
            "turning and zooming blur such small slices, so they are slight, and half of the samples stay sharp",
            {"train.augment.rotation": 10.0, "train.augment.zoom": 0.12, "train.augment.warped_share": 0.5},
        )
    shapes = {name: shape for name, shape in zip(data.class_names, data.shapes, strict=False) if shape.images}
    left = next((name for name, shape in shapes.items() if shape.left_share > 0.9), None)
    right = next((name for name, shape in shapes.items() if shape.left_share < 0.1), None)
    if left and right:
        draft.choose(
            f"{left} lies on the left and {right} on the right, so mirroring would confuse them",
            {"train.augment.flip_horizontal": False},
        )
    draft.choose(
        "training also sees mirrored images; turn this off if left and right matter",
        {"train.augment.flip_horizontal": True},
    )

    placed = {name: shape for name, shape in shapes.items() if not data.is_sparse or shape.images >= _LEAST_PLACED}
    if upright := next((name for name, shape in placed.items() if abs(shape.top_share - 0.5) > 0.3), None):
        draft.choose(
            f"{upright} is mostly at the top or at the bottom, so images stay upright",
            {"train.augment.flip_vertical": False},
        )
    elif is_photographs(data):
        draft.choose(
            "these look like ordinary photos, which are rarely upside down", {"train.augment.flip_vertical": False}
        )
    draft.choose(
        "training also sees images upside down; turn this off if up and down matter",
        {"train.augment.flip_vertical": True},
    )

    strong, often = (
        passes > 30 or data.has_objects,
        f"about {passes:,.0f} times" if passes >= 2 else "only once or twice",
    )
    if draft.config.train.views:  # the same every week, or all images would be encoded again
        strong, often = True, "many times"
    why = "objects must be parted at any size and contrast" if data.has_objects else f"training sees each {often}"
    # Beyond ordinary pictures, a pixel's value is a measurement, and may be what tells the classes apart.
    light = (0.4 if strong else 0.2) if data.dtype == "uint8" and data.channels in (1, 3) else 0.1
    draft.choose(
        f"{'strong' if strong else 'mild'} random changes to the images, because {why}",
        {
            "train.augment.zoom": 0.3 if strong else 0.2,
            "train.augment.brightness": light,
            "train.augment.contrast": light,
        },
    )


def require_fit(config: Config, description: Description) -> None:
    train, names = config.train, description.class_names
    if not config.model.is_trained and description.task != "anomalies":
        raise InputError(
            "model.architecture is none, so nothing would learn from your labels.\n"
            "Leave that setting out, or give only good parts, with --good."
        )
    for name in train.class_weights:
        _require_choice("train.class_weights", name, names)
    foreground = [name for index, name in enumerate(names) if index != description.background]
    for key, by_name in (("model.thresholds", config.model.thresholds), ("model.min_region", config.model.min_region)):
        for name in by_name if isinstance(by_name, dict) else ():
            _require_choice(key, name, foreground)
    for name in config.gate.min_iou if isinstance(config.gate.min_iou, dict) else ():
        _require_choice("gate.min_iou", name, names)
    scored = [name for name, pixels in zip(names, description.class_pixels["validation"], strict=True) if pixels]
    by_class = [f"{kind}.{name}" for kind in ("iou", "dice") for name in scored]
    _require_choice("train.best_metric", train.best_metric, ["miou", "mean_dice", "pixel_accuracy", "loss", *by_class])
    if config.model.input_normalisation in ("zero_one", "zero_centered") and description.dtype == "float32":
        raise InputError(
            f"model.input_normalisation is {config.model.input_normalisation}, which needs to know the largest "
            "possible pixel value. Your images hold floats, which have none.\n"
            "Use --set model.input_normalisation=z_score"
        )


def _require_choice(key: str, given: str, choices: Iterable[str]) -> None:
    if given not in choices:
        raise InputError(
            f"{key} names {given!r}, which is not a choice for your data's classes. {suggestion(given, choices)}"
        )
