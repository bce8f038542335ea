"""Chooses whole images or patches, and the working resolution."""

import math

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.description import Description
from maskline.modules.errors import InputError
from maskline.modules.models.encoders import coarsest_stride, encoder_named
from maskline.modules.planning.encoders import FIRST_VIEW_SHARE, LEAST_LARGE_AREA, WINDOW, image_count, window_within
from maskline.modules.planning.plan import (
    Draft,
    Situation,
    affordable_operations,
    encoding_cost,
    is_frozen,
    training_cost,
)
from maskline.modules.preprocessing.geometry import (
    LEAST_WIDTH,
    TILE,
    TILE_ALIGNMENT,
    Geometry,
    Size,
    anomaly_size,
    has_small_slices,
    kept_iou,
    least_area,
    least_scale,
    size_with_area,
    why_patches,
)

# A run that affords this many pixels works best in windows of these areas. They grow with the cube root of what it
# affords, so most of a larger budget goes into more steps.
_REFERENCE_PIXELS, _WHOLE_AREA, _PATCH_AREA = 1e8, 176.0**2, 136.0**2
# Behind a frozen encoder the resolution stops growing: more gains little, and every prediction would pay for it.
_FROZEN_AREA, _FROZEN_SCALE = 190.0**2, 5 / 8
_LARGE_ENCODERS_AREA = 256.0**2  # unless model.max_latency says how much may be spent
_AREAS = (96 * 96, 512 * 512)
_CONTEXT = 256  # the side of a patch in pixels of the original, and the patch where there is no budget to go by
_LEAST_OBJECT_PATCH = 128  # in a smaller one, the network seldom sees a large object whole
_SHORT_OBJECT_RUN = 0.7  # of the scale, where a run can't really afford such patches
_TRANSFORMER_TILE = 512
_ALIKE = 1.2  # the ratio of sides within which the live model's resolution is kept
_FOR_LATENCY = "a larger size would be too slow"


def choose_resolution(draft: Draft, situation: Situation, stored: Size | float, runs_once: bool) -> None:
    """Chooses whole images or patches, and their size. `runs_once` says whether the encoder's features are stored."""
    data, model = situation.data, draft.config.model
    area, scale, limit = _affordable(draft, situation, isinstance(stored, tuple), runs_once)
    if model.prototypes:  # they are compared with the same copy of the image
        compared = math.prod(anomaly_size(data))
        scale = max(scale, math.sqrt(compared / math.prod(data.median_size)))
        area = max(area, compared) if isinstance(stored, tuple) else area
    shrink = situation.speed.option.shrink if situation.speed else 1.0
    limit = _FOR_LATENCY if shrink < 1 else limit
    # Its features are in the cache, and hold only for its resolution.
    live = situation.live.geometry if runs_once and situation.live and situation.live.encoder == model.encoder else None
    if isinstance(stored, tuple):
        area = shrink**2 * min(max(area, least_area(data)), math.prod(stored))
        _choose_size(draft, data, stored, area, limit, live)
        size = draft.config.model.input_size or stored
        if runs_once and size != (window := window_within(size)):
            draft.choose("the decoder learns from windows of this size", {"train.augment.crop": window})
    else:
        wanted = shrink * min(stored, max(LEAST_WIDTH / data.thin_class[1], least_scale(data), scale))
        wanted = shrink * stored if has_small_slices(data) else wanted
        if data.object_diameters:
            share = shrink * (_SHORT_OBJECT_RUN if area < _LEAST_OBJECT_PATCH**2 else 1)
            _choose_object_scale(draft, data.object_diameters, share * stored, limit if share < 1 else "")
        _choose_scale(draft, data, wanted, limit if wanted < stored else "", live)
        side = int(math.sqrt(area) / 32) * 32 if math.isfinite(area) else _CONTEXT
        side = max(side, _LEAST_OBJECT_PATCH) if data.has_objects else side
        _choose_patches(draft, data, side, runs_once)
    _require_reach(draft.config.model)


def _affordable(draft: Draft, situation: Situation, is_whole: bool, runs_once: bool) -> tuple[float, float, str]:
    """Gives the area of a whole image or a patch, the scale of patches, and what limits them."""
    model, operations = draft.config.model, affordable_operations(draft.config, situation)
    too_short = "a larger size would need a longer time budget"
    if not operations:
        return math.inf, 1.0, ""
    if runs_once:
        cost = image_count(situation) * encoding_cost(model.encoder, model.stages)
        least = _AREAS[0] if encoder_named(model.encoder).has_stem else LEAST_LARGE_AREA
        area = max(least, FIRST_VIEW_SHARE * operations / cost)
        scale = math.sqrt(area / math.prod(situation.data.median_size))
    else:
        growth = (operations / training_cost(model) / _REFERENCE_PIXELS) ** (1 / 3)
        area = min(max((_WHOLE_AREA if is_whole else _PATCH_AREA) * growth, _AREAS[0]), _AREAS[1])
        scale = int(math.sqrt(area) / 32) * 32 / _CONTEXT
        too_short = too_short if is_whole else "in a short run, seeing more of each image helps more than detail"
    if is_frozen(model) and encoder_named(model.encoder).has_stem:
        most = _FROZEN_AREA, _FROZEN_SCALE
    elif is_frozen(model) and not model.max_latency:
        most = _LARGE_ENCODERS_AREA, math.sqrt(_LARGE_ENCODERS_AREA / math.prod(situation.data.median_size))
    else:
        most = area, scale
    if area > most[0] if is_whole else scale > most[1]:
        return min(area, most[0]), min(scale, most[1]), "a larger size would gain little, and slow every prediction"
    return area, scale, too_short


def _choose_size(draft: Draft, data: Description, stored: Size, area: float, limit: str, live: Geometry | None) -> None:
    size = size_with_area(data, area) if area < 0.8 * math.prod(stored) else stored
    if live and live.mode == "resize" and _ALIKE**-2 < math.prod(live.size) / math.prod(size) < _ALIKE**2:
        draft.choose("as for the live model, so that only new images are encoded", {"model.input_size": live.size})
    kept = kept_iou(data, math.sqrt(math.prod(size) / math.prod(data.median_size)))
    limit = "a larger size would add little" if size == stored else limit
    draft.choose(
        f"whole images are resized to this, at which the masks keep an mIoU of {kept:.2f}; {limit}",
        {"model.input_size": size},
    )


def _choose_scale(draft: Draft, data: Description, scale: float, limit: str, live: Geometry | None) -> None:
    scale, (name, width) = math.ceil(100 * scale - 1e-6) / 100, data.thin_class
    if live and live.mode == "tiles" and 1 / _ALIKE < live.scale / scale < _ALIKE:
        draft.choose("as for the live model, so that only new images are encoded", {"model.scale": live.scale})
    if scale == 1:
        draft.choose("images keep their full resolution", {"model.scale": scale})
    kept = f"the masks keep an mIoU of {kept_iou(data, scale):.2f}, and {name} is {width * scale:.1f} pixels wide"
    draft.choose("; ".join(filter(None, [f"images are shrunk, and {kept}", limit])), {"model.scale": scale})


def _choose_object_scale(draft: Draft, diameters: tuple[float, float, float], scale: float, limit: str) -> None:
    small, _, large = diameters
    reason = f"most objects are {small:.0f} to {large:.0f} pixels across"
    reason += f", and the network sees the small ones at {small * scale:.0f}"
    draft.choose("; ".join(filter(None, [reason, limit])), {"model.scale": round(scale, 2)})


def _choose_patches(draft: Draft, data: Description, side: int, runs_once: bool) -> None:
    model = draft.config.model
    assert model.scale
    most = WINDOW if runs_once else side
    most = min(most, model.tile_size or most)
    patch = tuple(min(most, max(32, math.ceil(side * model.scale / 32) * 32)) for side in data.median_size)
    if has_small_slices(data):  # padding would be most of the work
        patch = tuple(min(most, max(16, int(side * model.scale) // 8 * 8)) for side in data.median_size)
    patch = draft.config.train.augment.crop or patch
    cause = why_patches(data) or "your settings ask for that"
    draft.choose(f"training sees patches cut from the images, because {cause}", {"model.patch_size": patch})
    longest = math.ceil(max(draft.config.model.patch_size or patch) / 32) * 32
    if model.normalisation in ("group", "instance"):
        reason = f"{model.normalisation} normalisation needs tiles of about the size that it was trained on"
        draft.choose(reason, {"model.tile_size": max(96, longest)})
    tile = TILE
    if model.has_encoder and encoder_named(model.encoder).largest_side:
        if not runs_once:
            reason = f"{model.encoder} needs tiles of about the size that it was trained on"
            draft.choose(reason, {"model.tile_size": max(96, longest)})
        tile = _TRANSFORMER_TILE
    draft.choose("an image larger than this is predicted in overlapping tiles", {"model.tile_size": max(tile, longest)})


def _require_reach(model: ModelConfig) -> None:
    largest = encoder_named(model.encoder).largest_side if model.has_encoder else None
    key, side = ("input_size", max(model.input_size)) if model.input_size else ("tile_size", model.tile_size or 0)
    if largest and side > largest:
        raise InputError(
            f"model.{key} has a side of {side} pixels, and {model.encoder} takes at most {largest}.\n"
            "Make it smaller, or leave it out."
        )


def geometry_of(model: ModelConfig) -> Geometry:
    """Gives the geometry of a planned model."""
    if model.input_size:
        return Geometry(height=model.input_size[0], width=model.input_size[1])
    assert model.tile_size and model.scale
    overlap = min(192, model.tile_size // 96 * 32)
    # Full resolution is never resampled.
    multiple = 1 if model.scale == 1 else min(coarsest_stride(model), TILE_ALIGNMENT)
    size = {"height": model.tile_size, "width": model.tile_size}
    return Geometry(mode="tiles", **size, scale=model.scale, overlap=overlap, multiple=multiple)
