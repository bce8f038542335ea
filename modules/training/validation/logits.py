"""Keeps validation's logits for tuning, image by image. Large images are predicted in pieces, which are joined here."""

from collections.abc import Sequence

import numpy as np

from maskline.modules.data.labels.mapping import IGNORE

Prediction = tuple[np.ndarray, np.ndarray]  # logits [height, width, classes], and the truth [height, width]
Seen = list[Prediction]  # one for each image

KEPT_LOGITS = 100_000_000  # in float16
_SHARED_AMONG = 20  # images at least, where there are as many: a few huge ones must not use up the limit


class ValidationLogits:
    """Of an image that is larger than its share, the first pieces are kept, and the first to show each other class."""

    def __init__(self, images: int, limit: int = KEPT_LOGITS) -> None:
        self._left, self._share = limit, limit / min(images, _SHARED_AMONG)
        self._images: list[tuple[Sequence[int], list[Prediction]]] = []  # the grid of each, and its kept pieces
        self._kept, self._classes = 0, np.zeros(IGNORE, bool)  # of the latest image

    def add(self, logits: np.ndarray, truth: np.ndarray, place: Sequence[int]) -> None:
        """`place` is the piece's number in reading order, and its image's rows and columns of pieces."""
        if self._left <= 0:
            return
        if place[0] == 0 or not self._images:
            self._images.append((place[1:], []))
            self._kept, self._classes = 0, np.zeros(IGNORE, bool)
        classes = np.bincount(truth.ravel(), minlength=IGNORE)[:IGNORE] > 0
        if self._kept < self._share or (classes & ~self._classes).any():
            self._images[-1][1].append((logits, truth.astype(np.uint8)))
            self._kept += logits.size
            self._left -= logits.size
            self._classes |= classes

    def take(self) -> Seen:
        """Gives up the pieces as it joins them, so that the logits are not held twice."""
        seen = []
        while self._images:
            (rows, columns), pieces = self._images.pop(0)
            seen.append(joined(pieces, columns) if len(pieces) == rows * columns else _stacked(pieces))
        return seen


def joined(pieces: list[Prediction], columns: int) -> Prediction:
    rows = [pieces[start : start + columns] for start in range(0, len(pieces), columns)]
    return (
        np.block([[[logits] for logits, _ in row] for row in rows]),
        np.block([[truth for _, truth in row] for row in rows]),
    )


def _stacked(pieces: list[Prediction]) -> Prediction:
    """Pieces that may not be neighbours, with a line of ignored pixels between them."""
    width = max(truth.shape[1] for _, truth in pieces)
    margins = [((0, 1), (0, width - truth.shape[1])) for _, truth in pieces]
    padded = [
        (np.pad(logits, (*margin, (0, 0))), np.pad(truth, margin, constant_values=IGNORE))
        for (logits, truth), margin in zip(pieces, margins, strict=True)
    ]
    return joined(padded, columns=1)
