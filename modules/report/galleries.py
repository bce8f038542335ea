"""Picks the test images that a person should look at, and draws them."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.labels.objects import classes_of, numbers_of
from maskline.modules.data.overlays import class_colours, thumbnail_overlay, to_rgb
from maskline.modules.evaluation.metrics import BASELINE, CANDIDATE, ImageResults, volume_of, volume_scores
from maskline.modules.tasks.counts import Predicted
from maskline.modules.tasks.matching import Matching, Side, objects_of
from maskline.modules.tasks.regions import Regions
from maskline.modules.wording import figure

if TYPE_CHECKING:
    from maskline.modules.evaluation.examples import Example
    from maskline.modules.evaluation.tfma.extractor import PredictedMasks

_ROWS, _VOLUMES = 6, 40
_SIDE, _LEAST_DETAIL = 256, 128  # pixels of a panel, and of the image that it shows at least
_OUTCOMES = ("merged", "split", "found", "false", "", "missed")  # in the order of their colours
_LEAST_LOSS, _LEAST_DOUBT = 0.01, 2e-4


@dataclass(frozen=True)
class Row:
    file: str
    note: str
    panels: list[str]  # data URIs: image, truth, candidate, and the live model if there is one
    whole: str | None  # the whole image with its label, if the panels show only a part


def image_scores(results: ImageResults, model: str) -> np.ndarray:
    """Gives each image's mIoU, over the classes in the truth or in the prediction, so that a false alarm counts."""
    hits, union, _ = results.overlaps(model)
    classes = (union > 0).sum(axis=1)
    return np.where(classes, (hits / np.maximum(union, 1)).sum(axis=1) / np.maximum(classes, 1), 1)


def image_f1s(results: ImageResults, model: str) -> np.ndarray:
    true, found, predicted, *_ = results.objects(model).sum(axis=(1, 2)).T
    return np.where(true + predicted, 2 * found / np.maximum(true + predicted, 1), 1)


def choose_images(results: ImageResults, data: Description) -> dict[str, dict[int, str]]:
    """Chooses, for each gallery, its images in order, each with a note."""

    def first(badness: np.ndarray, least: float) -> list[int]:
        """Takes one image of each group before a second, since frames of one scene fail alike."""
        ranked = [at for at in np.argsort(-badness, kind="stable").tolist() if badness[at] > least]
        leaders = {results.groups[at]: at for at in reversed(ranked)}
        chosen = sorted(ranked, key=lambda at: leaders[results.groups[at]] != at)[:_ROWS]
        return sorted(chosen, key=lambda at: -badness[at])

    name, scores_of = ("F1", image_f1s) if data.has_objects else ("mIoU", image_scores)
    ours, doubted = scores_of(results, CANDIDATE), np.array([image["doubted"] for image in results.images])
    chosen = {"worst": {at: f"{name} {ours[at]:.3f}" for at in first(1 - ours, 0)}}
    if data.has_objects:
        true, found, predicted, _, merged, split = results.objects(CANDIDATE).sum(axis=(1, 2)).T
        chosen["miscounted"] = {
            at: f"{predicted[at]:,} for {true[at]:,}: {found[at]:,} found, {merged[at]:,} merged, {split[at]:,} split"
            for at in first(np.abs(true - predicted), 0)
        }
    if data.has_volumes:
        chosen["volumes"] = _through_each_volume(results, data)
    if results.has(BASELINE):
        theirs = scores_of(results, BASELINE)
        losers = first(theirs - ours, _LEAST_LOSS)
        chosen["regressions"] = {at: f"{name} {ours[at]:.3f}, down from {theirs[at]:.3f}" for at in losers}
    chosen["mistakes"] = {
        at: f"the label may be wrong on {doubted[at]:.2%} of the image" for at in first(doubted, _LEAST_DOUBT)
    }
    return chosen


def _through_each_volume(results: ImageResults, data: Description) -> dict[int, str]:
    """Takes from each volume the slice with the most foreground. The lowest Dice comes first."""
    foreground = np.delete(results.overlaps(CANDIDATE)[1], data.background, axis=1).sum(axis=1)
    fullest = {volume_of(results.images[at]["file"]): at for at in np.argsort(foreground, kind="stable").tolist()}
    volumes = sorted(volume_scores(results, CANDIDATE, data)["volumes"], key=lambda volume: volume["mean_dice"] or 0)
    return {
        fullest[volume["file"]]: f"the volume's Dice is {figure(volume['mean_dice'])}" for volume in volumes[:_VOLUMES]
    }


def draw_galleries(
    results: ImageResults, examples: Iterable["Example"], models: Sequence["PredictedMasks"], data: Description
) -> dict[str, list[Row]]:
    chosen = choose_images(results, data)
    wanted = {
        (results.images[at]["file"], results.images[at]["picture"]): at for places in chosen.values() for at in places
    }
    drawn = {}
    for example in examples:
        if (at := wanted.get((example.file, example.picture))) is not None:
            predictions = [model.of(example) for model in models]
            drawn[at] = draw_panels(
                example.raster().pixels[..., : data.own_channels], example.labels, predictions, data
            )
    return {
        gallery: [Row(results.images[at]["file"], note, *drawn[at]) for at, note in notes.items()]
        for gallery, notes in chosen.items()
    }


def legend_of(data: Description) -> dict[str, str]:
    """Gives the colour of each foreground class."""
    colours = class_colours(len(data.classes), data.background)
    return {name: f"#{bytes(colours[at]).hex()}" for at, name in enumerate(data.class_names) if at != data.background}


def legend_of_panels(data: Description) -> dict[str, str]:
    if not data.has_objects:
        return legend_of(data)
    colours = class_colours(IGNORE, 0)
    return {name: f"#{bytes(colours[at]).hex()}" for at, name in enumerate(_OUTCOMES, start=1) if name}


def draw_panels(
    pixels: np.ndarray, labels: np.ndarray, predictions: list[Predicted], data: Description
) -> tuple[list[str], str | None]:
    """Draws an image, its labels and each prediction, the candidate's first. If it zooms in, also draws the whole."""
    masks = [classes_of(labels), *(predicted.mask for predicted in predictions)]
    colours, background = class_colours(len(data.classes), data.background), data.background
    window = (
        _window((masks[0] != masks[1]) & (masks[0] != IGNORE))
        if data.is_sparse and not data.has_objects
        else np.s_[:, :]
    )
    if data.has_objects:
        masks, colours, background = _by_outcome(labels, predictions, data.background), class_colours(IGNORE, 0), 0
    plain = _at_panel_size(pixels[window])
    pictures = [plain, *(thumbnail_overlay(plain, mask[window], colours, background) for mask in masks)]
    panels, (height, width) = [as_uri(Image.fromarray(picture)) for picture in pictures], masks[0].shape
    if masks[0][window].shape == (height, width):
        return panels, None
    step = 1 + max(height, width) // (4 * _SIDE)
    whole = Image.fromarray(thumbnail_overlay(_at_panel_size(pixels[::step, ::step]), masks[0], colours, background))
    (top, bottom, _), (left, right, _) = window[0].indices(height), window[1].indices(width)
    frame = [side * whole.width / width for side in (left, top, right - 1, bottom - 1)]
    ImageDraw.Draw(whole).rectangle(frame, outline="white", width=2)
    return panels, as_uri(whole)


def _at_panel_size(pixels: np.ndarray) -> np.ndarray:
    image = Image.fromarray(to_rgb(pixels))
    scale = _SIDE / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


def _by_outcome(labels: np.ndarray, predictions: list[Predicted], background: int) -> list[np.ndarray]:
    """Gives masks of the true and the predicted objects, in which a value is a place in _OUTCOMES, from 1."""

    def drawn(side: Side, numbers: np.ndarray, unmatched: str) -> np.ndarray:
        kinds = {"merged": side.merged, "split": side.split, "found": side.partners > 0}
        values = np.select(
            list(kinds.values()), [1 + _OUTCOMES.index(name) for name in kinds], 1 + _OUTCOMES.index(unmatched)
        )
        gap = 1 + max(numbers.shape) // _SIDE  # or neighbours of one colour would look like one object
        is_gap = ndimage.maximum_filter(numbers, 2 * gap - 1) > numbers
        return ((values * (side.areas > 0)).astype(np.uint8)[numbers] * ~is_gap).astype(np.uint8)

    objects = [objects_of(predicted, background) for predicted in predictions]
    matchings = [
        Matching.of(labels, predicted.mask, numbers) for predicted, numbers in zip(predictions, objects, strict=True)
    ]
    truth = drawn(matchings[0].true, numbers_of(labels), "missed")
    return [
        truth,
        *(drawn(matching.predicted, numbers, "false") for matching, numbers in zip(matchings, objects, strict=True)),
    ]


def _window(wrong: np.ndarray) -> tuple[slice, slice]:
    """Gives a square around the largest mistake, which would be a speck in the whole image."""
    regions = Regions.of(wrong)
    if not len(regions.areas):
        return np.s_[:, :]
    places = np.nonzero(regions.labels == 1 + regions.areas.argmax())
    side = max(_LEAST_DETAIL, round(1.5 * max(int(np.ptp(axis)) for axis in places)))
    rows, columns = (
        int(np.clip((axis.min() + axis.max() - side) // 2, 0, max(0, length - side)))
        for axis, length in zip(places, wrong.shape, strict=True)
    )
    return np.s_[rows : rows + side, columns : columns + side]


def as_uri(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
