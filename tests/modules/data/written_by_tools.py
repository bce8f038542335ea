"""Run in the labelling tools' own environment: writes data with their libraries, and the masks that they draw."""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 60, 80
NAMES = ["crack", "spot"]


def keep(root, name, mask):
    for folder, pixels in (("data", image_of(name)), ("answers", np.asarray(mask, np.uint8))):
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / folder / f"{name}.png")


def image_of(name):
    return np.random.default_rng(int(name[-1])).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)


def label_studio(root, name, random):
    from label_studio_sdk.converter import brush

    mask = random.integers(0, 3, (HEIGHT // 4, WIDTH)).repeat(4, 0)
    keep(root, name, mask)
    codes = {label: brush.mask2rle(np.uint8(255) * (mask == value)) for value, label in enumerate(NAMES, 1)}
    results = [{"type": "brushlabels", "value": {"rle": codes[label], "brushlabels": [label]}} for label in NAMES]
    task = {"data": {"image": f"/data/local-files/?d=line%203/{name}.png"}, "annotations": [{"result": results}]}
    (root / f"data/{name}.json").write_text(json.dumps([task]))


def datumaro(root, name, random):
    import datumaro as dm

    patch = np.zeros((HEIGHT, WIDTH), bool)
    patch[20:40, 30:50] = random.random((20, 20)) > 0.5
    shapes = [
        dm.Polygon((random.random((7, 2)) * (WIDTH, HEIGHT)).round(2).ravel().tolist(), label=0, z_order=1),
        dm.Bbox(5.25, 7.5, 30.5, 20.25, label=1, z_order=0),
        dm.Mask(patch, label=1, z_order=2),
    ]
    item = dm.DatasetItem(name, subset=name, media=dm.Image.from_numpy(image_of(name), ext=".png"), annotations=shapes)
    data = dm.Dataset.from_iterable([item], categories=NAMES)
    data.export(str(root / "data" / name), "cvat")
    data.transform("polygons_to_masks").transform("boxes_to_masks")
    mask = np.zeros((HEIGHT, WIDTH))
    for annotation in sorted(next(iter(data)).annotations, key=lambda annotation: annotation.z_order):
        mask[annotation.image > 0] = annotation.label + 1
    keep(root, name, mask)


def labelme(root, name, random):
    from labelme.utils import shapes_to_label

    kinds = {"polygon": 6, "circle": 2, "rectangle": 2, "linestrip": 3, "line": 2, "point": 1}
    shapes = [
        {"label": NAMES[at % 2], "shape_type": kind, "points": (random.random((count, 2)) * 45).tolist()}
        for at, (kind, count) in enumerate(kinds.items())
    ]
    keep(root, name, shapes_to_label((HEIGHT, WIDTH), shapes, {"crack": 1, "spot": 2})[0])
    (root / f"data/{name}.json").write_text(json.dumps({"imagePath": f"{name}.png", "shapes": shapes}))


if __name__ == "__main__":
    for number in range(8):
        globals()[sys.argv[1]](Path(sys.argv[2]), f"part{number}", np.random.default_rng(number))
