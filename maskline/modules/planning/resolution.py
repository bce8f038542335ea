"""Chooses whole images or patches, and the working resolution."""

import math

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.description import Description
from maskline.modules.planning.draft import Draft
from maskline.modules.preprocessing.geometry import LEAST_WIDTH, Geometry, Size, size_with_area, why_patches

# A run that affords this many pixels works best in windows of this area. Both the area and the number of
# samples grow with the square root of what it affords.
_REFERENCE_PIXELS, _REFERENCE_AREA = 1e8, 160 * 160
_AREAS = (96 * 96, 512 * 512)
_DEFAULT_PATCH = 256  # with no budget to go by
_TILE = 768


def choose_resolution(draft: Draft, data: Description, stored: Size | float, pixels: float | None) -> None:
    """`pixels` is how many the budget affords, if there is one."""
    area = pixels and min(max(_REFERENCE_AREA * math.sqrt(pixels / _REFERENCE_PIXELS), _AREAS[0]), _AREAS[1])
    name, width = data.thinnest
    if isinstance(stored, tuple):
        size = size_with_area(data, area) if area and area < 0.8 * math.prod(stored) else stored
        kept = width * math.sqrt(math.prod(size) / math.prod(data.median_size))
        limit = "more would add little" if size == stored else "the budget affords no more"
        draft.choose(f"whole images; {name} stays {kept:.1f} pixels across, and {limit}", {"model.input_size": size})
        return

    side = round(math.sqrt(area) / 32) * 32 if area else _DEFAULT_PATCH
    side = min(side, draft.config.model.tile_size or side)
    # A short run gains more from context and from seeing more images than from detail.
    scale = min(stored, round(max(LEAST_WIDTH / width, side / _DEFAULT_PATCH), 2))
    reason = f"the budget favours context, and {name} stays {width * scale:.1f} pixels across"
    if scale == stored:
        reason = "full resolution" if scale == 1 else f"{name} is still {width * scale:.1f} pixels across"
    draft.choose(reason, {"model.scale": scale})
    scale = draft.config.model.scale or scale
    patch = tuple(min(side, max(32, math.ceil(own * scale / 32) * 32)) for own in data.median_size)
    patch = draft.config.train.augment.crop or patch
    draft.choose(f"patches, as {why_patches(data) or 'the settings ask for them'}", {"model.patch_size": patch})
    model = draft.config.model
    longest = math.ceil(max(model.patch_size or patch) / 32) * 32
    if model.normalisation in ("group", "instance"):
        draft.choose("this normalisation depends on the window's size", {"model.tile_size": max(96, longest)})
    draft.choose(
        "larger images are predicted in tiles that overlap and blend", {"model.tile_size": max(_TILE, longest)}
    )


def geometry_of(model: ModelConfig) -> Geometry:
    """Of a planned model."""
    if model.input_size:
        return Geometry(height=model.input_size[0], width=model.input_size[1])
    assert model.tile_size and model.scale
    overlap = min(192, model.tile_size // 96 * 32)
    return Geometry(mode="tiles", height=model.tile_size, width=model.tile_size, scale=model.scale, overlap=overlap)
