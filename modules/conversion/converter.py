"""Converts a SavedModel, and gives back only a file that has passed its check."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maskline.modules.config.schema import Config
from maskline.modules.conversion.labelled_images import LabelledData
from maskline.modules.conversion.onnx_library import convert_with_library
from maskline.modules.conversion.timing import network_seconds
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.events import Listener, ignore, with_progress
from maskline.modules.exports.card import model_digest
from maskline.modules.exports.export_file import Export, ExportCard, ExportError, Format, Origin, in_one_line, seal
from maskline.modules.inference.agreement import compare
from maskline.modules.inference.model import Model
from maskline.modules.inference.stored_model import StoredModel
from maskline.modules.inference.tensorflow_runtime import SavedModel

_TIMED_WINDOWS = 8


@dataclass(frozen=True)
class Made:
    export: Export
    figures: dict[str, Any] = field(default_factory=dict)  # of an int8 model


def make_export(
    stored: StoredModel, kind: Format, data: LabelledData, config: Config, listener: Listener = ignore
) -> Made:
    original, count = SavedModel(stored.path), config.export.check_images
    listener({"kind": "step", "name": "Converting", "finished": False})
    if kind == "litert":
        from maskline.modules.conversion.litert import to_litert

        network = to_litert(original)
    else:
        network = _onnx_of(stored)
    pairs = data.spread("validation", "Checking", listener, count)
    checked = checked_export(network, "litert" if kind == "litert" else "onnx", original, (own.image for own in pairs))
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
    """The folder's own graph where that is sound, since it was written by the code that built the network."""
    import onnx

    if stored.export:
        graph = onnx.load_from_string(stored.export.content)
        del graph.metadata_props[:]
        return graph.SerializeToString()
    from maskline.modules.exports.onnx_graph import to_onnx
    from maskline.modules.exports.saved_model import rebuilt_network

    try:
        return to_onnx(rebuilt_network(stored.path), stored.card)
    except ExportError:
        return convert_with_library(stored.path)


def _to_int8(source: Export, path: Path, data: LabelledData, config: Config, listener: Listener) -> Made:
    from maskline.modules.conversion.quantisation import quantise, window_of
    from maskline.modules.conversion.score_check import Scores, require_score

    pairs = data.spread("train", "Reading", listener, config.export.calibration_images)
    windows = [window_of(own.image, own.mask, source.card, data.description.background) for own in pairs]
    if not windows:
        raise ExportError("there is no training image to calibrate it on")
    card = source.card.model_copy(update={"export": source.card.export.model_copy(update={"format": "onnx-int8"})})
    exact = Model(StoredModel.of(source, path))

    def attempt(weight_bits: int) -> tuple[bytes, Model, Scores]:
        network = quantise(source, with_progress(windows, "Calibrating", len(windows), listener), weight_bits)
        quick, scored = _loaded(network, card, path), data.spread("validation", "Scoring", listener)
        return network, quick, require_score(exact, quick, scored, data.description, config.gate)

    try:
        network, quick, scores = attempt(7)
    except ExportError as error:
        text = f"The fastest int8 model (7-bit weights) is not good enough: {error}. Trying a slower one (8-bit)."
        listener({"kind": "note", "text": text})
        network, quick, scores = attempt(8)
    before, after = network_seconds([exact.network, quick.network], windows[:_TIMED_WINDOWS])
    figures = {"calibration_images": len(windows), "miou": scores.miou, "float_miou": scores.float_miou}
    made = _with_record(network, card, scores.images, scores.differing)
    return Made(made, figures | {"speedup": round(before / after, 2)})
