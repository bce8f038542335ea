"""COCO's instances, as run-length masks."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from maskline.modules.labelling.formats import MARK, Classes, Suggestion, run_lengths

HOW = (
    "In your tool, open the files in images/, and import annotations/instances_default.json as COCO.",
    "Export it as COCO over that file. Then add this folder to your run with another --data.",
    "If you have checked the images that have no shape, and they are clean, also add --set data.missing_masks=empty",
)


def write(folder: Path, drafts: Iterable[Suggestion], classes: Classes) -> None:
    ids = {name: number for number, name in enumerate(classes.colours, start=1)}
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, draft in enumerate(drafts, start=1):
        images.append({"id": number, "file_name": draft.name, "height": draft.size[0], "width": draft.size[1]})
        for patch in draft.patches(classes.background):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": ids[classes.infos[patch.index].name],
                    "segmentation": {"size": draft.size, "counts": run_lengths(patch.in_image(draft.size).ravel("F"))},
                    "iscrowd": int(draft.objects is None),  # a region may be several objects
                    "area": int(patch.inside.sum()),
                    "bbox": [patch.left, patch.top, *patch.inside.shape[::-1]],
                }
            )
    categories = [{"id": number, "name": name, "supercategory": ""} for name, number in ids.items()]
    content = {"info": {"description": MARK}, "licenses": [], "categories": categories}
    (folder / "annotations").mkdir()
    text = json.dumps(content | {"images": images, "annotations": annotations})
    (folder / "annotations/instances_default.json").write_text(text)
