"""How thick each class's regions are, and how well they survive shrinking, in counts that add up over masks."""

import numpy as np
from PIL import Image

from maskline.modules.data.description import SCALES, ClassShape

_BINS_AN_OCTAVE, _BINS = 4, 56
_MOSTLY = 0.6
_MOST_PIXELS = 2**20  # that are looked at in one mask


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


def shrinking_counts(mask: np.ndarray, classes: int) -> np.ndarray:  # -> [classes, scales, 2]
    """Each class's intersection and union with the same mask, shrunk to each of SCALES and enlarged again."""
    step = 2 * (mask.size // (2 * _MOST_PIXELS)) + 1  # odd, so that the rows meet each scale's grid in every phase
    rows, counts = np.arange(0, len(mask), step), np.zeros((256, len(SCALES), 2), np.int64)
    own = mask[rows]
    area = np.array(Image.fromarray(own).histogram())
    for at, scale in enumerate(SCALES):
        restored = mask[_there_and_back(len(mask), scale)[rows]].take(_there_and_back(mask.shape[1], scale), 1)
        differ = restored != own
        lost, gained = (np.bincount(values[differ], minlength=256) for values in (own, restored))
        counts[:, at] = np.stack([area - lost, area + gained], 1)
    return step * counts[:classes]


def looks_inverted(foreground: np.ndarray) -> np.ndarray:
    """From each mask's share of foreground: those that are mostly foreground, in a set where that is little."""
    usual, large = np.quantile(foreground, [0.5, 0.9])
    return ((foreground > _MOSTLY) & (large < _MOSTLY / 2)) | ((foreground > 0.9) & (usual < 0.1))


def _there_and_back(side: int, scale: float) -> np.ndarray:
    """For each pixel along a side, the one whose value it gets."""
    small = max(1, round(side * scale))
    return ((((np.arange(side) + 0.5) * small / side).astype(int) + 0.5) * side / small).astype(int)


def class_shapes(counts: np.ndarray, votes: np.ndarray, shrinking: np.ndarray) -> tuple[ClassShape, ...]:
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
            kept=tuple(round(float(shared / max(1, union)), 3) for shared, union in shrinking[index]),
        )
        for index, row in enumerate(counts)
    )
