"""Converts a SavedModel, and gives back only a file that keeps its masks, or in int8 its scores."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from maskline.modules import events
from maskline.modules.config.gate import GateConfig
from maskline.modules.config.model import ModelConfig
from maskline.modules.config.schema import Config
from maskline.modules.conversion.onnx_library import convert_with_library
from maskline.modules.data.decoding.rasters import Raster, UnreadableError
from maskline.modules.data.description import Description
from maskline.modules.evaluation.gate.measures import Rival, measures_for
from maskline.modules.evaluation.gate.rules import check_drops
from maskline.modules.evaluation.gate.verdict import shared_classes
from maskline.modules.evaluation.labelled_data import Labelled, LabelledData
from maskline.modules.evaluation.metrics import BASELINE, CANDIDATE
from maskline.modules.evaluation.scoring import Scorer, predict_for_scoring
from maskline.modules.events import Listener, ignore, with_progress
from maskline.modules.exports.card import model_digest, read_card
from maskline.modules.exports.export_file import Export, ExportCard, ExportError, Format, Origin, in_one_line, seal
from maskline.modules.inference.agreement import compare
from maskline.modules.inference.latency import network_seconds
from maskline.modules.inference.model import Model, StoredModel
from maskline.modules.inference.runtimes import SavedModel, Segmenter
from maskline.modules.tasks import task_of
from maskline.modules.tasks.counts import translation
from maskline.modules.tasks.decoding import margins
from maskline.modules.wording import counted, figure

if TYPE_CHECKING:
    import keras

_MOST_LOST = 0.01  # of the float model's mIoU
_RULES = ("gate.max_class_drop", "gate.max_region_drop", "gate.max_f1_drop", "gate.max_count_error_rise")

_TIMED_WINDOWS = 8
_MOST_SHIFT = 1.0  # of a score; those of good parts spread over about ten


@dataclass(frozen=True)
class Scores:
    images: int
    differing: float  # of the pixels
    miou: float
    float_miou: float


def require_score(
    original: Segmenter, copy: Segmenter, pairs: Iterable[Labelled], data: Description, rules: GateConfig
) -> Scores:
    models, columns = {BASELINE: original, CANDIDATE: copy}, translation(original.card.classes, data.classes)
    scorer, differing, pixels = Scorer(data), 0, 0
    for pair in pairs:
        try:
            predictions = {
                role: predict_for_scoring(model, pair.image).translated(columns) for role, model in models.items()
            }
        except UnreadableError as error:
            raise ExportError(f"{pair.file} {error}") from error
        masks = {role: predicted.mask for role, predicted in predictions.items()}
        scorer.add(pair.labels, predictions, file=pair.file, group=pair.group, slices=pair.slices)
        differing, pixels = differing + int((masks[BASELINE] != masks[CANDIDATE]).sum()), pixels + pair.mask.size
    if not scorer:
        raise ExportError("there is no image to score it on")

    before, after = (scorer.metrics()[role]["miou"] for role in models)
    reasons = []
    if before is None or after is None or not after >= (1 - _MOST_LOST) * before:
        reasons.append(f"mIoU falls from {figure(before, 4)} to {figure(after, 4)}, by more than {_MOST_LOST:.0%}")
    rival = Rival(BASELINE, "the float model", shared_classes(original.card, data))
    results = scorer.results()
    reasons += [
        f"the {check.measure} falls from {figure(check.their_value, 4)} to {figure(check.value, 4)} "
        f"({check.rule} is {check.limit:g})"
        for check in check_drops(results, measures_for(results, data, rival), rival, rules)
        if check.outcome == "failed" and check.rule in _RULES
    ]
    if reasons:
        raise ExportError(f"on {counted(len(scorer), 'validation image')}, {'; '.join(reasons)}")
    return Scores(len(scorer), differing / pixels, after, before)


def to_litert(model: SavedModel) -> bytes:
    import tensorflow as tf

    geometry = model.card.geometry
    size = geometry.size if geometry.mode == "resize" else (None, None)
    signature = [tf.TensorSpec([1, *size, model.card.channels], name="image")]
    function = tf.function(lambda image: {"logits": model.logits(image)}, signature, autograph=False)
    try:
        return tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function()], function).convert()
    except Exception as error:  # the converter's own kind is private
        raise ExportError(f"TensorFlow can't convert this network ({in_one_line(error)})") from error


@dataclass(frozen=True)
class Made:
    export: Export
    figures: dict[str, Any] = field(default_factory=dict)  # of an int8 model


def make_export(
    stored: StoredModel, kind: Format, data: LabelledData, config: Config, listener: Listener = ignore
) -> Made:
    original, count = SavedModel(stored.path), config.export.check_images
    listener(events.step("Converting"))
    network = to_litert(original) if kind == "litert" else _onnx_of(stored)
    pairs = data.spread("validation", "Checking", listener, count)
    checked = checked_export(
        network, "litert" if kind == "litert" else "onnx", original, (pair.image for pair in pairs)
    )
    return _to_int8(checked, stored.path, data, config, listener) if kind == "onnx-int8" else Made(checked)


def checked_export(network: bytes, kind: Format, original: SavedModel, images: Iterable[Raster]) -> Export:
    card = ExportCard(**dict(original.card), export=Origin(format=kind, saved_model=model_digest(original.path)))
    agreement = compare(original, _loaded(network, card, original.path), images).require()
    return _with_record(network, card, agreement.images, agreement.differing)


def _with_record(network: bytes, card: ExportCard, images: int, differing: float) -> Export:
    origin = card.export.model_copy(update={"checked_images": images, "differing_share": differing})
    return seal(network, card.model_copy(update={"export": origin}))


def _loaded(network: bytes, card: ExportCard, path: Path) -> Model:
    try:
        return Model(StoredModel.of(seal(network, card), path))
    except Exception as error:  # each runtime has its own kinds
        raise ExportError(f"it can't be loaded ({in_one_line(error)})") from error


def _onnx_of(stored: StoredModel) -> bytes:
    """Takes the folder's own graph if it is sound, since the code that built the network wrote it."""
    import onnx

    if stored.export:
        graph = onnx.load_from_string(stored.export.content)
        del graph.metadata_props[:]
        return graph.SerializeToString()
    from maskline.modules.exports.onnx_graph import to_onnx

    try:
        return to_onnx(rebuilt_network(stored.path), stored.card)
    except ExportError:
        return convert_with_library(stored.path)


def rebuilt_network(model: Path) -> "keras.Model":
    """Builds the Keras network of a SavedModel's folder."""
    from maskline.modules.exports.saved_model import stored_weights
    from maskline.modules.models.network import ARCHITECTURES, set_weights

    card = read_card(model)
    if card.network.get("architecture", "unet") not in (*ARCHITECTURES, "none"):  # a card may never name code to run
        raise ExportError("the network is not one of Maskline's own")
    network = task_of(card).network(ModelConfig(**card.network), card)
    set_weights(network, stored_weights(model))
    return network


def _require_same_scores(exact: Model, quick: Model, windows: list[np.ndarray]) -> None:
    """The prototypes have learned the validation images, so no mask of those would show that scores have drifted."""

    def peak(model: Model, window: np.ndarray) -> float:
        return float(margins(model.network(window)[0].transpose(2, 0, 1), model.card.background).max())

    shift = np.mean([abs(peak(quick, window) - peak(exact, window)) for window in windows])
    if shift > _MOST_SHIFT:
        raise ExportError(f"the parts' scores move by about {shift:.1f}, so it would flag other parts")


def _to_int8(source: Export, path: Path, data: LabelledData, config: Config, listener: Listener) -> Made:
    from maskline.modules.conversion.quantisation import quantise, window_of

    pairs = data.spread("train", "Reading", listener, config.export.calibration_images)
    windows = [window_of(pair.image, pair.mask, source.card, data.description.background) for pair in pairs]
    if not windows:
        raise ExportError("there is no training image to calibrate it on")
    card = source.card.model_copy(update={"export": source.card.export.model_copy(update={"format": "onnx-int8"})})
    exact = Model(StoredModel.of(source, path))

    def attempt(weight_bits: int) -> tuple[bytes, Model, Scores]:
        network = quantise(source, with_progress(windows, "Calibrating", len(windows), listener), weight_bits)
        quick, scored = _loaded(network, card, path), data.spread("validation", "Scoring", listener)
        if card.has_prototypes:
            _require_same_scores(exact, quick, windows[:_TIMED_WINDOWS])
        return network, quick, require_score(exact, quick, scored, data.description, config.gate)

    try:
        network, quick, scores = attempt(7)
    except ExportError as error:
        text = f"The fastest int8 model (7-bit weights) is not good enough: {error}. Trying a slower one (8-bit)."
        listener(events.note(text))
        network, quick, scores = attempt(8)
    before, after = network_seconds([exact.network, quick.network], windows[:_TIMED_WINDOWS])
    figures = {"calibration_images": len(windows), "miou": scores.miou, "float_miou": scores.float_miou}
    made = _with_record(network, card, scores.images, scores.differing)
    return Made(made, figures | {"speedup": round(before / after, 2)})
