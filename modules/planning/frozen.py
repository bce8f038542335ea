"""Plans for a frozen encoder, which runs only once on each view of an image."""

import math

from maskline.modules.config.schema import Config
from maskline.modules.errors import InputError
from maskline.modules.models.encoders import encoder_named
from maskline.modules.planning.costs import affordable_operations, encoding_cost
from maskline.modules.planning.network import is_frozen
from maskline.modules.planning.plan import Draft
from maskline.modules.planning.situation import Situation
from maskline.modules.preprocessing.geometry import Size

# Of the time budget: for every image once; for all views; and where encoding stops, if it is slower than planned.
FIRST_VIEW_SHARE, _VIEWS_SHARE, MOST_ENCODING_SHARE = 0.45, 0.55, 0.6
_MOST_VIEWS, _UNTIMED_VIEWS = 32, 8
_MOST_BYTES = 4e9  # of the cache, unless one view of each image is more
_LONG_RUN = 5e9  # pixels through the encoder, at which it may as well run in every step
WINDOW = 192
LEAST_LARGE_AREA = 192 * 192  # for a large encoder; rather than go below it, fewer images are encoded


def image_count(situation: Situation) -> int:
    return situation.data.splits["train"] + situation.data.splits["validation"]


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
    """Whether the encoder does."""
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
    return (affordable_operations(config, situation) or 0) / encoding_cost(model.encoder) < _LONG_RUN


def choose_views(draft: Draft, situation: Situation, area: float, is_like_live: bool) -> float:
    """`area` is that of one image as the network sees it. Gives the operations that encoding will take."""
    model, data, images = draft.config.model, situation.data, image_count(situation)
    varied = images
    if data.is_sparse and (counts := data.class_images.get("train")):  # only those with foreground get more views
        varied = min(images, sum(count for at, count in enumerate(counts) if at != data.background))
    cost = area * encoding_cost(model.encoder, model.encoder_stages)
    operations = affordable_operations(draft.config, situation)
    widths = encoder_named(model.encoder).channels_by_stride(model.encoder_stages or 4)
    view_bytes = 2 * area * (data.channels + sum(width / stride**2 for stride, width in widths.items()))
    most = min(_MOST_BYTES / view_bytes, _VIEWS_SHARE * operations / cost if operations else _UNTIMED_VIEWS * images)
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
    return cost * (images + varied * ((draft.config.train.views or 1) - 1))


def window_within(size: Size) -> Size:
    """The encoder has seen the whole image, so the decoder can learn from small windows, and take more steps."""
    return min(WINDOW, size[0]), min(WINDOW, size[1])
