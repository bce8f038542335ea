"""The step inside TFMA that calls the models, and counts.

Masks are kept, so that the live model never predicts an image twice. They are counted anew against today's labels.
"""

import hashlib
import itertools
import math
import os
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import apache_beam as beam
import numpy as np
from tensorflow_model_analysis import constants

from maskline.modules.data.description import Description
from maskline.modules.data.records import decode_mask, encode_mask
from maskline.modules.data.survey.samples import key_of
from maskline.modules.environment import in_threads
from maskline.modules.evaluation.examples import Example
from maskline.modules.evaluation.metrics import BASELINE, BLIND, CANDIDATE, IMAGE_RESULTS_FILE, result_line
from maskline.modules.evaluation.scoring import predict_for_scoring
from maskline.modules.evaluation.tfma.metric import COUNTS, Settings
from maskline.modules.exports.card import model_digest, read_card
from maskline.modules.files import digest
from maskline.modules.inference.predictor import fits_whole
from maskline.modules.inference.runtimes import SavedModel
from maskline.modules.tasks import task_of
from maskline.modules.tasks.counts import LEVELS, Predicted, count_confusion, predict_blind, translation

_CHECKSUM_BYTES = 32

_LINE = "maskline_result"
_REQUEST_IMAGES = 8
_SMALL_AREA = 4e6  # pixels; the logits of two larger images may not fit in memory


def forget_other_models(root: str, models: Iterable[Path]) -> None:
    wanted = set(map(model_digest, models))
    for folder in (folder for folder in Path(root).glob("*") if folder.name not in wanted):
        shutil.rmtree(folder, ignore_errors=True)


class PredictedMasks:
    """Threads may share one. The model is loaded only if an image is new to it."""

    def __init__(self, model: Path, root: str, data: Description) -> None:
        self._card, self._path, self._folder = read_card(model), model, os.path.join(root, model_digest(model))
        self._columns = translation(self._card.classes, data.classes)
        # Only the slower signature gives probabilities, and "is there anything?" is no question in a whole scene.
        self._with_levels = data.is_sparse or len(data.classes) == 2 or bool(self._card.objects)
        self._model: SavedModel | None = None
        self._loading = threading.Lock()
        os.makedirs(self._folder, exist_ok=True)

    def of(self, examples: Sequence[Example]) -> list[Predicted]:
        """Gives the masks of these examples, in the data's class indices."""
        pngs = [self._kept(example) for example in examples]
        new = [at for at, png in enumerate(pngs) if not png]
        for at, png in zip(new, self._predict([examples[at] for at in new]) if new else [], strict=True):
            pngs[at] = png
            with suppress(OSError), open(self._place(examples[at]), "wb") as kept:
                kept.write(hashlib.sha256(png).digest() + png)
        count = 1 + self._with_levels + bool(self._card.objects)  # the levels, and any objects, lie below the mask
        planes = (np.split(decode_mask(png), count) for png in pngs)
        return [Predicted(self._columns[mask], *others) for mask, *others in planes]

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

    def _predict(self, examples: list[Example]) -> list[bytes]:
        with self._loading:
            model = self._model = self._model or SavedModel(self._path)

        def from_pixels(example: Example) -> bytes:
            mask, *others = predict_for_scoring(model, example.raster())
            planes = [mask, *(plane for plane in others if plane is not None and self._with_levels)]
            return encode_mask(np.concatenate(planes))

        def goes_as_file(example: Example) -> bool:
            return example.is_file and not self._with_levels and fits_whole(self._card, example.mask.shape)

        files = [at for at, example in enumerate(examples) if goes_as_file(example)]
        pngs = (
            dict(zip(files, model.segment_files([examples[at].content for at in files]), strict=True)) if files else {}
        )
        return [pngs.get(at) or from_pixels(example) for at, example in enumerate(examples)]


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
        # Decoding and counting use one core, so they overlap with the network's work on other images.
        small = math.prod(self._data.largest_size) <= _SMALL_AREA
        size = _REQUEST_IMAGES if small else 1
        requests = [records[start : start + size] for start in range(0, len(records), size)]
        yield from itertools.chain.from_iterable(in_threads(self._predict, requests, 2 if small else 1))

    def _predict(self, records: list[bytes]) -> list[dict[str, Any]]:
        examples = [Example.parse(record, self._data) for record in records]
        predictions = {role: masks.of(examples) for role, masks in self._masks.items()}
        return [
            self._count(example, {role: predicted[index] for role, predicted in predictions.items()})
            for index, example in enumerate(examples)
        ]

    def _count(self, example: Example, predictions: dict[str, Predicted]) -> dict[str, Any]:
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
