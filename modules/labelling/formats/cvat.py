"""CVAT for images 1.1."""

import json
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from maskline.modules.labelling.formats import Classes, Suggestion, run_lengths

HOW = (
    "In CVAT, make a task of the files in images/, paste cvat-labels.json under Labels > Raw, and upload "
    "annotations.xml as CVAT 1.1.",
    "Export the task as `CVAT for images 1.1`, with its images. Then add that ZIP to your run with another --data.",
    "If you have checked the images that have no shape, and they are clean, also add --set data.missing_masks=empty",
)


def write(folder: Path, drafts: Iterable[Suggestion], classes: Classes) -> None:
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    labels = SubElement(SubElement(SubElement(root, "meta"), "task"), "labels")
    for name, colour in classes.colours.items():
        label = SubElement(labels, "label")
        SubElement(label, "name").text, SubElement(label, "color").text = name, colour
    for number, draft in enumerate(drafts):
        about = {"id": number, "name": draft.name, "width": draft.size[1], "height": draft.size[0]}
        image = SubElement(root, "image", {key: str(value) for key, value in about.items()})
        for patch in draft.patches(classes.background):
            box = {"left": patch.left, "top": patch.top, "width": patch.inside.shape[1], "height": len(patch.inside)}
            shape = {"label": classes.infos[patch.index].name, "source": "auto", "occluded": 0, "z_order": 0, **box}
            shape["rle"] = ", ".join(map(str, run_lengths(patch.inside.ravel())))
            SubElement(image, "mask", {key: str(value) for key, value in shape.items()})
    indent(root)
    ElementTree(root).write(folder / "annotations.xml", "utf-8", xml_declaration=True)
    config = [
        {"name": name, "color": colour, "type": "any", "attributes": []} for name, colour in classes.colours.items()
    ]
    (folder / "cvat-labels.json").write_text(json.dumps(config, indent=2))
