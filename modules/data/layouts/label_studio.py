"""Label Studio's JSON export: a task for each image, with polygons, ellipses and brush strokes."""

import base64
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import as_mask
from maskline.modules.data.decoding.polygons import Outlines, Runs, ellipse, polygon_runs, runs_of
from maskline.modules.data.decoding.rasters import UnreadableError, decode_raster
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.listed import Listing, Shape, Shapes, in_format, require_size
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.problems import Authority, Claim, Question
from maskline.modules.data.sources.tree import Tree, is_image
from maskline.modules.errors import InputError, suggestion
from maskline.modules.text_files import read_json

NAME = "label-studio"
RANK = Rank.DRAWN

_AREAS = ("polygon", "ellipse", "brush", "magicwand", "bitmask")
_LABELS = ('"annotations"', '"completions"')
_EXPORT = "In Label Studio, export the project in the format `JSON`, and put that file beside the images."


class StudioShapes(Shapes):
    __slots__ = ()
    empty_is_stated = True

    def measure(self, shape: Any, outlines: Outlines) -> Callable[[], Runs]:
        height, width = outlines.height, outlines.width
        percent = np.array([width, height]) / 100
        if "rle" in shape:
            return partial(_brush, shape["rle"], height, width)
        if "imageDataURL" in shape:
            return partial(_bitmask, shape["imageDataURL"], height, width)
        if "points" in shape:
            points = np.array(shape["points"], float) * percent
        else:
            radii = percent * (shape["radiusX"], shape["radiusY"])
            points = ellipse(percent * (shape["x"], shape["y"]), radii, shape.get("rotation") or 0)
        return partial(polygon_runs, [outlines.checked(points)], height, width)


def _brush(code: list[int], height: int, width: int) -> Runs:
    """Decodes a brush: a stream of bits that holds an RGBA picture as runs, each of one repeated word or of several
    words."""
    data, at = bytes(code), 0

    def take(bits: int) -> int:
        nonlocal at
        start, at = at, at + bits
        if at > 8 * len(data):
            raise UnreadableError("has a brush stroke that is cut short")
        return int.from_bytes(data[start // 8 : (at + 7) // 8], "big") >> (-at % 8) & ((1 << bits) - 1)

    total, word_bits = take(32), take(5) + 1
    if total != 4 * height * width or word_bits > 8:
        raise UnreadableError(f"has a brush stroke that does not fit its {width}x{height} image")
    length_bits, words, done = [take(4) + 1 for _ in range(4)], np.zeros(total, np.uint8), 0
    while done < total:
        repeated, length = take(1), take(length_bits[take(2)]) + 1
        words[done : done + length] = take(word_bits) if repeated else [take(word_bits) for _ in range(length)]
        done += length
    alpha = words[3::4].reshape(height, width)
    return runs_of(alpha > alpha.max() / 2, height, width)


def _bitmask(address: str, height: int, width: int) -> Runs:
    values = as_mask(decode_raster(base64.b64decode(address.partition(",")[2]))).values
    require_size((len(values), values.shape[1]), height, width)
    return runs_of(values, height, width)


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    candidates = tree.named_by(settings.masks or "*", ("json",))
    files = [f for f in tree.mentioning(candidates, '"data"', '"result"') if _has_tasks(tree, f)]
    if not files:
        lesser = tree.matching(r"task-\d+-annotation-\d+-by-[^/]+") or tree.mentioning(candidates, '"annotation_id"')
        if lesser:
            raise InputError(f"{tree.path(lesser[0])} is from an export of Label Studio that is not read.\n{_EXPORT}")
        return None
    # Not the tasks that were imported, where they lie beside their export.
    exports = [file for file in files if _has_tasks(tree, file, _LABELS)] or files
    listing = Listing(tree, settings, StudioShapes)
    listing.found.left_out |= {tree.path(file): "its tasks have no labels" for file in files if file not in exports}
    for file in exports:
        content = read_json(Path(tree.path(file)))
        with in_format(tree.path(file), "Label Studio's format", _EXPORT):
            tasks = content if isinstance(content, list) else [content]
            annotator = _annotator(tasks, settings, tree.path(file), listing.found)
            for task in tasks:
                _add_task(file, task, annotator, listing)
    return listing.finish(tree.path(exports[0]))


def _has_tasks(tree: Tree, file: str, keys: tuple[str, ...] = (*_LABELS, '"predictions"')) -> bool:
    return any(tree.mentioning([file], key) for key in keys)


def _finished(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Lists the finished annotations, oldest first. Skipped tasks, drafts and a model's predictions are no labels."""
    done = [
        annotation
        for annotation in task.get("annotations") or task.get("completions") or ()
        if not annotation.get("was_cancelled")
    ]
    return sorted(done, key=lambda annotation: str(annotation.get("updated_at") or annotation.get("created_at") or ""))


def _author(annotation: dict[str, Any]) -> str:
    author = annotation.get("completed_by")
    return str(author.get("email") or author.get("id") if isinstance(author, dict) else author)


def _preferred(annotations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [annotation for annotation in annotations if annotation.get("ground_truth")] or annotations


def _annotator(tasks: list[dict[str, Any]], settings: LayoutSettings, path: str, found: Discovery) -> str:
    authors = sorted({_author(annotation) for task in tasks for annotation in _finished(task)})
    if settings.annotator not in (None, "latest", *authors):
        raise InputError(
            f"data.annotator is {settings.annotator}, who has no annotation in {path}.\n"
            + suggestion(settings.annotator or "", [*authors, "latest"])
        )
    twice = sum(len(_preferred(_finished(task))) > 1 for task in tasks)
    question = Question(
        f"In {path}, {twice:,} of the tasks have more than one annotation, and none is marked as the ground truth.",
        {"For the latest of each task": "data.annotator=latest"}
        | {f"For those of the annotator {name} alone": f"data.annotator={name}" for name in authors[:8]},
    )
    guess = Claim(Authority.GUESS, "latest", loss=question if twice else None)
    return found.settle(Claim(Authority.SETTING, settings.annotator), guess)


def _add_task(file: str, task: dict[str, Any], annotator: str, listing: Listing) -> None:
    done = _finished(task)
    chosen = _preferred([annotation for annotation in done if annotator in ("latest", _author(annotation))])[-1:]
    unused = listing.found.unused_annotations
    unused["another annotation of the task is used"] += sum(
        len(annotation["result"]) for annotation in done if [annotation] != chosen
    )
    predictions = (prediction for prediction in task.get("predictions") or () if isinstance(prediction, dict))
    unused["it is a model's prediction"] += sum(len(prediction.get("result") or ()) for prediction in predictions)

    results = chosen[0]["result"] if chosen else []
    shapes, no_area = _shapes(results)
    if image := listing.locate(file, *_spellings(task["data"]), shapes=len(shapes)):
        sized: dict[str, Any] = next((result for result in results if result.get("original_height")), {})
        size = (sized.get("original_height"), sized.get("original_width"))
        listing.add(file, image, shapes if chosen else None, size, no_area=no_area)


def _shapes(results: list[dict[str, Any]]) -> tuple[list[Shape], list[str]]:
    """Gives the outlines, and the kinds of the other shapes. A label may be a result of its own, with the shape's
    id."""
    labels: dict[Any, list[str]] = defaultdict(list)
    drawn = [
        (result.get("id") or at, result["type"], result["value"])
        for at, result in enumerate(results)
        if "value" in result
    ]
    for key, kind, value in drawn:
        labels[key] += value.get(kind) or () if kind.endswith("labels") else ()
    shapes, no_area = [], []
    for key, kind, value in drawn:
        if (kind := kind.removesuffix("labels")) == "vector" and (points := _closed_outline(value)):
            kind, value = "polygon", {"points": points}
        if kind in _AREAS:
            shapes.append((": ".join(dict.fromkeys(labels[key])) or "unclassified", value))
        elif kind in ("rectangle", "keypoint", "vector"):
            no_area.append(kind)
    return shapes, no_area


def _closed_outline(vector: dict[str, Any]) -> list[tuple[float, float]]:
    """Gives the corners of a closed vector with straight sides. One with curves or branches gets the question."""
    vertices = vector.get("vertices") or []
    is_chain = all(after.get("prevPointId") in (None, before.get("id")) for before, after in pairwise(vertices))
    is_polygon = vector.get("closed") and is_chain and not any(vertex.get("isBezier") for vertex in vertices)
    return [(vertex["x"], vertex["y"]) for vertex in vertices] if is_polygon else []


def _spellings(data: dict[str, Any]) -> list[str]:
    """Gives the paths that a task's image may have here. An upload gets a prefix of eight digits."""
    addresses = (urlsplit(value) for value in data.values() if isinstance(value, str))
    paths = [parse_qs(address.query).get("d", [unquote(address.path)])[0] for address in addresses]
    if len(images := list(dict.fromkeys(filter(is_image, paths)))) != 1:
        raise ValueError(f"a task names {len(images)} image files, and not one")
    name = images[0].rpartition("/")[2]
    return [images[0], *re.findall(r"^[0-9a-f]{8}-(.+)", name)]
