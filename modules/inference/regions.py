"""Measures the 8-connected regions of a mask that comes in bands, and joins them across the seams."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from maskline.modules.exports.card import Card

# What is known of a region, or of a part of one, and how parts combine.
_COMBINED: dict[str, np.ufunc] = {
    "index": np.maximum,
    "area": np.add,
    "left": np.minimum,
    "top": np.minimum,
    "right": np.maximum,
    "bottom": np.maximum,
    "confidence": np.add,
}
Table = dict[str, np.ndarray]


def _combined(parts: Table, owners: np.ndarray) -> Table:
    order = np.argsort(owners, kind="stable")
    firsts = np.flatnonzero(np.diff(owners[order], prepend=-1))
    return {name: _COMBINED[name].reduceat(values[order], firsts) for name, values in parts.items()}


class RegionTracker:
    def __init__(self, card: Card) -> None:
        self._least = np.array([card.min_region.get(name, 0) for name in card.class_names])
        self._background, self._rows = card.background, 0
        self._parts: list[Table] = []  # by band
        self._firsts = [0]  # the number of each band's first part
        self._joins = [np.zeros((2, 0), np.int64)]
        self._edge: tuple[np.ndarray, np.ndarray] | None = None  # the last row's classes and parts

    def add(self, mask: np.ndarray, confidence: np.ndarray | None) -> None:
        found = LabelledRegions(mask)
        rows, columns = np.divmod(found.starts, mask.shape[1])
        runs = {"index": mask[rows, columns], "area": found.lengths}
        if confidence is not None:
            runs |= {"left": columns, "top": self._rows + rows}
            runs |= {"right": columns + found.lengths, "bottom": self._rows + rows + 1}
            runs["confidence"] = np.add.reduceat(confidence.ravel(), found.starts, dtype=np.float64)

        def edge(row: int) -> tuple[np.ndarray, np.ndarray]:
            return mask[row], self._firsts[-1] + np.repeat(found.region_of_run[rows == row], found.lengths[rows == row])

        if self._edge:
            self._join(self._edge, edge(0))
        self._edge = edge(len(mask) - 1)
        self._parts.append(_combined(runs, found.region_of_run))
        self._firsts.append(self._firsts[-1] + len(found.areas))
        self._rows += len(mask)

    def _join(self, above: tuple[np.ndarray, np.ndarray], below: tuple[np.ndarray, np.ndarray]) -> None:
        everywhere, not_first, not_last = slice(None), slice(1, None), slice(None, -1)
        for upper, lower in ((everywhere, everywhere), (not_first, not_last), (not_last, not_first)):
            same = above[0][upper] == below[0][lower]
            pairs = np.stack([above[1][upper][same], below[1][lower][same]])
            self._joins.append(pairs[:, np.diff(pairs, prepend=-1).any(0)])

    @cached_property
    def _whole(self) -> tuple[Table, np.ndarray, np.ndarray]:
        """The regions, whether each is too small, and the region of each part."""
        count, joins = self._firsts[-1], np.concatenate(self._joins, 1)
        graph = sparse.coo_matrix((np.ones(joins.shape[1], bool), tuple(joins)), (count, count))
        owners = csgraph.connected_components(graph, directed=False)[1]
        regions = _combined({key: np.concatenate([own[key] for own in self._parts]) for key in self._parts[0]}, owners)
        return regions, regions["area"] < self._least[regions["index"]], owners

    def without_small_regions(self, band: int, mask: np.ndarray) -> np.ndarray:
        _, small, owners = self._whole
        small = small[owners[self._firsts[band] : self._firsts[band + 1]]]
        if not small.any():
            return mask
        found = LabelledRegions(mask)
        classes = np.where(small, np.uint8(self._background), found.classes)
        return np.repeat(classes[found.region_of_run], found.lengths).reshape(mask.shape)

    def kept(self) -> list[tuple]:
        """The foreground's regions, the largest first: index, area, left, top, right, bottom and mean confidence."""
        regions, small, _ = self._whole
        regions = regions | {"confidence": regions["confidence"] / regions["area"]}
        order = np.lexsort((regions["left"], regions["top"], -regions["area"]))
        order = order[~small[order] & (regions["index"][order] != self._background)]
        return list(zip(*(regions[name][order].tolist() for name in _COMBINED), strict=True))


class LabelledRegions:
    """The regions of all classes at once. It joins runs of equal pixels, which is ten times as quick as labelling."""

    def __init__(self, mask: np.ndarray) -> None:
        self._line, width = mask.ravel(), mask.shape[1]
        begins = np.concatenate([[True], self._line[1:] != self._line[:-1]])
        begins[::width] = True
        self.starts = starts = np.flatnonzero(begins)
        # Where two runs touch, the one that starts later has the other above or below its start, or just before.
        places = starts[:, None] + np.array([-width, width, -width - 1, width - 1])  # [runs, 4]
        inside = (places >= 0) & (places < mask.size)
        inside[starts % width == 0, 2:] = False
        runs, sides = np.nonzero(inside & (self._line.take(places, mode="clip") == self._line[starts, None]))
        others = np.searchsorted(starts, places[runs, sides], "right") - 1
        joins = sparse.coo_matrix((np.ones(len(runs), bool), (runs, others)), (len(starts),) * 2)
        count, self.region_of_run = csgraph.connected_components(joins, directed=False)
        self.lengths = np.diff(starts, append=mask.size)
        self.areas = np.bincount(self.region_of_run, self.lengths)  # [regions]
        self.classes = np.zeros(count, mask.dtype)
        self.classes[self.region_of_run] = self._line[starts]

    def hits_by_run(self, predicted: np.ndarray) -> np.ndarray:  # class indices -> [runs] pixels
        return np.add.reduceat(predicted.ravel() == self._line, self.starts, dtype=np.int32)

    def hits(self, predicted: np.ndarray) -> np.ndarray:  # class indices -> [regions] pixels
        return np.bincount(self.region_of_run, self.hits_by_run(predicted))
