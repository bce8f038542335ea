"""Every score, from counts summed over images; and each image's own counts, for the bootstrap and the galleries."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from maskline.modules.data.description import Description
from maskline.modules.tasks.counts import DICE_UNIT, LEVELS, REGION_SIZES, Counts, mean_of, score

Metrics = dict[str, Any]
OVERALL = ""  # the slice that holds every image
_SPARSE_SHARE, _MOST_LEADING = 0.2, 8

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
    if not (metrics and metrics.get("clean_images") and "caught" in metrics):
        return False
    return sum(metrics["pixels"].values()) - max(metrics["pixels"].values()) < _SPARSE_SHARE * sum(
        metrics["pixels"].values()
    )


def headline(metrics: Metrics | None) -> Metrics | None:
    """Keeps the scores that are small enough for a metadata store."""
    large = ("slices", "confusion_matrix", "regions_by_class", "thresholds")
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
    return json.dumps(about | {"clean": int(counts[CANDIDATE]["images"][2]), "models": models})


class ImageResults:
    """Arrays with a row for each image, in an order that doesn't depend on who wrote the lines."""

    def __init__(self, lines: Iterable[str | bytes], classes: int) -> None:
        self.images = sorted(map(json.loads, lines), key=lambda image: (image["file"], image["picture"]))
        self.groups = np.unique([image["group"] for image in self.images], return_inverse=True)[1]
        self.clean = np.array([image["clean"] for image in self.images])
        self.slices: dict[str, np.ndarray] = {}
        self._counts = {model: np.zeros((len(self), classes, _WIDTH), np.int64) for model in self.images[0]["models"]}
        for row, image in enumerate(self.images):
            for name in image["slices"]:
                self.slices.setdefault(name, np.zeros(len(self), bool))[row] = True
            for model, of_model in image["models"].items():
                for index, values in of_model.pop("classes").items():
                    self._counts[model][row, int(index)] = values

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
