"""Every score, from counts summed over images; and each image's own counts, for the bootstrap and the galleries."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from maskline.modules.data.description import Description
from maskline.modules.tasks.counts import DICE_UNIT, LEVELS, REGION_SIZES, Counts, mean_of, score
from maskline.modules.tasks.matching import object_scores

Metrics = dict[str, Any]
OVERALL = ""  # the slice that holds every image
_SPARSE_SHARE, _MOST_LEADING = 0.2, 8
_MANY_REGIONS = 5  # of one class in an image

IMAGE_RESULTS_FILE = "images.jsonl"
CANDIDATE, BASELINE, BLIND = "candidate", "baseline", "blind"
_WIDTH = 3 + 2 * len(REGION_SIZES)


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _regions(counts: np.ndarray) -> dict[str, Any]:  # [..., 2]
    found, total = counts.reshape(-1, 2).sum(axis=0).tolist()
    return {"recall": _ratio(found, total), "found": found, "total": total}


def metrics_of(counts: Counts, data: Description) -> Metrics:
    """Computes every score. One with nothing to rest on is None."""
    confusion, regions, names = counts["confusion"], counts["regions"], data.class_names
    hits, true, predicted = np.diag(confusion), confusion.sum(axis=1), confusion.sum(axis=0)
    images, with_foreground, clean, false_alarms = counts["images"].tolist()
    foreground = [(at, name) for at, name in enumerate(names) if at != data.background]
    boundary = {name: _ratio(*counts["boundary"][at]) if true[at] else None for at, name in enumerate(names)}

    def by_size(found: np.ndarray) -> dict[str, Any]:
        return {size: _regions(found[..., at, :]) for at, size in enumerate(REGION_SIZES)}

    def at_threshold(threshold: float, flagged: int, cleared: int, dice: int) -> dict[str, Any]:
        rates = {"tpr": _ratio(flagged, with_foreground), "tnr": _ratio(cleared, clean)}
        return {"threshold": threshold, **rates, "mean_image_dice": _ratio(dice / DICE_UNIT, with_foreground + clean)}

    return score(confusion, names) | {
        "precision": {name: _ratio(hits[at], predicted[at]) for at, name in enumerate(names)},
        "recall": {name: _ratio(hits[at], true[at]) for at, name in enumerate(names)},
        "mean_boundary_iou": mean_of(boundary.values()),
        "boundary_iou": boundary,
        "regions": _regions(regions),
        "regions_by_size": by_size(regions),
        "regions_by_class": {
            name: _regions(regions[at]) | {"by_size": by_size(regions[at])} for at, name in foreground
        },
        "joined_regions": dict(zip(("predicted", "true"), counts["joined"].tolist(), strict=True)),
        **(_of_objects(counts, data) if "objects" in counts else {}),
        **({"of_slices": True} if data.has_volumes else {}),
        **({"of_large_defects": True} if data.has_large_defects else {}),
        "images": images,
        "defective_images": with_foreground,
        "caught": int(counts["caught"][0]),
        "clean_images": clean,
        "false_alarms": false_alarms,
        "false_alarm_rate": _ratio(false_alarms, clean),
        "thresholds": (
            [at_threshold(value, *row) for value, row in zip(LEVELS, counts["thresholds"].tolist(), strict=True)]
            if "thresholds" in counts
            else None
        ),
        "confusion_matrix": confusion.tolist(),
    }


def _of_objects(counts: Counts, data: Description) -> Metrics:
    table, errors = counts["objects"], counts["count_error"].tolist()
    foreground = [(at, name) for at, name in enumerate(data.class_names) if at != data.background]
    return {
        "objects": object_scores(table, errors[-1]),
        "objects_by_class": {name: object_scores(table[at], errors[at]) for at, name in foreground},
        "objects_by_size": {size: object_scores(table[:, at]) for at, size in enumerate(REGION_SIZES)},
    }


def sliced_metrics(by_slice: dict[str, Counts], data: Description) -> Metrics:
    slices = {name: metrics_of(by_slice[name], data) for name in sorted(by_slice) if name != OVERALL}
    return metrics_of(by_slice[OVERALL], data) | {"slices": slices}


def leading_classes(metrics: Metrics) -> list[str]:
    """Picks the classes to show before the mean. Where nearly all is background, the mean hides their scores."""
    names = [name for name in metrics.get("regions_by_class", ()) if metrics["pixels"][name]]
    is_sparse = sum(metrics["pixels"][name] for name in names) < _SPARSE_SHARE * sum(metrics["pixels"].values())
    return names if is_sparse and len(names) <= _MOST_LEADING else []


def is_about_parts(metrics: Metrics | None) -> bool:
    """Says whether defects caught and good parts flagged say more than any score of pixels."""
    if not (metrics and metrics.get("clean_images") and "caught" in metrics) or metrics.get("of_slices"):
        return False
    pixels = metrics["pixels"].values()
    return "of_large_defects" in metrics or sum(pixels) - max(pixels) < _SPARSE_SHARE * sum(pixels)


def object_rows(metrics: Metrics) -> list[tuple[str, dict[str, Any]]]:
    """Lists the scores of objects for a table: by class if there are several, by size, and of all."""
    by_class = metrics.get("objects_by_class", {})
    limits = [f" (under {area:,} px)" for area in list(REGION_SIZES.values())[1:]] + [""]
    by_size = [
        (size + limit, metrics["objects_by_size"][size]) for size, limit in zip(REGION_SIZES, limits, strict=True)
    ]
    rows = [*(by_class.items() if len(by_class) > 1 else ()), *by_size, ("all", metrics["objects"])]
    return [(name, scores) for name, scores in rows if scores["f1"] is not None]


def describe_joined_regions(metrics: Metrics) -> str | None:
    """Says, where the labels have many regions, that a model of classes joins those that lie close."""
    joined, regions = metrics.get("joined_regions"), metrics.get("regions_by_class", {})
    is_crowded = any(of_class["total"] >= _MANY_REGIONS * metrics["images"] for of_class in regions.values())
    if "objects" in metrics or not (is_crowded and joined and joined["predicted"]):
        return None
    return (
        f"It joins {joined['true']:,} true regions into {joined['predicted']:,}, "
        "so counts will be too low. To keep objects apart, use --set data.objects=true"
    )


def headline(metrics: Metrics | None) -> Metrics | None:
    """Keeps the scores that are small enough for a metadata store."""
    large = ("slices", "confusion_matrix", "regions_by_class", "objects_by_class", "thresholds", "volumes")
    return metrics and {name: value for name, value in metrics.items() if name not in large}


def reference_role(version: int) -> str:
    return f"reference_{version}"


def result_line(about: dict[str, Any], counts: dict[str, Counts]) -> str:
    """Writes one image's counts, by model. `about` has its `file`, `group`, `slices`, `picture` and `doubted` share."""
    models = {}
    for model, of_model in counts.items():
        confusion, classes = of_model["confusion"], len(of_model["confusion"])
        sums = [np.diag(confusion), confusion.sum(axis=1), confusion.sum(axis=0)[:classes]]
        rows = np.column_stack([*sums, of_model["regions"].reshape(classes, -1)])  # [classes, _WIDTH]
        present = {index: row.tolist() for index, row in enumerate(rows) if row.any()}
        models[model] = {
            "classes": present,
            "false_alarm": int(of_model["images"][3]),
            "caught": int(of_model["caught"][0]),
            "stray": int(of_model["stray"][0]),
        }
        if "objects" in of_model:
            table = of_model["objects"].reshape(classes + 1, -1)
            models[model]["objects"] = {index: row.tolist() for index, row in enumerate(table) if row.any()}
    return json.dumps(about | {"clean": int(counts[CANDIDATE]["images"][2]), "models": models})


class ImageResults:
    """Arrays with a row for each image, in an order that doesn't depend on who wrote the lines."""

    def __init__(self, lines: Iterable[str | bytes], classes: int) -> None:
        self.images = sorted(map(json.loads, lines), key=lambda image: (image["file"], image["picture"]))
        self.groups = np.unique([image["group"] for image in self.images], return_inverse=True)[1]
        self.clean = np.array([image["clean"] for image in self.images])
        self.slices: dict[str, np.ndarray] = {}
        self._counts = {model: np.zeros((len(self), classes, _WIDTH), np.int64) for model in self.images[0]["models"]}
        self._objects = defaultdict[str, np.ndarray](
            lambda: np.zeros((len(self), classes + 1, len(REGION_SIZES), 6), np.int64)
        )
        for row, image in enumerate(self.images):
            for name in image["slices"]:
                self.slices.setdefault(name, np.zeros(len(self), bool))[row] = True
            for model, of_model in image["models"].items():
                for index, values in of_model.pop("classes").items():
                    self._counts[model][row, int(index)] = values
                for index, values in of_model.pop("objects", {}).items():
                    self._objects[model][row, int(index)].flat = values

    def __len__(self) -> int:
        return len(self.images)

    def has(self, model: str) -> bool:
        return model in self._counts

    def overlaps(self, model: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Gives the pixels in the intersection, in the union and in the truth: [images, classes] each."""
        hits, true, predicted = np.moveaxis(self._counts[model][..., :3], -1, 0)
        return hits, true + predicted - hits, true

    def regions(self, model: str) -> np.ndarray:  # -> [images, classes, sizes, found and all]
        counts = self._counts[model][..., 3:]
        return counts.reshape(*counts.shape[:2], -1, 2)

    def objects(self, model: str) -> np.ndarray:  # -> [images, classes + 1, sizes, 6], as in matching.py
        return self._objects[model]

    def false_alarms(self, model: str) -> np.ndarray:
        return np.array([image["models"][model]["false_alarm"] for image in self.images])

    def caught(self, model: str) -> np.ndarray:
        """Gives 1 for each image in which the model marks some of a defect."""
        return np.array([image["models"][model]["caught"] for image in self.images])

    def stray_regions(self, model: str) -> np.ndarray:
        """Gives 1 for each image in which the model marks a region where nothing is labelled."""
        return np.array([image["models"][model]["stray"] for image in self.images])

    def distinct_slices(self) -> dict[str, np.ndarray]:
        """Lists the slices. Of those with the same images, as a folder and a `kind` column often are, the shortest name
        stays."""
        names = {np.ones(len(self), bool).tobytes(): ""}
        for name in sorted(self.slices, key=lambda name: (len(name), name)):
            names.setdefault(self.slices[name].tobytes(), name)
        return {name: self.slices[name] for name in sorted(names.values()) if name}


def volume_of(file: str) -> str:
    """Gives the volume of a slice, whose name is as in scan.nii.gz#12."""
    return file.rpartition("#")[0] or file


def volume_scores(results: ImageResults, model: str, data: Description) -> Metrics:
    """Gives each volume's Dice over its labelled slices, and their mean. A class that neither mask has is left out."""
    if not data.has_volumes:
        return {}
    names, owners = np.unique([volume_of(image["file"]) for image in results.images], return_inverse=True)
    hits, union = (
        np.stack([np.bincount(owners, plane) for plane in side.T], 1) for side in results.overlaps(model)[:2]
    )
    volumes = []
    for name, hit, either in zip(names.tolist(), hits, union, strict=True):
        dice = {
            label: _ratio(2 * hit[at], hit[at] + either[at])
            for at, label in enumerate(data.class_names)
            if at != data.background
        }
        volumes.append({"file": name, "dice": dice, "mean_dice": mean_of(dice.values())})
    return {"volume_dice": mean_of(volume["mean_dice"] for volume in volumes), "volumes": volumes}
