"""Chooses how good parts are used: which are held back to set the operating point, and whether there are prototypes."""

import math

from maskline.modules.config.schema import Config
from maskline.modules.data.description import LEAST_GOOD_PARTS, Description
from maskline.modules.errors import InputError
from maskline.modules.models.encoders import ANOMALY_ENCODER, encoder_named
from maskline.modules.planning.plan import Draft, Situation, affordable_operations, has_few_defects, training_cost
from maskline.modules.preprocessing.geometry import LEAST_WIDTH, TILE, anomaly_size, least_scale, size_with_area
from maskline.modules.wording import counted

PROTOTYPES = 1024  # for each stage; 256 catch fewer defects, and 3,000 no more
MOST_GOOD_PARTS, MOST_DEFECTS = 200, 12  # that are encoded
LEAST_ENCODED = 20  # good parts, however long they take
ENOUGH_HELD_BACK, _MOST_HELD_BACK = 19, 150  # the highest of 19 is reached by 5% of new parts
_SCORED_SHARE = 0.25  # of a small labelled defect; a half catches fewer, and a tenth no more
_MOST_RESERVED = 0.4  # of the time budget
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
    return LEAST_ENCODED * _encoding_cost(data, anomaly_size(data), scale) <= _MOST_RESERVED * operations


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


def choose_anomaly_size(draft: Draft, data: Description) -> None:
    model = draft.config.model
    if not model.prototypes:
        return
    size = model.input_size if model.input_size and data.task == "anomalies" else anomaly_size(data)
    if model.scale and model.tile_size:  # each tile is compared by itself
        sides = [side * model.scale for side in data.median_size]
        tile = tuple(round(side / math.ceil(side / model.tile_size)) for side in sides)
        size = size_with_area(data.model_copy(update={"median_size": tile}), math.prod(size))
    draft.choose("images are compared with the good parts at this size", {"model.anomaly_size": size})


def plan_from_good_parts(draft: Draft, situation: Situation) -> None:
    """Plans a model that has only prototypes. It takes no training step."""
    model, data = draft.config.model, situation.data
    if model.architecture != "unet" or model.depth or model.encoder == "none" or model.prototypes == 0:
        raise InputError(
            "There is no labelled defect to train on, so the model must compare images with the good parts. "
            "That needs a pretrained encoder, and prototypes.\n"
            "Leave out model.architecture, model.depth, model.prototypes and model.encoder=none; or add labelled "
            "defects with --data."
        )
    draft.choose("it describes patches best, and needs no training", {"model.encoder": ANOMALY_ENCODER})
    draft.choose("", {"model.encoder_weights": encoder_named(draft.config.model.encoder).weights})
    draft.choose("with no labelled defect, it marks what is unlike the good parts", {"model.prototypes": PROTOTYPES})
    if model.scale or model.patch_size or model.tile_size:
        draft.choose("", {"model.scale": 1.0, "model.tile_size": 32 * math.ceil(max(model.patch_size or [384]) / 32)})
        draft.choose("", {"model.patch_size": (draft.config.model.tile_size,) * 2})
    else:
        shrink = situation.speed.option.shrink if situation.speed else 1.0
        size = anomaly_size(data, shrink)
        draft.choose("whole images are resized to this, which bounds the latency", {"model.input_size": size})
    choose_anomaly_size(draft, data)


def held_back_count(config: Config, data: Description) -> int:
    """Says how many good parts a U-Net must not learn from, so that they can set its operating point."""
    if not data.is_inspection or data.task == "anomalies":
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
    if data.task == "anomalies":
        return budget
    area = math.prod(model.input_size or data.median_size) * (model.scale or 1) ** 2
    operations = held_back_count(config, data) * area * training_cost(model) / 4
    if model.prototypes and model.anomaly_size:
        images = min(data.good_parts, MOST_GOOD_PARTS) + min(data.defective_parts, MOST_DEFECTS)
        operations += images * _encoding_cost(data, model.anomaly_size, model.scale or 0)
    return min(operations / situation.machine.flops, _MOST_RESERVED * budget)


def _encoding_cost(data: Description, size: tuple[int, int], scale: float) -> float:
    """Gives the operations for one image, each of whose tiles is encoded at this size."""
    tiles = math.prod(max(1, math.ceil(side * scale / TILE)) for side in data.median_size)
    return _ENCODING * tiles * math.prod(size) * encoder_named(ANOMALY_ENCODER).operations
