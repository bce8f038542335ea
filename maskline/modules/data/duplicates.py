"""Finds pictures in different splits that are nearly the same, and so flatter the scores.

Two pictures must agree in their composition, and also in fine detail that the rest of the set doesn't share.
Composition alone would match any two photos of a retina, or of round parts on a dark table.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from maskline.modules.data.facts import THUMBNAIL_SIDE

# Cosine similarities.
_SAME_COMPOSITION = 0.9
_SAME_OWN_DETAIL = 0.4
_SAME_DETAIL = 0.9  # enough by itself: where most of a set is one scene, all of that scene's detail is shared

_BLACK, _ROUNDING = 6, 3  # in a thumbnail's 255 levels
_FEWEST_FOR_USUAL = 8  # among fewer pictures, a few duplicates would themselves be what is usual
_BLOCK = 512


def near_duplicates(some: Sequence[bytes], others: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    """For each thumbnail in `some` that has one, the position of its closest look-alike in `others`."""
    if not some or not others:
        return
    usual = _usual_detail([*some, *others])
    compositions = [_composition(_pixels(others[at : at + _BLOCK])) for at in range(0, len(others), _BLOCK)]
    for start in range(0, len(some), _BLOCK):
        block = _pixels(some[start : start + _BLOCK])
        composition = _composition(block)
        best, partners = np.full(len(block), _SAME_COMPOSITION), np.full(len(block), -1)
        for offset, theirs in zip(range(0, len(others), _BLOCK), compositions, strict=True):
            likeness = composition @ theirs.T  # [block, others]
            alike = likeness > best[:, None]
            rows, columns = np.flatnonzero(alike.any(axis=1)), np.flatnonzero(alike.any(axis=0))
            if len(rows):
                candidates = _pixels([others[offset + column] for column in columns])
                likeness = likeness[np.ix_(rows, columns)] * _share_detail(block[rows], candidates, usual)
                closer = likeness.max(axis=1) > best[rows]
                best[rows[closer]] = likeness.max(axis=1)[closer]
                partners[rows[closer]] = offset + columns[likeness.argmax(axis=1)[closer]]
        yield from ((start + int(at), int(partners[at])) for at in np.flatnonzero(partners >= 0))


def _pixels(thumbnails: Sequence[bytes]) -> np.ndarray:  # -> [pictures, side, side]
    return np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE).astype(np.float32)


def _composition(pixels: np.ndarray) -> np.ndarray:  # -> [pictures, features]
    """Gradients at half the size, so that exposure and the lighting that all pictures share count for little."""
    small = pixels[:, ::2, ::2] + pixels[:, 1::2, ::2] + pixels[:, ::2, 1::2] + pixels[:, 1::2, 1::2]
    slopes = np.concatenate([np.diff(small, axis=axis).reshape(len(small), -1) for axis in (1, 2)], axis=1)
    return _unit(np.sign(slopes) * np.sqrt(np.abs(slopes)))  # or one strong edge would decide


def _detail(pixels: np.ndarray) -> np.ndarray:  # -> [pictures, side - 2, side - 2]
    """The Laplacian, which smooth shading doesn't reach."""
    neighbours = pixels[:, 2:, 1:-1] + pixels[:, :-2, 1:-1] + pixels[:, 1:-1, 2:] + pixels[:, 1:-1, :-2]
    laplacian = 4 * pixels[:, 1:-1, 1:-1] - neighbours
    return np.sign(laplacian) * np.sqrt(np.maximum(np.abs(laplacian) - _ROUNDING, 0))


def _usual_detail(thumbnails: Sequence[bytes]) -> np.ndarray:  # -> [side - 2, side - 2]
    """What the camera or the fixture puts in most pictures."""
    details = _detail(_pixels(thumbnails[:: 1 + len(thumbnails) // _BLOCK]))
    return np.median(details, axis=0) if len(details) >= _FEWEST_FOR_USUAL else np.zeros_like(details[0])


def _share_detail(some: np.ndarray, others: np.ndarray, usual: np.ndarray) -> np.ndarray:  # -> [some, others] bool
    (first, first_lit), (second, second_lit) = ((_detail(side), _away_from_black(side)) for side in (some, others))
    whole = _unit(first * first_lit) @ _unit(second * second_lit).T
    own = _unit((first - usual) * first_lit) @ _unit((second - usual) * second_lit).T
    return (whole > _SAME_DETAIL) | (own > _SAME_OWN_DETAIL)


def _away_from_black(pixels: np.ndarray) -> np.ndarray:  # -> [pictures, side - 2, side - 2] bool
    """Leaves out a black surround and its rim, which differ between cameras but not between subjects."""
    lit = np.pad(pixels > _BLACK, ((0, 0), (1, 1), (1, 1)), constant_values=True)
    for axis in (1, 2):
        lit = np.lib.stride_tricks.sliding_window_view(lit, 5, axis).all(axis=-1)
    # Small things on black, such as cells, leave too little to compare.
    return lit | (lit.mean(axis=(1, 2), keepdims=True) < 0.25)


def _unit(features: np.ndarray) -> np.ndarray:
    features = features.reshape(len(features), -1)
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-6)
