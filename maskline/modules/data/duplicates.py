"""Finds pictures in different splits that are nearly the same, and so flatter the scores."""

from collections.abc import Iterator, Sequence

import numpy as np

from maskline.modules.data.facts import THUMBNAIL_SIDE

SIMILARITY = 0.9
_BLOCK = 512


def _signatures(thumbnails: Sequence[bytes]) -> np.ndarray:  # -> [pictures, features], of unit length
    """Gradients, so that exposure and the lighting that all pictures of a line share count for little."""
    small = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    slopes = [np.diff(small.astype(np.float32), axis=axis).reshape(len(small), -1) for axis in (1, 2)]
    features = np.concatenate(slopes, axis=1)
    features = np.sign(features) * np.sqrt(np.abs(features))  # or one strong edge would decide
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-6)


def near_duplicates(some: Sequence[bytes], others: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    """For each thumbnail in `some` that has one, the position of its closest look-alike in `others`."""
    for start in range(0, len(some), _BLOCK):
        block = _signatures(some[start : start + _BLOCK])
        best, partners = np.full(len(block), SIMILARITY), np.full(len(block), -1)
        for offset in range(0, len(others), _BLOCK):
            likeness = block @ _signatures(others[offset : offset + _BLOCK]).T
            closer = likeness.max(axis=1) > best
            best[closer], partners[closer] = (
                likeness.max(axis=1)[closer],
                offset + likeness.argmax(axis=1)[closer],
            )
        yield from ((start + int(at), int(partners[at])) for at in np.flatnonzero(partners >= 0))
