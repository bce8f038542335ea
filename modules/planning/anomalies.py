"""Chooses how good parts are used: for prototypes, to draw flaws on, and to set the operating point."""

import math

from maskline.modules.config.schema import Config
from maskline.modules.config.values import names_code
from maskline.modules.data.description import LEAST_GOOD_PARTS, Description
from maskline.modules.errors import InputError
from maskline.modules.models.encoders import ANOMALY_ENCODER, encoder_named
from maskline.modules.planning.plan import Draft, Situation, affordable_operations, has_few_defects, training_cost
from maskline.modules.preprocessing.geometry import (
    LEAST_WIDTH,
    TILE,
    Size,
    anomaly_size,
    least_scale,
    outgrows_prototypes,
    size_with_area,
)
from maskline.modules.wording import counted

PROTOTYPES = 1024  # for each stage; 256 catch fewer defects, and 3,000 no more
MOST_GOOD_PARTS, MOST_DEFECTS = 200, 12  # that are encoded
LEAST_ENCODED = 20  # good parts, however long they take
ENOUGH_HELD_BACK, _MOST_HELD_BACK = 19, 150  # the highest of 19 is reached by 5% of new parts
_SCORED_SHARE = 0.25  # of a small labelled defect; a half catches fewer, and a tenth no more
_LEAST_FOR_A_UNET, _WANTED_ENCODED = 20, 40  # good parts; of fewer, too few would be left once some are held back
_FLAW_WINDOW = 128
MOST_RESERVED = 0.4  # of the time budget
_ENCODING = 3.0  # times the operations of a prediction, with the search for prototypes and for the operating point


def wants_prototypes(config: Config, situation: Situation) -> bool:
    """Says whether a U-Net should have prototypes beside it. Whoever names a network gets that network alone."""
    model, data, operations = config.model, situation.data, affordable_operations(config, situation)
    if model.prototypes is not None:
        return model.prototypes > 0
    is_open = model.architecture == "unet" and not (model.encoder or model.depth or model.asks_for_encoder)
    if not (is_open and operations and has_few_defects(data) and data.channels in (1, 3)) or data.has_objects:
        return False
    scale = min(1, max(LEAST_WIDTH / data.thin_class[1], least_scale(data)))
    return LEAST_ENCODED * _encoding_cost(data, anomaly_size(data), scale) <= MOST_RESERVED * operations


def choose_prototypes(draft: Draft, situation: Situation, is_wanted: bool) -> None:
    """Chooses the prototypes beside a U-Net."""
    data = situation.data
    if is_wanted and (situation.speed.option.prototypes if situation.speed else True):
        reason = (
            f"{counted(data.defective_parts, 'defective part')} can't show every kind of defect, so the model also "
            "marks what is unlike the good parts"
        )
        draft.choose(reason, {"model.prototypes": PROTOTYPES})
    if draft.config.model.prototypes and data.has_objects:
        raise InputError("model.prototypes can't keep objects apart.\nLeave it out, or use --set data.objects=false")
    if draft.config.model.prototypes and not data.is_inspection:
        raise InputError(
            f"model.prototypes needs at least {LEAST_GOOD_PARTS} good parts outside the test, and rare defects.\n"
            "Add good parts with --good, or leave the setting out."
        )


def choose_anomaly_size(draft: Draft, situation: Situation) -> None:
    model, data = draft.config.model, situation.data
    if not model.prototypes:
        return
    size = anomaly_size(data, situation.speed.option.anomaly_shrink if situation.speed else 1.0)
    if model.input_size and data.task == "anomalies":
        size = min(size, model.input_size, key=math.prod) if model.is_trained else model.input_size
    if model.scale and model.tile_size:  # each tile is compared by itself
        sides = [side * model.scale for side in data.median_size]
        tile = tuple(round(side / math.ceil(side / model.tile_size)) for side in sides)
        size = size_with_area(data.model_copy(update={"median_size": tile}), math.prod(size))
    draft.choose("images are compared with the good parts at this size", {"model.anomaly_size": size})


def wants_unet(config: Config, situation: Situation) -> bool:
    """Says whether a model of good parts alone should have a U-Net, for flaws that are too fine for its prototypes."""
    model, data, operations = config.model, situation.data, affordable_operations(config, situation)
    if model.architecture != "unet" or model.encoder or model.depth or model.asks_for_encoder:
        return model.is_trained
    if not outgrows_prototypes(data):
        return False
    needed = min(data.good_parts, _WANTED_ENCODED) * _encoding_cost(data, anomaly_size(data), model.scale or 0)
    return data.good_parts >= _LEAST_FOR_A_UNET and needed <= MOST_RESERVED * (operations or math.inf)


def plan_from_good_parts(draft: Draft, situation: Situation, stored: Size | float) -> None:
    """Makes the choices that labels would otherwise decide."""
    config, data, option = draft.config, situation.data, situation.speed and situation.speed.option
    model, is_trained = config.model, wants_unet(config, situation)
    if model.prototypes == 0 or config.train.views or names_code(model.architecture):
        raise InputError(
            "There is no labelled defect to train on. So the model needs prototypes of the good parts, and can train "
            "only one of Maskline's own networks, on new flaws in each step.\n"
            "Leave out model.prototypes, model.architecture and train.views; or add labelled defects with --data."
        )
    draft.choose("with no labelled defect, it marks what is unlike the good parts", {"model.prototypes": PROTOTYPES})
    if model.is_trained and (not is_trained or (option and option.encoder == "none" and not model.encoder)):
        reason = "would be too slow" if is_trained else "needs large images, enough good parts and enough time"
        draft.overrule(f"there are only prototypes, since a U-Net {reason}", {"model.architecture": "none"})
    shrink = option.shrink if option else 1.0
    if isinstance(stored, tuple):
        size = size_with_area(data, shrink**2 * math.prod(stored))
        size = size if draft.config.model.is_trained else anomaly_size(data, shrink)
        draft.choose("whole images are resized to this, which bounds the latency", {"model.input_size": size})
    else:
        draft.choose("", {"model.scale": 1.0, "model.tile_size": 32 * math.ceil(max(model.patch_size or [384]) / 32)})
    window = tuple(min(_FLAW_WINDOW, side) for side in draft.config.model.input_size or [_FLAW_WINDOW] * 2)
    reason = "a U-Net learns to find lines and spots, which are drawn on pieces of the good parts of this size"
    key = "train.augment.crop" if isinstance(stored, tuple) else "model.patch_size"
    draft.choose(reason if draft.config.model.is_trained else "", {key: window})
    # No record has foreground, so there is none to aim at, and none to validate on.
    draft.overrule("", {"train.foreground_share": 0.0, "train.input.images": "all"})
    draft.choose("", {"train.validation_until": 1.0, "train.validations": 1})
    choose_anomaly_size(draft, situation)


def held_back_count(config: Config, data: Description) -> int:
    """Says how many good parts a U-Net must not learn from, so that they can set its operating point."""
    if not (data.is_inspection and config.model.is_trained):
        return 0
    # Prototypes learn from these too, and then the U-Net's share matters less.
    count = data.good_parts
    wanted = max(2 / 3 * count, min(0.8 * count, ENOUGH_HELD_BACK)) if config.model.prototypes else count / 2
    return min(_MOST_HELD_BACK, max(LEAST_GOOD_PARTS, round(wanted)))


def score_area(config: Config, data: Description) -> float | None:
    """Gives the marked area up to which a part's score grows. Prototypes have none: they see a large defect faintly."""
    small = data.small_area(data.foreground_names)
    is_limited = data.is_inspection and not config.model.prototypes and math.isfinite(small)
    return max(1.0, _SCORED_SHARE * small) if is_limited else None


def reserved_seconds(config: Config, situation: Situation) -> float:
    """Estimates the part of the time budget that the prototypes and the operating point need, after training."""
    model, data, budget = config.model, situation.data, config.train.time_budget
    if not (budget and situation.machine):
        return 0.0
    if not model.is_trained:
        return budget
    area = math.prod(model.input_size or data.median_size) * (model.scale or 1) ** 2
    operations = held_back_count(config, data) * area * training_cost(model) / 4
    if model.prototypes and model.anomaly_size:
        images = min(data.good_parts, MOST_GOOD_PARTS) + min(data.defective_parts, MOST_DEFECTS)
        operations += images * _encoding_cost(data, model.anomaly_size, model.scale or 0)
    return min(operations / situation.machine.flops, MOST_RESERVED * budget)


def _encoding_cost(data: Description, size: tuple[int, int], scale: float) -> float:
    """Gives the operations for one image, each of whose tiles is encoded at this size."""
    tiles = math.prod(max(1, math.ceil(side * scale / TILE)) for side in data.median_size)
    return _ENCODING * tiles * math.prod(size) * encoder_named(ANOMALY_ENCODER).operations
