"""Chooses the encoder, and how much of it is trained. A frozen one runs only once on each view of an image."""

import math

from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.errors import InputError
from maskline.modules.models.encoders import encoder_named
from maskline.modules.models.pretrained import RANDOM
from maskline.modules.planning.anomalies import wants_prototypes, wants_unet
from maskline.modules.planning.plan import (
    SHAPE_KEYS,
    Draft,
    Option,
    Situation,
    affordable_operations,
    encoding_cost,
    has_few_labels,
    is_frozen,
    is_photographs,
    training_cost,
)
from maskline.modules.preprocessing.geometry import Size, has_small_slices, least_area

# Of the time budget: for every image once; and for all views, where encoding also stops if it is slower than planned.
FIRST_VIEW_SHARE, MOST_ENCODING_SHARE = 0.45, 0.6
_MOST_VIEWS, _UNTIMED_VIEWS = 32, 8
_MOST_BYTES = 4e9  # of the cache, unless one view of each image is more
_LONG_RUN = 5e9  # pixels through the encoder, at which it may as well run in every step
WINDOW = 192
LEAST_LARGE_AREA = 192 * 192  # for a large encoder; rather than go below it, fewer images are encoded

STRONG, USUAL, QUICK = "dinov2-hybrid", "resnet18", "mobilenetv4-small"
# A larger ResNet is taken where the run still affords it this many pixels: 20,000 and 100,000 samples of 256x256.
_PIXELS_FOR = {"resnet50": 6.5e9, "resnet34": 1.3e9, USUAL: 0}
_SHORT_RUN = 5e8  # pixels through the whole network; about 20,000 samples of 160x160
_LEAST_AREA = 160 * 160  # at which the strong encoder, with one feature for 16x16 pixels, has enough to work on
_ENOUGH_IMAGES = 100  # from so many, it learns more than a ResNet does from all in the same time
_SHRINKS = (1.0, 0.87, 0.75, 0.65, 0.56, 0.45, 0.35, 0.25)
_ANOMALY_SHRINKS = (1.0, 0.8, 0.65, 0.5)  # tried before prototypes are given up, since a few defects teach little
_STEPS_BEFORE_THE_NEXT = {STRONG: 6, USUAL: 5}  # of those; then a quicker encoder is the better way to save time


def image_count(situation: Situation) -> int:
    return situation.data.splits["train"] + situation.data.splits["validation"] + situation.taught


def choose_pixel_path(draft: Draft) -> None:
    model = draft.config.model
    if not model.has_encoder:
        return
    if is_frozen(model) or not encoder_named(model.encoder).has_stem:
        reason = "the decoder also looks at the pixels, so that outlines are finer than the encoder's features"
        draft.choose(reason, {"model.pixel_path": True})
    draft.choose("", {"model.pixel_path": False})
    if not (draft.config.model.pixel_path or encoder_named(model.encoder).has_stem):
        raise InputError(
            f"{model.encoder} has no fine features, so it needs model.pixel_path.\nLeave that setting out."
        )


def runs_once(config: Config, situation: Situation) -> bool:
    """Says whether the encoder runs only once on each view, with its features stored."""
    model, views = config.model, config.train.views
    if not (is_frozen(model) and model.pixel_path):
        if views:
            raise InputError(
                "train.views needs an encoder whose stages are all frozen, and model.pixel_path.\n"
                "Leave train.views out, or the settings that say otherwise."
            )
        return False
    if views is not None:
        return views > 0
    if situation.data.task == "anomalies":  # each step has new flaws
        return False
    return (affordable_operations(config, situation) or 0) / encoding_cost(model.encoder) < _LONG_RUN


def choose_views(draft: Draft, situation: Situation, area: float, is_like_live: bool) -> float:
    """Chooses the number of views, and gives the operations that encoding will take. `area` is that of one image."""
    model, data, images = draft.config.model, situation.data, image_count(situation)
    varied = images
    if data.is_sparse and (counts := data.class_images.get("train")):  # only those with foreground get more views
        varied = min(images, sum(count for at, count in enumerate(counts) if at != data.background))
    cost = area * encoding_cost(model.encoder, model.stages)
    operations = affordable_operations(draft.config, situation)
    widths = encoder_named(model.encoder).channels_by_stride(model.stages)
    view_bytes = 2 * area * (data.channels + sum(width / stride**2 for stride, width in widths.items()))
    affordable = MOST_ENCODING_SHARE * operations / cost if operations else _UNTIMED_VIEWS * images
    most = min(_MOST_BYTES / view_bytes, affordable)
    views = min(_MOST_VIEWS, 2 ** int(math.log2(max(1, 1 + (most - images) / max(1, varied)))))

    live = situation.live
    if live and is_like_live and views / 2 <= live.views <= 2 * views:
        draft.choose("as for the live model, so that only new images are encoded", {"train.views": live.views})
    shown = "each image" if views == 1 else f"{views} variants of each image, such as mirrored and zoomed ones"
    draft.choose(f"the encoder runs only once, on {shown}", {"train.views": views})
    draft.choose(
        "the decoder learns to do without some features, which helps with few labels",
        {"train.augment.feature_dropout": 0.2},
    )
    return cost * (images + varied * (draft.plan.train.views - 1))


def window_within(size: Size) -> Size:
    """Gives the decoder's window. The encoder has seen the whole image, so a small one will do, and allows more
    steps."""
    return min(WINDOW, size[0]), min(WINDOW, size[1])


def ranked_options(config: Config, situation: Situation, last: str | None = None) -> list[Option]:
    """Lists the options, from the best to the quickest. `config` has its budget. No encoder comes after the `last`
    one."""
    if situation.data.task == "anomalies":
        stated = _stated_encoder(config, None)
        best = [Option(encoder=USUAL)] if wants_unet(config, situation) and not stated else []
        return best + [Option(encoder=stated or "none", shrink=shrink) for shrink in _SHRINKS]
    names = _ranked_encoders(config, situation)
    is_possible = last != "none" or not config.model.asks_for_encoder
    if last in names:
        names = names[: names.index(last) + 1]
    elif last and is_possible and len(names) > 1:
        names.append(last)
    steps = [_STEPS_BEFORE_THE_NEXT.get(name, 1) for name in names[:-1]] + [len(_SHRINKS)]
    shrinks = _ANOMALY_SHRINKS if wants_prototypes(config, situation) else ()
    return [Option(encoder=names[0], prototypes=True, anomaly_shrink=shrink) for shrink in shrinks] + [
        Option(encoder=name, shrink=shrink)
        for name, least_steps in zip(names, steps, strict=True)
        for shrink in _SHRINKS[:least_steps]
    ]


def possible_weights(config: Config, situation: Situation | None = None) -> list[str]:
    """Lists the weights that a plan may take on any machine, the likeliest first; without a situation, for any data."""
    model = config.model
    if model.encoder_weights:
        return [] if model.encoder_weights == RANDOM else [model.encoder_weights]
    if stated := _stated_encoder(config, None):
        return [] if stated == "none" else [encoder_named(stated).weights]
    if situation and has_small_slices(situation.data) and not model.asks_for_encoder:
        return []
    names = [USUAL]
    if not (config.train.steps or config.train.epochs):
        names = list(reversed(_PIXELS_FOR))
        if not model.asks_for_encoder and (not situation or _suits_the_strong_encoder(situation, math.inf)):
            names.insert(0, STRONG)
    if not situation or situation.live or model.max_latency:
        names.append(QUICK)
    return [encoder_named(name).weights for name in names]


def _stated_encoder(config: Config, inherited: str | None) -> str | None:
    """Gives the encoder that the settings imply, or None if they leave the choice to the plan."""
    model = config.model
    if model.encoder:
        return model.encoder
    if model.architecture != "unet" or model.depth:
        return "none"
    return inherited or (USUAL if model.encoder_weights else None)


def _ranked_encoders(config: Config, situation: Situation) -> list[str]:
    if stated := _stated_encoder(config, situation.inherited.get("encoder")):
        return [stated]
    model, has_fixed_length = config.model, config.train.steps or config.train.epochs
    if has_small_slices(situation.data) and not model.asks_for_encoder:
        return ["none"]
    operations = 0 if has_fixed_length else affordable_operations(config, situation) or 0
    names = [
        name
        for name, pixels in _PIXELS_FOR.items()
        if operations / training_cost(model.model_copy(update={"encoder": name})) >= pixels
    ]
    if not model.asks_for_encoder and _suits_the_strong_encoder(situation, operations):
        names.insert(0, STRONG)
    return [*names, QUICK]


def _suits_the_strong_encoder(situation: Situation, operations: float) -> bool:
    data = situation.data
    # Defects are told by their texture, which a small encoder learns better than a frozen one shows it.
    # And it has one feature for 16x16 pixels, which is too coarse to part objects.
    if data.is_sparse or data.has_objects or data.channels not in (1, 3) or math.prod(data.median_size) < _LEAST_AREA:
        return False
    if data.has_neighbours:  # only a trained encoder learns what they mean
        return False
    images = data.splits["validation"] + min(data.splits["train"], _ENOUGH_IMAGES)
    # Most are encoded already, or will be after one run. And a weaker encoder would not pass the gate.
    if situation.live and situation.live.encoder in (STRONG, "dinov2-small"):
        images //= 2
    cost = images * max(LEAST_LARGE_AREA, least_area(data)) * encoding_cost(STRONG)
    is_affordable = cost <= FIRST_VIEW_SHARE * operations
    return is_affordable and (is_photographs(data) or has_few_labels(data))


def choose_encoder(draft: Draft, situation: Situation) -> None:
    model, inherited = draft.config.model, situation.inherited
    if model.depth is None and inherited and inherited.get("encoder") == (model.encoder or inherited.get("encoder")):
        shape = {key: inherited[key] for key in sorted(SHAPE_KEYS) if key in inherited}
        draft.choose(
            "the network must match the one in train.initial_weights", {f"model.{key}": shape[key] for key in shape}
        )
    best = _ranked_encoders(draft.config, situation)[0]
    name = situation.speed.option.encoder if situation.speed else best
    reason = "the best encoder that is quick enough" if name != best else _why(name, draft.config)
    draft.choose(reason, {"model.encoder": name})
    if draft.config.model.has_encoder and not draft.config.train.initial_weights:
        draft.choose("", {"model.encoder_weights": encoder_named(draft.config.model.encoder).weights})


def _why(name: str, config: Config) -> str:
    if name == "none":
        return "" if _stated_encoder(config, None) else "the slices are too small for a pretrained encoder"
    if config.model.encoder_weights:
        return "assumed; if model.encoder_weights is for another network, set model.encoder"
    reasons = {
        STRONG: "it has the strongest features, which need few labels, and the time budget allows it",
        USUAL: "already trained on photos (ImageNet), and small enough to learn quickly",
    }
    return reasons.get(name, "already trained on photos (ImageNet), and the time budget allows this larger one")


def choose_stages(draft: Draft, data: Description, pixels: float) -> None:
    """Chooses the stages that are used and trained. `pixels` is how many the run could take through the whole
    network."""
    model = draft.config.model
    if not model.has_encoder:
        return
    # Those without a stem are the large ones, which are worth their time for their features as they are.
    is_large = not encoder_named(model.encoder).has_stem
    if pixels < _SHORT_RUN and data.is_sparse and not is_large:
        draft.choose(
            "the regions to find are told by their texture, so the encoder's last stage is left out to save time",
            {"model.encoder_stages": 3},
        )
    draft.choose(
        "the whole encoder is used, so that the network sees more around each pixel", {"model.encoder_stages": 4}
    )
    if draft.config.train.views:
        reason, frozen = "train.views is for an encoder that is not trained", 4
    elif model.encoder_weights == RANDOM and not draft.config.train.initial_weights:
        reason, frozen = "the whole encoder is trained, because it starts from random weights", 0
    elif data.has_neighbours:
        reason, frozen = "the whole encoder is trained, because it has never seen neighbouring slices", 0
    elif data.channels not in (1, 3):
        reason, frozen = f"the whole encoder is trained, because it has never seen {data.channels} channels", 0
    elif is_large and has_few_labels(data):
        reason, frozen = "the encoder is not trained, because with so few labels it would forget more than it learns", 4
    elif pixels >= _SHORT_RUN:
        reason, frozen = "there is enough time to train the whole encoder on your images", 0
    elif is_large:
        reason, frozen = "the encoder is not trained, because that would need a much longer time budget", 4
    elif is_photographs(data):
        reason, frozen = "the encoder already suits colour photos, so it is not trained, which saves time", 4
    else:
        reason, frozen = "the encoder's first stage suits any image; the others are trained on yours", 1
    draft.choose(reason, {"model.frozen_stages": frozen})
