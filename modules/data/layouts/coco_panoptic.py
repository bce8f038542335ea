"""COCO's panoptic format: PNGs that number each image's segments, and a JSON file that gives their classes."""

import posixpath
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.images import as_image
from maskline.modules.data.decoding.masks import Annotation, RawMask, ShapeList
from maskline.modules.data.decoding.rasters import UnreadableError, read_raster
from maskline.modules.data.layouts import Rank, coco
from maskline.modules.data.pairing.listed import Listing, Shapes, in_format
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, TableEntry
from maskline.modules.data.problems import SKIP_FIX, Problem, Question
from maskline.modules.data.sources.tree import Tree, role_of, split_of
from maskline.modules.text_files import read_json

NAME = "coco-panoptic"
RANK = Rank.PUBLISHED


@dataclass(frozen=True, slots=True)
class Segments(Annotation):
    path: str
    values: dict[int, int]  # by the segment's id

    def read(self, height: int, width: int) -> RawMask:
        pixels = as_image(read_raster(Path(self.path))).pixels[..., :3].astype(np.int32)
        ids = pixels @ np.array([1, 256, 256**2], np.int32)[: pixels.shape[2]]
        found = np.unique(ids)
        if strays := [segment_id for segment_id in found.tolist() if segment_id and segment_id not in self.values]:
            raise UnreadableError(f"has the segment {strays[0]}, which its `segments_info` doesn't list")
        values = np.array([self.values.get(segment_id, 0) for segment_id in found.tolist()], np.int32)
        shapes = ShapeList(xxhash.xxh3_128_digest(ids.tobytes()), lambda: (ids, 0))
        return RawMask(values[np.searchsorted(found, ids)], shapes=shapes)

    def count(self) -> int:
        return len(self.values)


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    files = tree.mentioning(tree.named_by(settings.masks or "*", ("json",)), '"segments_info"', '"categories"')
    has_pictures = any(role_of(folder) == "mask" or "panoptic" in folder.lower() for folder in tree.images)
    if not files or not (has_pictures or settings.layout):
        return None
    if not settings.layout and (rivals := coco.annotation_files(tree, settings)):
        finding = f"{tree.root} has objects in {rivals[0]}, and whole scenes in the panoptic format in {files[0]}."
        raise Question(
            finding, {"For the objects": "data.layout=coco", "For the scenes": f"data.layout={NAME}"}
        ).error()

    contents = {file: read_json(Path(tree.path(file))) for file in files}
    # The pictures of segments may have their images' very names.
    folders = tuple(f"{posixpath.splitext(file)[0]}/" for file in files)
    listing = Listing(Tree(tree.root, [file for file in tree.files if not file.startswith(folders)]), settings, Shapes)
    with in_format(" or ".join(map(tree.path, files)), "COCO's panoptic format", coco.FORMAT_FIX):
        used = [
            {
                int(segment["category_id"])
                for annotation in content["annotations"]
                for segment in annotation["segments_info"]
            }
            for content in contents.values()
        ]
        values = coco.category_values(list(contents.values()), used)
        categories = [category for content in contents.values() for category in content["categories"]]
        # Where sky and road are labelled too, a pixel in no segment is one that nobody labelled.
        whole = any(category.get("isthing") == 0 for category in categories)
        entries = [TableEntry(name, value) for name, value in sorted(values.items(), key=lambda item: item[1])]
        if whole:
            if entries[0].name in {category["name"] for category in categories}:
                values[entries[0].name] = max(values.values()) + 1
                entries.append(TableEntry(entries[0].name, values[entries[0].name]))
            entries[0] = TableEntry("unlabelled", 0, ignored=True)
        for file, content in contents.items():
            _add_file(tree, file, content, values, listing)
    listing.found.table = ClassTable(tree.path(files[0]), tuple(entries))
    return listing.finish(tree.path(files[0]))


def _add_file(tree: Tree, file: str, content: Any, values: dict[str, int], listing: Listing) -> None:
    names = {int(category["id"]): str(category["name"]) for category in content["categories"]}
    annotations, found = {str(record["image_id"]): record for record in content["annotations"]}, listing.found
    for entry in content["images"]:
        annotation = annotations.get(str(entry["id"]))
        segments = (
            {int(one["id"]): values[names[int(one["category_id"])]] for one in annotation["segments_info"]}
            if annotation
            else {}
        )
        if not (image := listing.locate(file, entry["file_name"], shapes=len(segments))):
            continue
        pair = listing.pair_of(file, image)
        if annotation is None:
            found.unlabelled.append(pair)
        elif (mask := tree.locate(annotation["file_name"], posixpath.splitext(file)[0], "mask", split_of(file))) in (
            None,
            image,
        ):
            finding = f"{tree.path(file)} lists the segments' picture {annotation['file_name']}, which can't be found."
            found.problems.append(Problem("listed but missing", image, finding, f"Add it, {SKIP_FIX}"))
            found.unused_annotations["the picture of segments is missing"] += len(segments)
        else:
            assert mask
            (found.pairs if segments else found.unmasked).append(replace(pair, mask=Segments(mask, segments)))
