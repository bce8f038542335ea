"""Pictures of masks, for people."""

import colorsys

import numpy as np

from maskline.modules.data.labels import IGNORE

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


def to_rgb(pixels: np.ndarray) -> np.ndarray:
    """The first three channels, or the first, stretched to 8 bits if they are deeper."""
    visible = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    if visible.dtype != np.uint8:
        low, high = np.percentile(visible, (1, 99))
        visible = np.clip((visible - low) / ((high - low) or 1), 0, 1) * 255
    return np.ascontiguousarray(visible, np.uint8)


def overlay(image: np.ndarray, mask: np.ndarray, colours: np.ndarray, background: int) -> np.ndarray:
    """The background stays clear, and ignored pixels are hatched."""
    tinted = np.where((mask == background)[..., None], image, 0.35 * image + 0.65 * colours[mask])
    tinted[(mask == IGNORE) & (np.indices(mask.shape).sum(axis=0) % 5 == 0)] = 0
    return tinted.astype(np.uint8)
