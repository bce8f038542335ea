"""Pictures of masks, for people."""

import colorsys

import numpy as np
from PIL import Image

from maskline.modules.data.labels.mapping import IGNORE

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_FIRST_COLOURS = ("e69f00", "56b4e9", "009e73", "f0e442", "0072b2", "d55e00", "cc79a7")


def class_colours(classes: int, background: int) -> np.ndarray:  # -> [256, 3]
    wheel = (colorsys.hsv_to_rgb(step * 0.618 % 1, 1 - step % 2 * 0.45, 1 - step % 3 * 0.25) for step in range(classes))
    colours = [list(bytes.fromhex(colour)) for colour in _FIRST_COLOURS] + [
        [round(255 * c) for c in rgb] for rgb in wheel
    ]
    colours.insert(background, [255, 255, 255])
    table = np.full((256, 3), 128, np.uint8)
    table[:classes] = colours[:classes]
    return table


_KINDS = 19  # of colours for objects
OBJECT_COLOURS = class_colours(_KINDS + 1, 0)


def by_object(numbers: np.ndarray) -> np.ndarray:
    """Gives a mask to draw in OBJECT_COLOURS, with the background 0. The colours take turns."""
    return np.where(numbers > 0, (numbers - 1) % _KINDS + 1, 0).astype(np.uint8)


def to_rgb(pixels: np.ndarray) -> np.ndarray:
    """Gives the first three channels, or the first, stretched to 8 bits if they are deeper."""
    visible = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    if visible.dtype != np.uint8:
        low, high = np.percentile(visible, (1, 99))
        visible = np.clip((visible - low) / ((high - low) or 1), 0, 1) * 255
    return np.ascontiguousarray(visible, np.uint8)


def overlay(image: np.ndarray, mask: np.ndarray, colours: np.ndarray, background: int) -> np.ndarray:
    """Draws a mask on its image. The background stays clear, and ignored pixels are hatched."""
    tinted = np.where((mask == background)[..., None], image, 0.35 * image + 0.65 * colours[mask])
    tinted[(mask == IGNORE) & (np.indices(mask.shape).sum(axis=0) % 5 == 0)] = 0
    return tinted.astype(np.uint8)


def thumbnail_overlay(thumbnail: np.ndarray, mask: np.ndarray, colours: np.ndarray, background: int) -> np.ndarray:
    """Draws a mask of any size on a small copy of its image, so that even a hairline shows.

    Regions get a solid rim and a dark outline, and thin ones are drawn wider than they are.
    """
    from scipy import ndimage  # slow to import, and `predict` never needs it

    mask, square = _resized(mask, thumbnail.shape[:2], background), np.ones((3, 3), bool)
    marked = (mask != background) & (mask != IGNORE)
    thin = marked & ~ndimage.binary_opening(marked, square)
    # The tip of a large region is no thin region.
    thin &= ~ndimage.binary_dilation(marked & ~thin, square)
    widened = ndimage.maximum_filter(np.where(thin, mask + 1, 0), 3)  # 0, or a class index plus 1
    mask = np.where((mask == background) & (widened > 0), widened - 1, mask)
    marked = (mask != background) & (mask != IGNORE)

    picture = overlay(thumbnail, mask, colours, background)
    rim = marked & (ndimage.maximum_filter(mask, 3) != ndimage.minimum_filter(mask, 3))
    picture[rim | thin] = colours[mask[rim | thin]]
    picture[ndimage.binary_dilation(marked, square) & (mask == background)] = 0
    return picture


def _resized(mask: np.ndarray, size: tuple[int, ...], background: int) -> np.ndarray:
    """Resizes a mask by the nearest pixel, except that a class is never lost to the background around it."""
    nearest = np.asarray(Image.fromarray(mask).resize((size[1], size[0]), Image.Resampling.NEAREST))
    codes = np.arange(1, 257).astype(np.uint8)  # a class index plus 1; 0 for the background, and for ignored pixels
    codes[background] = 0
    present = codes[mask]
    for axis, length in enumerate(size):
        present = np.maximum.reduceat(present, (np.arange(length) * mask.shape[axis]) // length, axis)
    shrinks = size[0] < mask.shape[0] or size[1] < mask.shape[1]
    return np.where((nearest == background) & (present > 0), present - 1, nearest) if shrinks else nearest
