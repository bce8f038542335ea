"""Chooses whole images or patches, and the working resolution."""

import math

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.description import Description
from maskline.modules.planning.network import is_frozen
from maskline.modules.planning.plan import Draft
from maskline.modules.preprocessing.geometry import (
    LEAST_WIDTH,
    TILE_ALIGNMENT,
    Geometry,
    Size,
    size_with_area,
    why_patches,
)

# A run that affords this many pixels works best in windows of these areas. They grow with the cube root of what it
# affords, so most of a larger budget goes into more steps.
_REFERENCE_PIXELS, _WHOLE_AREA, _PATCH_AREA = 1e8, 176.0**2, 136.0**2
# A decoder alone needs fewer steps, and so affords larger patches. But its resolution stops growing: more gains little,
# and every prediction would pay for it.
_FROZEN_GAIN, _FROZEN_WHOLE_AREA, _FROZEN_SCALE = 1.5, 190.0**2, 5 / 8
_FROZEN_REASON = "a larger size would gain little in so short a run, and slow every prediction"
_AREAS = (96 * 96, 512 * 512)
_CONTEXT = 256  # the side of a patch in pixels of the original, and the patch where there is no budget to go by
_TILE = 768


def choose_resolution(draft: Draft, data: Description, stored: Size | float, pixels: float | None) -> None:
    """`pixels` is how many the budget affords, if there is one."""
    patch_area = _PATCH_AREA * (_FROZEN_GAIN if is_frozen(draft.config.model) else 1)
    reference = _WHOLE_AREA if isinstance(stored, tuple) else patch_area
    area = pixels and min(max(reference * (pixels / _REFERENCE_PIXELS) ** (1 / 3), _AREAS[0]), _AREAS[1])
    name, width = data.thin_class
    if isinstance(stored, tuple):
        limit = "a larger size would need a longer time budget"
        if area and area > _FROZEN_WHOLE_AREA and is_frozen(draft.config.model):
            area, limit = _FROZEN_WHOLE_AREA, _FROZEN_REASON
        size = size_with_area(data, area) if area and area < 0.8 * math.prod(stored) else stored
        kept = width * math.sqrt(math.prod(size) / math.prod(data.median_size))
        limit = "a larger size would add little" if size == stored else limit
        draft.choose(
            f"whole images are resized to this, where {name} is {kept:.1f} pixels wide; {limit}",
            {"model.input_size": size},
        )
        return

    side = int(math.sqrt(area) / 32) * 32 if area else _CONTEXT
    side = min(side, draft.config.model.tile_size or side)
    # A short run gains more from context and from seeing more images than from detail.
    scale, limit = side / _CONTEXT, "in a short run, seeing more of each image helps more than detail"
    if area and scale > _FROZEN_SCALE and is_frozen(draft.config.model):
        scale, limit = _FROZEN_SCALE, _FROZEN_REASON
    scale = min(stored, math.ceil(100 * max(LEAST_WIDTH / width, scale)) / 100)
    shrunk = f"images are shrunk, and {name} is still {width * scale:.1f} pixels wide"
    reason = f"{shrunk}; {limit}"
    if scale == stored:
        reason = "images keep their full resolution" if scale == 1 else shrunk
    draft.choose(reason, {"model.scale": scale})
    scale = draft.config.model.scale or scale
    patch = tuple(min(side, max(32, math.ceil(own * scale / 32) * 32)) for own in data.median_size)
    patch = draft.config.train.augment.crop or patch
    cause = why_patches(data) or "your settings ask for that"
    draft.choose(f"training sees patches cut from the images, because {cause}", {"model.patch_size": patch})
    model = draft.config.model
    longest = math.ceil(max(model.patch_size or patch) / 32) * 32
    if model.normalisation in ("group", "instance"):
        reason = f"{model.normalisation} normalisation needs tiles of about the size that it was trained on"
        draft.choose(reason, {"model.tile_size": max(96, longest)})
    draft.choose(
        "an image larger than this is predicted in overlapping tiles", {"model.tile_size": max(_TILE, longest)}
    )


def geometry_of(model: ModelConfig) -> Geometry:
    """Of a planned model."""
    if model.input_size:
        return Geometry(height=model.input_size[0], width=model.input_size[1])
    assert model.tile_size and model.scale
    overlap = min(192, model.tile_size // 96 * 32)
    multiple = 1 if model.scale == 1 else min(model.stride, TILE_ALIGNMENT)  # full resolution is never resampled
    size = {"height": model.tile_size, "width": model.tile_size}
    return Geometry(mode="tiles", **size, scale=model.scale, overlap=overlap, multiple=multiple)
