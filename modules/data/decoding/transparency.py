"""What a mask's transparency (alpha) means: nothing, the background, or the whole drawing."""

import numpy as np

from maskline.modules.data.decoding.rasters import UnreadableError

_MOST_LAYERS = 8  # more flat levels are the steps of an enlarged soft edge
_SAVE_OPAQUE = "save it without transparency, in one colour for each class"


def without_alpha(pixels: np.ndarray) -> tuple[np.ndarray, str]:
    """The mask's own channels, and what the user should be told."""
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    one_colour = (colour == colour[0, 0]).all()
    if (alpha == alpha[0, 0]).all() and (alpha[0, 0] > 0 or not one_colour):
        return colour, ""
    visible = alpha > alpha.max() / 2
    layers = _faint_layers(pixels, ~visible[..., 0] & (alpha[..., 0] > opaque / 10))
    if one_colour and len(layers) and alpha.min() == 0:
        raise UnreadableError(f"has areas that differ only in opacity, which may be different classes; {_SAVE_OPAQUE}")
    for layer in layers if alpha.min() == 0 else ():  # with nothing clear, the faintest is the background
        visible |= (pixels == layer).all(axis=2, keepdims=True)
    if one_colour or not (colour * visible).any():
        note = "Some masks are drawn only in their transparency (alpha). Their visible pixels are the foreground."
        return (visible * opaque).astype(alpha.dtype), note
    if (visible & ~colour.any(axis=2, keepdims=True)).any() and not visible.all():
        raise UnreadableError(
            f"has both black and transparent areas, and either could be the background; {_SAVE_OPAQUE}"
        )
    return colour * visible, "Transparent mask pixels are read as 0."


def _faint_layers(pixels: np.ndarray, faint: np.ndarray) -> np.ndarray:  # -> [layers, channels]
    """Faint values that fill areas, as a translucent layer does and a soft edge does not."""
    rows, columns = np.nonzero(faint[:-1, :-1])
    own = pixels[rows, columns]
    flat = np.all([(pixels[rows + down, columns + right] == own).all(1) for down, right in ((0, 1), (1, 0), (1, 1))], 0)
    values, counts = np.unique(own[flat], axis=0, return_counts=True)
    return values[(counts >= 8) & (4 * flat.sum() > len(own)) & (len(values) <= _MOST_LAYERS)]
