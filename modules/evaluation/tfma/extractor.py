"""The step inside TFMA that calls the models, and counts.

Masks are kept, so that the live model never predicts an image twice. They are counted anew against today's labels.
"""

import hashlib
import math
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import apache_beam as beam
import numpy as np
from tensorflow_model_analysis import constants

from maskline.modules.data.description import Description
from maskline.modules.data.records import decode_mask, encode_mask
from maskline.modules.data.survey.samples import key_of
from maskline.modules.environment import in_threads, usable_cores
from maskline.modules.evaluation.examples import Example
from maskline.modules.evaluation.metrics import BASELINE, BLIND, CANDIDATE, IMAGE_RESULTS_FILE, result_line
from maskline.modules.evaluation.scoring import predict_for_scoring
from maskline.modules.evaluation.tfma.metric import COUNTS, Settings
from maskline.modules.exports.card import model_digest, read_card
from maskline.modules.files import digest
from maskline.modules.inference.model import Model, StoredModel
from maskline.modules.inference.predictor import segment_in_bands
from maskline.modules.tasks import task_of
from maskline.modules.tasks.counts import LEVELS, Predicted, count_confusion, predict_blind, translation

_CHECKSUM_BYTES = 32

_LINE = "maskline_result"
_MOST_LANES = 4
_SMALL_AREA = 4e6  # pixels; the logits of two larger images may not fit in memory


def _lanes_for(data: Description) -> int:
    """Says how many images are scored at once. A core for each is quicker than all cores for one after another."""
    return min(usable_cores(), _MOST_LANES) if math.prod(data.largest_size) <= _SMALL_AREA else 1


def forget_other_models(root: str, models: Iterable[Path]) -> None:
    wanted = set(map(model_digest, models))
    for folder in (folder for folder in Path(root).glob("*") if folder.name not in wanted):
        shutil.rmtree(folder, ignore_errors=True)


class PredictedMasks:
    """Threads may share one. The model is loaded only if an image is new to it."""

    def __init__(self, model: Path, root: str, data: Description) -> None:
        self._card, self._path, self._folder = read_card(model), model, os.path.join(root, model_digest(model))
        self._columns = translation(self._card.classes, data.classes)
        # Probabilities take time, and "is there anything?" is no question in a whole scene.
        self._with_levels = data.is_sparse or len(data.classes) == 2 or bool(self._card.objects)
        self._model: Model | None = None
        self._lanes = _lanes_for(data)
        self._loading = threading.Lock()
        os.makedirs(self._folder, exist_ok=True)

    def of(self, example: Example) -> Predicted:
        """Gives the example's mask, in the data's class indices."""
        if not (png := self._kept(example)):
            png = self._predict(example)
            with suppress(OSError), open(self._place(example), "wb") as kept:
                kept.write(hashlib.sha256(png).digest() + png)
        count = 1 + self._with_levels + bool(self._card.objects)  # the levels, and any objects, lie below the mask
        mask, *others = np.split(decode_mask(png), count)
        return Predicted(self._columns[mask], *others)

    def _place(self, example: Example) -> str:
        about = [example.mask.shape, example.dtype, self._with_levels and LEVELS]
        return os.path.join(self._folder, digest([hashlib.sha256(example.content).hexdigest(), *about])[:32])

    def _kept(self, example: Example) -> bytes:
        """Reads the mask that was kept for this example. Gives nothing if it is missing or damaged."""
        with suppress(OSError), open(self._place(example), "rb") as file:
            checksum, png = file.read(_CHECKSUM_BYTES), file.read()
            if hashlib.sha256(png).digest() == checksum:
                return png
        return b""

    def _predict(self, example: Example) -> bytes:
        """Runs the model as `serve` and `predict` do: by its ONNX file, if it has one."""
        with self._loading:
            model = self._model = self._model or Model(StoredModel.read(self._path), lanes=self._lanes)
        if not self._with_levels:
            return encode_mask(segment_in_bands(model, example.raster()).mask())
        planes = predict_for_scoring(model, example.raster())
        return encode_mask(np.concatenate([plane for plane in planes if plane is not None]))


@beam.ptransform_fn
def count_images(batches: beam.PCollection, models: dict[str, str], settings: Settings) -> beam.PCollection:
    """Counts each image. It also writes each one's own counts, since TFMA keeps only sums."""
    extracts = batches | "Count" >> beam.ParDo(_CountImages(models, settings))
    path = os.path.join(settings.output_folder, IMAGE_RESULTS_FILE)
    extracts | beam.Map(_line_of) | beam.io.WriteToText(path, shard_name_template="")
    return extracts


def _line_of(extracts: dict[str, Any]) -> str:
    return extracts[_LINE]


class _CountImages(beam.DoFn):
    """Turns a batch of records into one small extract for each, so that no pixels travel further."""

    def __init__(self, models: dict[str, str], settings: Settings) -> None:
        super().__init__()
        self._models, self._data, self._masks_folder = models, settings.description, settings.masks_folder

    def setup(self) -> None:
        self._masks = {
            role: PredictedMasks(Path(path), self._masks_folder, self._data) for role, path in self._models.items()
        }
        self._commonest = np.array(self._data.blind_prediction, np.uint8)

    def process(self, extracts: dict[str, Any]) -> Iterator[dict[str, Any]]:
        batch = extracts[constants.ARROW_RECORD_BATCH_KEY]
        records = batch.column(batch.schema.get_field_index(constants.ARROW_INPUT_COLUMN)).flatten().to_pylist()
        yield from in_threads(self._count, records, _lanes_for(self._data))

    def _count(self, record: bytes) -> dict[str, Any]:
        example = Example.parse(record, self._data)
        predictions = {role: masks.of(example) for role, masks in self._masks.items()}
        truth = task_of(self._data).truth(example.labels, self._data)
        counts = {role: truth.count(predicted) for role, predicted in predictions.items()}
        doubted = truth.doubted_share(
            [predicted for role, predicted in predictions.items() if role in (CANDIDATE, BASELINE)]
        )
        about = {name: getattr(example, name) for name in ("file", "group", "slices", "picture")}
        blind = count_confusion(truth.mask, predict_blind(self._commonest, *truth.mask.shape), len(self._data.classes))
        features: dict[str, list[str]] = {}
        for name in example.slices:
            features.setdefault(key_of(name), []).append(name.partition("=")[2])
        return {
            COUNTS: counts | {BLIND: {"confusion": blind}},
            _LINE: result_line(about | {"doubted": doubted}, counts),
            constants.FEATURES_KEY: {key: np.array(values, object) for key, values in features.items()},
            constants.LABELS_KEY: np.zeros(1),  # TFMA insists on them
        }
