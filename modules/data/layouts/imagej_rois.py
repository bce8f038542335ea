"""ImageJ's ROI Manager: a zip of outlines for each image, named as the image is, such as a.zip or a_RoiSet.zip."""

import posixpath
import struct
import zipfile
import zlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import Annotation, RawMask
from maskline.modules.data.decoding.polygons import (
    Outlines,
    Runs,
    ellipse,
    painted,
    polygon_runs,
    rectangle,
    smaller_on_top,
)
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.layouts import Rank
from maskline.modules.data.limits import MAX_ROI_BYTES
from maskline.modules.data.pairing.by_name import make_pair, pair_files
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, TableEntry
from maskline.modules.data.sources.tree import Tree, fold, lies_in, split_of, stem

NAME = "imagej-rois"
RANK = Rank.DRAWN

_ROIS_NAME = r"^(?:roi(?:s|set)?[-_ ])?(.*?)(?:\.tiff?)?(?:[-_. ]+roi(?:s|set)?)?\.(?:zip|roi)$"
_TABLE = ClassTable("the layout", (TableEntry("background", 0), TableEntry("foreground", 1)), shapes=True)
_DAMAGE = (OSError, ValueError, TypeError, RuntimeError, EOFError, struct.error, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True, slots=True)
class Rois(Annotation):
    path: str

    def read(self, height: int, width: int) -> RawMask:
        from roifile import ImagejRoi

        outlines = Outlines(height, width)
        try:
            rois = [_rings(ImagejRoi.frombytes(content)) for content in self._contents()]
        except _DAMAGE as error:
            raise UnreadableError(f"can't be read as ImageJ's ROIs ({error})") from error
        checked = [list(map(outlines.checked, rings)) for rings in rois]
        return painted(smaller_on_top((1, _inside(rings, height, width)) for rings in checked), height, width)

    def _contents(self) -> list[bytes]:
        if not zipfile.is_zipfile(self.path):
            _require_size(Path(self.path).stat().st_size)
            return [Path(self.path).read_bytes()]
        with zipfile.ZipFile(self.path) as archive:
            _require_size(sum(entry.file_size for entry in _rois_in(archive)))
            return list(map(archive.read, _rois_in(archive)))

    def count(self) -> int:
        with suppress(*_DAMAGE), zipfile.ZipFile(self.path) as archive:
            return len(_rois_in(archive))
        return 1


def _rois_in(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [
        entry
        for entry in archive.infolist()
        if fold(entry.filename).endswith(".roi") and "__MACOSX" not in entry.filename
    ]


def _require_size(size: int) -> None:
    if size > MAX_ROI_BYTES:
        raise UnreadableError(f"has {size:,} bytes of ROIs, past the limit of {MAX_ROI_BYTES:,}")


def _rings(roi: Any) -> list[np.ndarray]:
    kind = roi.roitype.name.lower()
    if roi.composite or kind in ("polygon", "freehand", "traced"):
        return roi.coordinates(multi=True)
    corners = rectangle(roi.left, roi.top, roi.right, roi.bottom)
    if kind == "rect" and roi.subtype.name not in ("TEXT", "IMAGE"):
        return [corners]
    if kind == "oval":
        return [ellipse(corners.mean(0), np.ptp(corners, axis=0) / 2)]
    raise UnreadableError(f"has the ROI {roi.name!r}, a line, a point or a text, which encloses nothing; delete it")


def _inside(rings: list[np.ndarray], height: int, width: int) -> Runs:
    """Gives what lies in an odd number of the rings, so that an inner ring is a hole."""
    return np.sort(np.concatenate([polygon_runs([ring], height, width) for ring in rings]), axis=None).reshape(-1, 2)


def _holds_rois(path: str) -> bool:
    with suppress(*_DAMAGE), zipfile.ZipFile(path) as archive:
        return bool(_rois_in(archive))
    return fold(path).endswith(".roi")


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    files = tree.named_by(settings.masks or "*", ("zip", "roi"))
    if not any(_holds_rois(tree.path(file)) for file in files[:20]):
        return None
    beside = tree.images.keys() & map(posixpath.dirname, files)

    def place(file: str) -> str | None:
        """Files pair within their folder if it has both kinds, and otherwise within their split."""
        folder = posixpath.dirname(file)
        return f"/{folder}" if folder in beside else split_of(folder)

    images, rois = (defaultdict[str | None, list[str]](list) for _ in range(2))
    found = Discovery([], _TABLE)
    for image in tree.images_in(""):
        images[place(image)] += [image] * (not settings.images or lies_in(posixpath.dirname(image), settings.images))
    for file in files:
        rois[place(file)].append(file)
    settings = settings.model_copy(update={"mask_pattern": settings.mask_pattern or _ROIS_NAME})
    for key in dict.fromkeys([*images, *rois]):
        if len(images[key]) == len(rois[key]) == 1 and fold(stem(rois[key][0])) == "roiset":  # as ImageJ names it
            found.pairs.append(make_pair(tree, images[key][0], Rois(tree.path(rois[key][0]))))
        else:
            pair_files(tree, images[key], rois[key], settings, found, Rois)
    return found
