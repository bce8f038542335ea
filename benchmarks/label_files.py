"""Writes the same drawn scenes in the formats of several labelling tools. The tests use these too."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

HEIGHT, WIDTH = 32, 40
NAMES = ("background", "crack", "spot")
Box = tuple[int, int, int, int, int]  # class, left, top, right, bottom


@dataclass(frozen=True)
class Scene:
    number: int
    boxes: tuple[Box, ...]

    @property
    def name(self) -> str:
        return f"part{self.number:02}"

    @property
    def image(self) -> np.ndarray:
        return np.random.default_rng(self.number).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)

    @property
    def mask(self) -> np.ndarray:
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        for value, left, top, right, bottom in self.boxes:
            mask[top:bottom, left:right] = value
        return mask


def scenes(count: int = 8) -> list[Scene]:
    return [
        Scene(at, ((1, 2 + at % 5, 3, 16, 12 + at % 7), (2, 22, 10 + at % 3, 30 + at % 8, 28))) for at in range(count)
    ]


def corners(box: Box) -> list[tuple[int, int]]:
    _, left, top, right, bottom = box
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def put(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, content)
    elif isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def put_images(folder: Path, items: list[Scene]) -> None:
    for item in items:
        put(folder / f"{item.name}.png", item.image)


def cvat_xml(root: Path, items: list[Scene]) -> None:
    put_images(root / "images", items)
    lines = ["<annotations><version>1.1</version>"]
    for item in items:
        lines.append(f'<image id="{item.number}" name="{item.name}.png" width="{WIDTH}" height="{HEIGHT}">')
        for box in item.boxes:
            points = ";".join(f"{x},{y}" for x, y in corners(box))
            lines.append(f'<polygon label="{NAMES[box[0]]}" points="{points}" z_order="0"/>')
        lines.append("</image>")
    put(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))


def studio_polygon(box: Box) -> dict[str, Any]:
    value = {"points": [(100 * x / WIDTH, 100 * y / HEIGHT) for x, y in corners(box)], "polygonlabels": [NAMES[box[0]]]}
    return {"type": "polygonlabels", "original_width": WIDTH, "original_height": HEIGHT, "value": value}


def studio_tasks(items: list[Scene]) -> list[dict[str, Any]]:
    return [
        {
            "data": {"image": f"/data/upload/3/{item.number:08x}-{item.name}.png"},
            "annotations": [{"completed_by": 1, "result": list(map(studio_polygon, item.boxes))}],
        }
        for item in items
    ]


def label_studio(root: Path, items: list[Scene]) -> None:
    put_images(root / "images", items)
    put(root / "project.json", studio_tasks(items))


def via(root: Path, items: list[Scene]) -> None:
    def region(box: Box) -> dict[str, Any]:
        across, down = zip(*corners(box), strict=True)
        shape = {"name": "polygon", "all_points_x": across, "all_points_y": down}
        return {"shape_attributes": shape, "region_attributes": {"kind": NAMES[box[0]]}}

    put_images(root, items)
    entries = {item.name: {"filename": f"{item.name}.png", "regions": list(map(region, item.boxes))} for item in items}
    put(root / "via.json", entries)


def feature(points: list[Any], properties: dict[str, Any]) -> dict[str, Any]:
    geometry = {"type": "Polygon", "coordinates": [[*points, points[0]]]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def qupath(root: Path, items: list[Scene]) -> None:
    put_images(root / "images", items)
    for item in items:
        about = [{"objectType": "annotation", "classification": {"name": NAMES[box[0]]}} for box in item.boxes]
        features = list(map(feature, map(corners, item.boxes), about))
        put(root / f"labels/{item.name}.geojson", {"type": "FeatureCollection", "features": features})


def on_map(item: Scene, x: float, y: float) -> tuple[float, float]:
    """In UTM zone 33 north. The images lie in rows of 100, at half a metre for each pixel."""
    return 500_000 + (item.number % 100 * WIDTH + x) / 2, 4_100_000 - (item.number // 100 * HEIGHT + y) / 2


def whole_map(root: Path, items: list[Scene]) -> None:
    (root / "images").mkdir(parents=True)
    for item in items:
        keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633)
        place = (0, 0, 0, *on_map(item, 0, 0), 0)
        tags = [(33550, "d", 3, (0.5, 0.5, 0)), (33922, "d", 6, place), (34735, "H", len(keys), keys)]
        tifffile.imwrite(root / f"images/{item.name}.tif", item.image, extratags=tags)
    features = [
        feature([on_map(item, *point) for point in corners(box)], {"class": NAMES[box[0]]})
        for item in items
        for box in item.boxes
    ]
    crs = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}
    put(root / "survey.geojson", {"type": "FeatureCollection", "crs": crs, "features": features})


def coco_panoptic(root: Path, items: list[Scene]) -> None:
    put_images(root / "images", items)
    annotations = []
    for item in items:
        ids = np.array([0, 70_000 + item.number, 300])
        put(root / f"panoptic/{item.name}.png", (ids[item.mask][..., None] >> (0, 8, 16)).astype(np.uint8))
        segments = [{"id": int(ids[box[0]]), "category_id": box[0]} for box in item.boxes]
        annotations.append({"image_id": item.number, "file_name": f"{item.name}.png", "segments_info": segments})
    images = [{"id": item.number, "file_name": f"{item.name}.png"} for item in items]
    categories = [{"id": at, "name": NAMES[at], "isthing": 1} for at in (1, 2)]
    put(root / "panoptic.json", {"images": images, "categories": categories, "annotations": annotations})


def yolo_semantic(root: Path, items: list[Scene]) -> None:
    put_images(root / "images", items)
    for item in items:
        put(root / f"drawn/{item.name}.png", np.array([0, 7, 9], np.uint8)[item.mask])
    put(root / "data.yaml", f"masks_dir: drawn\nnames: [{', '.join(NAMES)}]\nlabel_mapping: {{7: 1, 9: 2}}\n")


def run_lengths(root: Path, items: list[Scene]) -> None:
    put_images(root / "images", items)
    rows = ["ImageId,Class,EncodedPixels"]
    for item in items:
        for value, left, top, right, bottom in item.boxes:
            runs = " ".join(f"{x * HEIGHT + top + 1} {bottom - top}" for x in range(left, right))
            rows.append(f"{item.name}.png,{NAMES[value]},{runs}")
    put(root / "labels.csv", "\n".join(rows))


def class_masks(root: Path, items: list[Scene]) -> None:
    put_images(root / "images", items)
    for item in items:
        for value, *_ in item.boxes:
            put(root / f"masks/{NAMES[value]}/{item.name}.png", np.uint8(255) * (item.mask == value))


def labelme_folders(root: Path, items: list[Scene]) -> None:
    for item in items:
        order = [0, 2, 1] if item.number % 2 else [0, 1, 2]
        put(root / f"{item.name}_json/img.png", item.image)
        put(root / f"{item.name}_json/label.png", np.array(order, np.uint8)[item.mask])
        put(root / f"{item.name}_json/label_names.txt", "\n".join(["_background_", *(NAMES[at] for at in order[1:])]))


def one_hot_arrays(root: Path, items: list[Scene]) -> None:
    put_images(root / "images", items)
    for item in items:
        put(root / f"masks/{item.name}.npy", np.stack([item.mask == 1, item.mask == 2]))
    put(root / "classes.txt", "\n".join(NAMES[1:]))


# Each with the layout that it is read in.
WRITERS: dict[Callable[[Path, list[Scene]], None], str] = {
    cvat_xml: "cvat-xml",
    label_studio: "label-studio",
    via: "via",
    qupath: "geojson",
    whole_map: "geojson",
    coco_panoptic: "coco-panoptic",
    yolo_semantic: "yolo-semantic",
    run_lengths: "run-lengths",
    class_masks: "class-masks",
    labelme_folders: "labelme-folders",
    one_hot_arrays: "folders",
}
