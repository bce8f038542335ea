"""Each test image's own counts, which the bootstrap and the galleries need. They are stored as JSON lines."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from maskline.modules.evaluation.counts import REGION_SIZES, Counts

IMAGE_RESULTS_FILE = "images.jsonl"
CANDIDATE, BASELINE, BLIND = "candidate", "baseline", "blind"
_WIDTH = 3 + 2 * len(REGION_SIZES)


def reference_role(version: int) -> str:
    return f"reference_{version}"


def result_line(about: dict[str, Any], counts: dict[str, Counts]) -> str:
    """`about` has the image's `file`, `group`, `slices`, `picture` and `doubted` share. `counts` is by model."""
    models = {}
    for model, own in counts.items():
        confusion, classes = own["confusion"], len(own["confusion"])
        sums = [np.diag(confusion), confusion.sum(axis=1), confusion.sum(axis=0)[:classes]]
        rows = np.column_stack([*sums, own["regions"].reshape(classes, -1)])  # [classes, _WIDTH]
        present = {index: row.tolist() for index, row in enumerate(rows) if row.any()}
        models[model] = {"classes": present, "false_alarm": int(own["images"][3]), "stray": int(own["stray"][0])}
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
            for model, own in image["models"].items():
                for index, values in own.pop("classes").items():
                    self._counts[model][row, int(index)] = values

    def __len__(self) -> int:
        return len(self.images)

    def has(self, model: str) -> bool:
        return model in self._counts

    def overlaps(self, model: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Pixels in the intersection, in the union and in the truth: [images, classes] each."""
        hits, true, predicted = np.moveaxis(self._counts[model][..., :3], -1, 0)
        return hits, true + predicted - hits, true

    def regions(self, model: str) -> np.ndarray:  # -> [images, classes, sizes, found and all]
        counts = self._counts[model][..., 3:]
        return counts.reshape(*counts.shape[:2], -1, 2)

    def false_alarms(self, model: str) -> np.ndarray:
        return np.array([image["models"][model]["false_alarm"] for image in self.images])

    def stray_regions(self, model: str) -> np.ndarray:
        """1 for each image in which the model marks a region where nothing is labelled."""
        return np.array([image["models"][model]["stray"] for image in self.images])

    def distinct_slices(self) -> dict[str, np.ndarray]:
        """Of slices with the same images, as a folder and a `kind` column often are, the shortest name stays."""
        names = {np.ones(len(self), bool).tobytes(): ""}
        for name in sorted(self.slices, key=lambda name: (len(name), name)):
            names.setdefault(self.slices[name].tobytes(), name)
        return {name: self.slices[name] for name in sorted(names.values()) if name}
