"""CVAT's own format, "CVAT for images": annotations.xml, with shapes drawn as CVAT's mask export draws them."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import numpy as np

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.polygons import Outlines, Runs, polygon_runs, rectangle, runs_of, turned
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.listed import Listing, Shapes, in_format
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.sources.tree import Tree, split_of
from maskline.modules.errors import InputError
from maskline.modules.text_files import MAX_NESTING, require_within_limit

NAME = "cvat-xml"
RANK = Rank.DRAWN

_AREAS = ("polygon", "box", "ellipse", "mask")
_EXPORT = "In CVAT, export the data again as `CVAT for images 1.1`."


class CvatShapes(Shapes):
    __slots__ = ()

    def measure(self, shape: Any, outlines: Outlines) -> Callable[[], Runs]:
        (kind, attributes), size = shape, (outlines.height, outlines.width)

        def numbers(*keys: str) -> list[float]:
            return [float(attributes[key]) for key in keys]

        if kind == "mask":
            left, top, width, height = map(int, numbers("left", "top", "width", "height"))
            outlines.checked(rectangle(left, top, left + width, top + height))
            return partial(_mask, attributes["rle"], (height, width), size, top, left)
        degrees = float(attributes.get("rotation") or 0)
        if kind == "ellipse":
            x, y, across, down = numbers("cx", "cy", "rx", "ry")
            outlines.checked(rectangle(x - across, y - down, x + across, y + down))
            return partial(_ellipse, (round(x), round(y)), (round(across), round(down)), degrees, size)
        if kind == "box":
            corners = rectangle(*numbers("xtl", "ytl", "xbr", "ybr"))
            points = turned(corners, corners.mean(axis=0), degrees) if degrees else corners
        else:
            points = np.array(attributes["points"].replace(";", ",").split(","), np.float32)  # Datumaro's precision
        return partial(polygon_runs, [outlines.checked(points)], *size)


def _mask(text: str, shape: tuple[int, int], size: tuple[int, int], top: int, left: int) -> Runs:
    """Reads a mask shape. Its runs go along the rows of its own box, and start outside."""
    counts = [int(count) for count in text.split(",")]
    if min(counts) < 0 or sum(counts) != shape[0] * shape[1] or shape[0] * shape[1] > 4 * size[0] * size[1]:
        raise UnreadableError("has a mask whose runs don't add up to its box")
    return runs_of(np.resize([False, True], len(counts)).repeat(counts).reshape(shape), *size, top, left)


def _ellipse(centre: tuple[int, int], radii: tuple[int, int], degrees: float, size: tuple[int, int]) -> Runs:
    import cv2

    reach = max(radii) + 2
    left, top = (max(0, at - reach) for at in centre)
    right, bottom = (min(side, at + reach) for at, side in zip(centre, size[::-1], strict=True))
    patch = np.zeros((max(1, bottom - top), max(1, right - left)), np.uint8)
    cv2.ellipse(patch, (centre[0] - left, centre[1] - top), radii, degrees, 0, 360, (1,), thickness=-1)
    return runs_of(patch, *size, top, left)


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    if not (files := tree.mentioning(tree.named_by(settings.masks or "*", ("xml",)), "<annotations")):
        return None
    listing, declared = Listing(tree, settings, CvatShapes), []
    for file in files:
        path = tree.path(file)
        with in_format(path, "CVAT's format", _EXPORT):
            for element in _top_elements(path):
                if element.tag == "track":
                    raise InputError(f"{path} is in CVAT's format for video, which leaves frames out.\n{_EXPORT}")
                declared += [name.text for name in element.iterfind(".//labels/label/name") if name.text]
                if element.tag == "image":
                    _add_image(tree, file, element, listing)
    return listing.finish(tree.path(files[0]), declared)


def _add_image(tree: Tree, file: str, element: Element, listing: Listing) -> None:
    name, subset = tree.with_ending(element.attrib["name"]), element.get("subset", "default")
    drawn = sorted((child for child in element if child.tag in _AREAS), key=lambda child: int(child.get("z_order", 0)))
    shapes = [(child.attrib["label"], (child.tag, child.attrib)) for child in drawn]
    spellings = (name, f"images/{subset}/{name}")
    if image := listing.locate(file, *spellings, split=split_of(subset), shapes=len(shapes)):
        no_area = [child.tag for child in element if child.tag not in (*_AREAS, "tag")]
        listing.add(file, image, shapes, (element.get("height"), element.get("width")), split_of(subset), no_area)


def _top_elements(path: str) -> Iterator[Element]:
    """Gives the root's children, one at a time, so that a large file is never in memory whole."""
    from defusedxml import DefusedXmlException, ElementTree

    require_within_limit(Path(path))
    depth = 0
    try:
        for event, element in ElementTree.iterparse(path, ("start", "end"), forbid_dtd=True):
            depth += 1 if event == "start" else -1
            if depth > MAX_NESTING:
                raise InputError(f"{path} is nested too deeply: past the limit of {MAX_NESTING} levels.\n{_EXPORT}")
            if event == "end" and depth == 1:
                yield element
                element.clear()
    except DefusedXmlException as error:
        raise InputError(f"{path} declares a document type or entities, which are never loaded.\n{_EXPORT}") from error
    except (ParseError, LookupError) as error:
        raise InputError(f"{path} is not valid XML: {error}.\nIf it was edited, save it as UTF-8. {_EXPORT}") from error
