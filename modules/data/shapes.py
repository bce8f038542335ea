"""How thick each class's regions are, in counts that add up over masks."""

import numpy as np
from PIL import Image

from maskline.modules.data.description import ClassShape

_BINS_AN_OCTAVE, _BINS = 4, 56


def thickness_counts(mask: np.ndarray, classes: int) -> np.ndarray:  # -> [classes, bins], a 1 for each class there
    """Thickness is twice the area over the outline: a line's width, or half a square's side."""
    outline = np.zeros(256, np.int64)
    for before, after in ((mask[:-1], mask[1:]), (mask[:, :-1], mask[:, 1:])):
        differ = before != after
        outline += np.bincount(np.concatenate([before[differ], after[differ]]), minlength=256)
    area = np.array(Image.fromarray(mask).histogram())  # several times as quick as bincount
    present = np.flatnonzero(area[:classes])
    thickness = np.clip(2 * area[present] / np.maximum(outline[present], 1), 1, min(mask.shape))
    counts = np.zeros((classes, _BINS), np.int32)
    counts[present, np.minimum(np.round(_BINS_AN_OCTAVE * np.log2(thickness)).astype(int), _BINS - 1)] = 1
    return counts


def class_shapes(counts: np.ndarray, votes: np.ndarray) -> tuple[ClassShape, ...]:
    """`votes` is [rows, columns, classes]: how often each class lies at each place in the image."""

    def quantile(row: np.ndarray, share: float) -> float:
        return round(2 ** (int(np.searchsorted(np.cumsum(row), share * row.sum())) / _BINS_AN_OCTAVE), 1)

    half, whole = len(votes) // 2, votes.sum((0, 1)) + 2  # so that a class with no votes lies in the middle
    top, left = ((part.sum((0, 1)) + 1) / whole for part in (votes[:half], votes[:, :half]))
    return tuple(
        ClassShape(
            images=int(row.sum()),
            thin=quantile(row, 0.2),
            thick=quantile(row, 0.8),
            top_share=round(float(top[index]), 3),
            left_share=round(float(left[index]), 3),
        )
        for index, row in enumerate(counts)
    )
