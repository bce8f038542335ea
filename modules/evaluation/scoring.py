"""Scores models and folders of masks outside the pipeline, with the counts that the Evaluator makes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.masks import Annotation, MaskFile, RawMask
from maskline.modules.data.decoding.rasters import Raster, UnreadableError
from maskline.modules.data.decoding.stacks import open_stack, why_not_aligned
from maskline.modules.data.decoding.volumes import MaskSlice
from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE, UNKNOWN, LabelClass, Labels
from maskline.modules.data.labels.objects import classes_of, objects_in
from maskline.modules.data.records import RecordMaker
from maskline.modules.data.sources.tree import Tree, fold, stem
from maskline.modules.data.survey.samples import Sample, Survey, key_of, slices_of, telling_keys
from maskline.modules.errors import InputError
from maskline.modules.evaluation.metrics import (
    BLIND,
    CANDIDATE,
    OVERALL,
    ImageResults,
    Metrics,
    result_line,
    sliced_metrics,
    volume_scores,
)
from maskline.modules.events import Listener, with_progress
from maskline.modules.inference.batch.image_writers import read_stamp
from maskline.modules.inference.batch.jobs import OBJECTS_FOLDER
from maskline.modules.inference.predictor import fits_whole, segment_in_bands
from maskline.modules.inference.runtimes import Segmenter
from maskline.modules.tasks import task_of
from maskline.modules.tasks.counts import (
    Counts,
    Predicted,
    add_counts,
    class_votes,
    count_confusion,
    levels_of,
    predict_blind,
    score,
    translation,
)
from maskline.modules.wording import counted

Predictor = Callable[[Sample, Raster], Predicted]  # in the data's class indices


class Scorer:
    """Counts each image's predictions, by role, and adds them up over all images and over each slice."""

    def __init__(self, data: Description) -> None:
        self._data, self._lines = data, list[str]()
        self._totals: dict[str, dict[str, Counts]] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def add(
        self,
        labels: np.ndarray,
        predictions: dict[str, Predicted],
        *,
        file: str,
        group: str,
        slices: Sequence[str],
        picture: str = "",
    ) -> None:
        truth = task_of(self._data).truth(labels, self._data)
        counts = {role: truth.count(predicted) for role, predicted in predictions.items()}
        for role, name in itertools.product(counts, (OVERALL, *slices)):
            by_slice = self._totals.setdefault(role, {})
            by_slice[name] = add_counts(by_slice.get(name, {}), counts[role])
        self._lines.append(result_line({"file": file, "group": group, "slices": slices, "picture": picture}, counts))

    def metrics(self) -> dict[str, Metrics]:
        results = self.results() if self._data.has_volumes else None
        return {
            role: sliced_metrics(by_slice, self._data) | (volume_scores(results, role, self._data) if results else {})
            for role, by_slice in self._totals.items()
        }

    def results(self) -> ImageResults:
        return ImageResults(self._lines, len(self._data.classes))


def predict_for_scoring(model: Segmenter, raster: Raster) -> Predicted:
    """Predicts in the model's class indices. It keeps two bytes for each pixel, however many classes there are."""
    background = model.card.background
    if fits_whole(model.card, raster.pixels.shape):
        prediction = model.segment(raster)
        return Predicted(prediction.mask, levels_of(prediction.probabilities, background), prediction.objects)
    levels = np.empty(raster.pixels.shape[:2], np.uint8)

    def note_levels(rows: slice, probabilities: np.ndarray) -> None:
        levels[rows] = levels_of(probabilities, background)

    drawn = segment_in_bands(model, raster, note_levels)
    return Predicted(drawn.mask(), levels, drawn.objects())


def score_samples(model: Segmenter, survey: Survey, samples: list[Sample], listener: Listener) -> Metrics:
    return count_samples({CANDIDATE: predictor_of(model, survey)}, survey, samples, listener)[0][CANDIDATE]


def predictor_of(model: Segmenter, survey: Survey) -> Predictor:
    columns = translation(model.card.classes, survey.require_sound().classes)

    def predict(_: Sample, image: Raster) -> Predicted:
        return predict_for_scoring(model, image).translated(columns)

    return predict


def count_samples(
    predictors: dict[str, Predictor],
    survey: Survey,
    samples: list[Sample],
    listener: Listener,
    with_blind: bool = False,
) -> tuple[dict[str, Metrics], ImageResults]:
    """Scores the `predictors`, by role. `with_blind` also scores the guess that ignores the image."""
    encoder = RecordMaker.of(survey)
    data, keys = encoder.description, telling_keys(slices_of(sample.pair, sample.facts) for sample in samples)
    commonest, classes = _commonest_classes(survey, samples) if with_blind else None, len(data.classes)
    scorer, blind_confusion = Scorer(data), np.zeros((classes, classes + 1), np.int64)
    for sample in with_progress(samples, "Scoring", len(samples), listener):
        image, labels = encoder.read_labels(sample)
        scorer.add(
            labels,
            {role: predict(sample, image) for role, predict in predictors.items()},
            file=sample.pair.file_name(len(survey.labels)),
            group=sample.pair.unit(len(survey.labels)),
            slices=sorted({name for name in slices_of(sample.pair, sample.facts) if key_of(name) in keys}),
            picture=sample.facts.image_digest.hex(),
        )
        if commonest is not None:
            blind_confusion += count_confusion(classes_of(labels), predict_blind(commonest, *labels.shape), classes)
    blind = {BLIND: score(blind_confusion, data.class_names)} if with_blind else {}
    return scorer.metrics() | blind, scorer.results()


def _commonest_classes(survey: Survey, scored: list[Sample]) -> np.ndarray:
    """Finds each position's commonest class in the training masks that are not scored; with none, the commonest of
    all."""
    encoder, taken = RecordMaker.of(survey), set(map(id, scored))
    training = [sample for sample in survey.samples if sample.split == "train" and id(sample) not in taken]
    pixels = encoder.description.pixels
    if not training:
        return np.full((1, 1), np.argmax(pixels), np.uint8)
    votes = sum(class_votes(encoder.read(sample)[1], len(pixels)) for sample in training)
    return np.argmax(votes, axis=-1).astype(np.uint8)


class MaskFolder:
    def __init__(self, folder: Path, survey: Survey, samples: list[Sample]) -> None:
        """Finds every sample's mask at once. To pass one over would flatter the model."""
        self._folder = folder
        self._survey, self._data, self._files = survey, survey.require_sound(), _masks_for(samples, folder)

    def __call__(self, sample: Sample, image: Raster) -> Predicted:
        """Reads the sample's mask, in the data's class indices."""
        file, (height, width) = self._files[sample.pair.image], image.pixels.shape[:2]
        try:
            mask = _mask_in(file, sample).read(height, width)
        except UnreadableError as error:
            raise InputError(f"{file} {error}.\nPredict this image again.") from error
        if mask.values.shape != (height, width):
            raise InputError(
                f"{file} is {mask.values.shape[1]}x{mask.values.shape[0]}, but {sample.pair.image} is "
                f"{width}x{height}.\nSave each predicted mask at its image's size."
            )
        labels, positions = self._labels_for(file, mask, sample)
        objects = self._objects_of(file, mask, labels, sample) if self._data.has_objects else None
        indices = labels.apply(mask)
        if indices.min() == UNKNOWN:
            known = ", ".join(f"{codes.show(item.codes[0])} for {item.name}" for item in labels.classes)
            raise InputError(
                f"{file} has the value {codes.show_some(np.unique(mask.values[indices == UNKNOWN]).tolist())}, "
                f"which is no class of the data.\nSave the predicted masks in these values: {known}."
            )
        # A model can't ignore a pixel: that counts as a class that the data doesn't have.
        return Predicted(
            np.where(positions == IGNORE, len(self._data.classes), positions).astype(np.uint8)[indices], objects=objects
        )

    def _objects_of(self, file: Path, mask: RawMask, labels: Labels, sample: Sample) -> np.ndarray | None:
        """Reads the objects that `predict` wrote beside a mask, or takes those of a mask that numbers them."""
        beside = self._folder / OBJECTS_FOLDER / file.relative_to(self._folder)
        beside = beside if sample.pair.in_volume else beside.with_suffix(".tif")
        if read_stamp(file) is not None and read_stamp(beside) == read_stamp(file):
            return _mask_in(beside, sample).read(*mask.values.shape).values
        return objects_in(mask, (mask.values != 0).view(np.uint8), 0, True).numbers if labels.numbered else None

    def _labels_for(self, file: Path, mask: RawMask, sample: Sample) -> tuple[Labels, np.ndarray]:
        """Says how to read a mask, and gives the position of each of its classes among the data's."""
        data, source = self._data, sample.pair.source
        if read_stamp(file) is not None:  # `predict` writes the model's values, whatever this source's are
            values = [codes.from_value(item.value) for item in data.classes]
        elif len(data.classes) == 2 and data.classes[data.background].value == 0 and mask.values.max() == 1:
            values = [int(at != data.background) for at in range(2)]  # a mask of true and false
        else:
            labels = self._survey.labels[source]
            strict = labels if labels.others == "foreground" else replace(labels, others="error")
            return strict, self._survey.class_list.lookup(source)
        classes = tuple(LabelClass(name, (value,)) for name, value in zip(data.class_names, values, strict=True))
        return Labels(classes, by_index=True), np.arange(IGNORE + 1)


def _mask_in(file: Path, sample: Sample) -> Annotation:
    if not (cut := sample.pair.in_volume):
        return MaskFile(str(file))
    image, stack = cut.volume.stacks[0], open_stack(str(file))
    stack = stack and stack.named("Z" if "Z" in image.axes and "Z" not in stack.axes else "T")
    if not stack or (reason := why_not_aligned(image, stack)):
        raise UnreadableError(f"does not fit {image.path}: {reason if stack else 'it is a single image'}")
    return MaskSlice(str(file), replace(cut.volume, stacks=(stack,)), cut.index)


def _masks_for(samples: list[Sample], folder: Path) -> dict[str, Path]:
    """Finds each image's mask. That is named for the image's path from some folder on, and the longest such name
    wins."""
    files = sorted(Tree(folder).images_in(""), key=lambda file: file.lower().endswith(".png"))
    by_name = {fold(str(PurePosixPath(file).with_name(stem(file)))): folder / file for file in files}
    found: dict[str, Path] = {}
    owners: dict[Path, str] = {}
    for image in (sample.pair.image for sample in samples):
        parts = Path(image).absolute().with_name(stem(image)).parts
        names = (fold("/".join(parts[start:])) for start in range(1, len(parts)))
        if file := next((by_name[name] for name in names if name in by_name), None):
            found[image] = file
            if (other := owners.setdefault(file, image)) != image:
                raise InputError(
                    f"{file} could be the mask of {other} or of {image}.\n"
                    "Keep the masks in subfolders that are named as the images' are."
                )
    if missing := [sample.pair.image for sample in samples if sample.pair.image not in found]:
        raise InputError(
            f"{folder} has no mask for {len(missing):,} of {counted(len(samples), 'image')}, such as {missing[0]}.\n"
            f"Give each a PNG of the same name, such as {Path(missing[0]).stem}.png. To compare on fewer, use --split."
        )
    return found
