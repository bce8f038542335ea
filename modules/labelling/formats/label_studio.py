"""Label Studio's tasks, with brush masks as predictions."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from maskline.modules.labelling.formats import IMAGES_FOLDER, MARK, Classes, Suggestion, run_lengths

HOW = (
    "In this folder, run: LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT=$PWD "
    "label-studio. Make a project with label-config.xml, add images/ under Cloud Storage > Local files without "
    "syncing it, and import tasks.json.",
    "Export the project as JSON into this folder. Then add this folder to your run with another --data.",
)
_LENGTH_BITS = (3, 4, 8, 16)  # the format's four sizes of a run's length


def write(folder: Path, drafts: Iterable[Suggestion], classes: Classes) -> None:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    brush = SubElement(view, "BrushLabels", name="label", toName="image")
    for name, colour in (classes.colours or {"foreground": "#e69f00"}).items():
        SubElement(brush, "Label", value=name, background=colour)
    indent(view)
    (folder / "label-config.xml").write_text(tostring(view, "unicode") + "\n", "utf-8")

    def task(draft: Suggestion) -> dict[str, Any]:
        address = f"/data/local-files/?d={IMAGES_FOLDER}/{quote(draft.name, errors='surrogateescape')}"
        results = brush_results(draft, classes, "label", "image")
        predictions = [] if draft.mask is None else [{"model_version": MARK, "result": results}]
        return {"data": {"image": address, "reason": draft.reason}, "predictions": predictions}

    (folder / "tasks.json").write_text(json.dumps(list(map(task, drafts))))


def brush_results(draft: Suggestion, classes: Classes, control: str, picture: str) -> list[dict[str, Any]]:
    """Draws masks as brushes. `control` and `picture` name the BrushLabels and the Image in the labelling config."""
    size = {"original_height": draft.size[0], "original_width": draft.size[1], "image_rotation": 0}
    return [
        {"id": f"region{number}", "type": "brushlabels", "from_name": control, "to_name": picture, **size}
        | {
            "value": {
                "format": "rle",
                "rle": _brush_code(patch.in_image(draft.size)),
                "brushlabels": [classes.infos[patch.index].name],
            }
        }
        for number, patch in enumerate(draft.patches(classes.background), start=1)
    ]


def _brush_code(inside: np.ndarray) -> list[int]:
    """Encodes a mask as a stream of bits, which holds an RGBA picture as runs of one byte."""
    bits = [f"{4 * inside.size:032b}{7:05b}", *(f"{size - 1:04b}" for size in _LENGTH_BITS)]
    longest = 2 ** _LENGTH_BITS[-1]
    for number, pixels in enumerate(run_lengths(inside.ravel())):
        for start in range(0, 4 * pixels, longest):
            length = min(4 * pixels - start, longest) - 1
            kind = next(at for at, size in enumerate(_LENGTH_BITS) if length < 2**size)
            bits.append(f"1{kind:02b}{length:0{_LENGTH_BITS[kind]}b}{255 * (number % 2):08b}")
    return np.packbits(np.frombuffer("".join(bits).encode(), np.uint8) == ord("1")).tolist()
