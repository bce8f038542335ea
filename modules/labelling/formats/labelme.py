"""LabelMe: a JSON file beside each image. Regions are polygons where that is faithful, as only those can be edited."""

import base64
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from maskline.modules.data.layouts.labelme import draw_shape
from maskline.modules.data.records import encode_mask
from maskline.modules.labelling.formats import IMAGES_FOLDER, MARK, Classes, Suggestion
from maskline.modules.tasks.regions import Patch

HOW = (
    "In this folder, run: labelme images --labels labels.txt",
    "Correct and save each image. Then add this folder to your run with another --data.",
)
_TOLERANCES = (1.0, 0.5, 0.0)  # pixels by which a polygon may stray, for the sake of fewer points
_KEPT_IOU = 0.99


def write(folder: Path, drafts: Iterable[Suggestion], classes: Classes) -> None:
    names = ["__ignore__", "background", *classes.colours]
    (folder / "labels.txt").write_text("".join(f"{name}\n" for name in names), "utf-8")
    for draft in drafts:
        if draft.mask is None:
            continue
        shapes, draft.mask = _faithful_shapes(draft.mask, draft.patches(classes.background), classes)
        image = folder / IMAGES_FOLDER / draft.name
        about = {"imagePath": image.name, "imageData": None, "imageHeight": draft.size[0], "imageWidth": draft.size[1]}
        image.with_suffix(".json").write_text(json.dumps({"version": "5.5.0", "flags": {}, "shapes": shapes, **about}))


def _faithful_shapes(
    mask: np.ndarray, regions: Iterable[Patch], classes: Classes
) -> tuple[list[dict[str, Any]], np.ndarray]:
    """Draws the shapes, and also gives the mask that they make."""
    patches = [(patch, ndimage.binary_fill_holes(patch.inside)) for patch in regions]
    patches.sort(key=lambda item: -item[1].sum())  # what lies in a hole is drawn later
    for tolerance in (*_TOLERANCES, None):
        canvas, shapes = Image.new("I", list(mask.shape[::-1]), classes.background), []
        for patch, filled in patches:
            box = mask[patch.box]
            is_solid = not (box[filled] == classes.background).any()
            shape = (is_solid and tolerance is not None and _polygon(patch, tolerance)) or _bitmap(patch)
            draw_shape(canvas, shape, np.array(shape["points"]), patch.index)
            about: dict[str, Any] = {
                "label": classes.infos[patch.index].name,
                "group_id": None,
                "description": MARK,
                "flags": {},
            }
            shapes.append(about | shape)
        drawn = np.asarray(canvas).astype(np.uint8)
        pairs = ((mask == index, drawn == index) for index in np.unique(mask))
        if all((ours & theirs).sum() >= _KEPT_IOU * (ours | theirs).sum() for ours, theirs in pairs):
            break
    return shapes, drawn


def _polygon(patch: Patch, tolerance: float) -> dict[str, Any] | None:
    import cv2

    outlines, _ = cv2.findContours(patch.inside.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    points = cv2.approxPolyDP(outlines[0], tolerance, closed=True)[:, 0] + (patch.left, patch.top)
    return {"shape_type": "polygon", "points": points.tolist()} if len(outlines) == 1 and len(points) > 2 else None


def _bitmap(patch: Patch) -> dict[str, Any]:
    rows, columns = patch.inside.shape
    corners = [[patch.left, patch.top], [patch.left + columns - 1, patch.top + rows - 1]]
    content = base64.b64encode(encode_mask(patch.inside * np.uint8(255))).decode()
    return {"shape_type": "mask", "points": corners, "mask": content}
