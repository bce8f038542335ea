"""Finds near-duplicates: pictures of one part or scene, taken again or saved again."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maskline.modules.data.decoding.pair_facts import OUTLINE_SIDE, THUMBNAIL_SIDE

# Cosine similarities.
_SAME_COMPOSITION = 0.9
_SAME_OWN_DETAIL = 0.4
_SAME_DETAIL = 0.9  # enough by itself: where most of a set is one scene, all of that scene's detail is shared

_BLACK, _ROUNDING = 6, 3  # in a thumbnail's 255 levels
_FEWEST_FOR_USUAL = 8  # among fewer pictures, a few duplicates would themselves be what is usual
_BLOCK = 512
_CROWD = (8, 32)  # a fifth of the set, kept between these; more look-alikes than that are not shots of one part
_SAME_OUTLINE = 0.5  # the IoU of the cells that two masks' outlines cross


class Sketch(NamedTuple):
    """All that the search needs of a pair."""

    thumbnail: bytes
    outline: bytes


def duplicate_sets(sketches: Sequence[Sketch]) -> tuple[np.ndarray, int]:
    """Gives each picture a number that it shares with its near-duplicates, and counts those that only look alike.

    Parts in a fixture can all look the same. In such a crowd, two pictures are duplicates only if their masks
    mark the same places too.
    """
    thumbnails = [sketch.thumbnail for sketch in sketches]
    packed = b"".join(sketch.outline.ljust(OUTLINE_SIDE**2 // 8, b"\0") for sketch in sketches)
    outlines = np.unpackbits(np.frombuffer(packed, np.uint8)).reshape(len(sketches), -1)  # [pictures, cells]
    by_look = by_look_and_mask = np.arange(len(sketches))
    for rows, columns, alike in _look_alikes(thumbnails, thumbnails, usual_detail(thumbnails)):
        first, second = outlines[rows].astype(np.float32), outlines[columns].astype(np.float32)
        shared = first @ second.T
        same_marks = shared > _SAME_OUTLINE * (first.sum(1)[:, None] + second.sum(1) - shared)
        by_look = _joined(by_look, rows, columns, alike)
        by_look_and_mask = _joined(by_look_and_mask, rows, columns, alike & same_marks)
    in_crowd = np.bincount(by_look)[by_look] > np.clip(len(sketches) // 5, *_CROWD)
    sets = np.where(in_crowd, by_look_and_mask + len(sketches), by_look)
    return sets, int(np.count_nonzero(in_crowd & (np.bincount(sets)[sets] == 1)))


def _joined(sets: np.ndarray, rows: np.ndarray, columns: np.ndarray, linked: np.ndarray) -> np.ndarray:
    first, second = np.nonzero(linked & (sets[rows, None] != sets[columns]))
    return connected(len(sets), sets[rows[first]], sets[columns[second]])[sets] if len(first) else sets


def connected(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Gives each of `count` nodes the number of its component, where first[i] is linked to second[i]."""
    from scipy import sparse

    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def has_duplicate(some: Sequence[bytes], others: Sequence[bytes], usual: np.ndarray) -> set[int]:
    """Gives the positions in `some` of the thumbnails that have a near-duplicate in `others`.

    Only detail beyond the `usual` counts, so a fixed camera makes no duplicates.
    """
    blocks = _look_alikes(some, others, usual, only_own=bool(usual.any()))
    return {at for rows, _, alike in blocks for at in rows[alike.any(axis=1)].tolist()}


def _look_alikes(
    some: Sequence[bytes], others: Sequence[bytes], usual: np.ndarray, only_own: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields blocks: positions in `some`, positions in `others`, and [some, others] whether each two look alike."""
    compositions = [_composition(_pixels(others[at : at + _BLOCK])) for at in range(0, len(others), _BLOCK)]
    for start in range(0, len(some), _BLOCK):
        block = _pixels(some[start : start + _BLOCK])
        composition = _composition(block)
        for offset in range(0, start + 1 if some is others else len(others), _BLOCK):
            alike = composition @ compositions[offset // _BLOCK].T > _SAME_COMPOSITION  # [block, block]
            if some is others and offset == start:
                np.fill_diagonal(alike, False)
            rows, columns = np.flatnonzero(alike.any(axis=1)), np.flatnonzero(alike.any(axis=0))
            if len(rows):
                candidates = _pixels([others[offset + column] for column in columns])
                same_detail = _share_detail(block[rows], candidates, usual, only_own)
                yield start + rows, offset + columns, alike[np.ix_(rows, columns)] & same_detail


def _pixels(thumbnails: Sequence[bytes]) -> np.ndarray:  # -> [pictures, side, side]
    return np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE).astype(np.float32)


def _composition(pixels: np.ndarray) -> np.ndarray:  # -> [pictures, features]
    """Gradients at half the size, so that exposure and the lighting that all pictures share count for little."""
    small = pixels[:, ::2, ::2] + pixels[:, 1::2, ::2] + pixels[:, ::2, 1::2] + pixels[:, 1::2, 1::2]
    slopes = np.concatenate([np.diff(small, axis=axis).reshape(len(small), -1) for axis in (1, 2)], axis=1)
    return _unit(np.sign(slopes) * np.sqrt(np.abs(slopes)))  # or one strong edge would decide


def _detail(pixels: np.ndarray) -> np.ndarray:  # -> [pictures, side - 2, side - 2]
    """Gives the Laplacian, which smooth shading doesn't reach."""
    neighbours = pixels[:, 2:, 1:-1] + pixels[:, :-2, 1:-1] + pixels[:, 1:-1, 2:] + pixels[:, 1:-1, :-2]
    laplacian = 4 * pixels[:, 1:-1, 1:-1] - neighbours
    return np.sign(laplacian) * np.sqrt(np.maximum(np.abs(laplacian) - _ROUNDING, 0))


def usual_detail(thumbnails: Sequence[bytes]) -> np.ndarray:  # -> [side - 2, side - 2]
    """Finds what the camera or the fixture puts in most pictures."""
    details = _detail(_pixels(thumbnails[:: 1 + len(thumbnails) // _BLOCK]))
    return np.median(details, axis=0) if len(details) >= _FEWEST_FOR_USUAL else np.zeros_like(details[0])


def _share_detail(some: np.ndarray, others: np.ndarray, usual: np.ndarray, only_own: bool) -> np.ndarray:
    """Says which pictures have the same fine detail: [some, others] bool."""
    (first, first_lit), (second, second_lit) = ((_detail(side), _away_from_black(side)) for side in (some, others))
    whole = _unit(first * first_lit) @ _unit(second * second_lit).T
    beyond_usual = _unit((first - usual) * first_lit) @ _unit((second - usual) * second_lit).T
    return ((whole > _SAME_DETAIL) & (not only_own)) | (beyond_usual > _SAME_OWN_DETAIL)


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
