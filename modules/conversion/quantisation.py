"""Makes an int8 ONNX graph from a float one, with onnxruntime's quantisation."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np
import onnx

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.exports.card import Card
from maskline.modules.exports.export_file import Export
from maskline.modules.inference.predictor import at_working_size
from maskline.modules.inference.runtimes import import_onnxruntime
from maskline.modules.inference.scenes import Scene
from maskline.modules.models.encoders import PREFIX

_SIDE = 384  # of a calibration window, for a model that works in tiles
_QUANTISED = ["Conv", "ConvTranspose", "Add", "Relu", "MaxPool", "Concat", "Resize"]


def window_of(image: Raster, mask: np.ndarray, card: Card, background: int) -> np.ndarray:
    """Cuts what the network is given of this image: all of it, or a part around some foreground."""
    scene = at_working_size(Scene.of(image, card), card.geometry)
    if card.geometry.mode == "resize":
        return scene.rows(0, scene.size[0])[None].astype(np.float32)
    spots = np.flatnonzero(mask != background)
    centre = np.unravel_index(spots[len(spots) // 2], mask.shape) if len(spots) else np.array(mask.shape) // 2
    top, left = (
        int(np.clip(at * card.geometry.scale - _SIDE // 2, 0, max(0, side - _SIDE)))
        for at, side in zip(centre, scene.size, strict=True)
    )
    return scene.rows(top, min(top + _SIDE, scene.size[0]))[None, :, left : left + _SIDE].astype(np.float32)


def quantise(export: Export, windows: Iterable[np.ndarray], weight_bits: int = 7) -> bytes:
    """Quantises the graph. Signed 8-bit weights would overflow without VNNI; unsigned ones don't, but are slower."""
    onnxruntime = import_onnxruntime()
    from onnxruntime import quantization

    feeds = ({"image": window} for window in windows)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as scratch, _quietly(Path(scratch, "log")):
        folded, result = Path(scratch, "folded.onnx"), Path(scratch, "int8.onnx")
        options = onnxruntime.SessionOptions()  # folds constants, and padding into the convolutions
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded)
        onnxruntime.InferenceSession(export.content, options, ["CPUExecutionProvider"])
        graph = onnx.load(folded)
        del graph.metadata_props[:]
        weights = {
            "per_channel": True,
            "reduce_range": weight_bits == 7,
            "weight_type": quantization.QuantType.QInt8 if weight_bits == 7 else quantization.QuantType.QUInt8,
        }
        if any(node.op_type == "LayerNormalization" for node in graph.graph.node):
            # Nearly all its work is in products of matrices, whose inputs vary too much for a fixed range.
            quantization.quantize_dynamic(graph, result, ["MatMul"], nodes_to_exclude=_positions(graph), **weights)
        else:
            quantization.quantize_static(
                graph,
                result,
                Reader(),
                op_types_to_quantize=_QUANTISED,
                nodes_to_exclude=_kept_in_float(graph),
                activation_type=quantization.QuantType.QUInt8,
                **weights,
            )
        return result.read_bytes()


def _kept_in_float(graph: onnx.ModelProto) -> list[str]:
    """Names the layers that stay floats: the first, as pixels may have 16 bits, and the last, for fine thresholds."""
    nodes = list(graph.graph.node)
    convolutions = [node.name for node in nodes if node.op_type == "Conv"]
    last = [node.name for node in nodes if node.name.startswith(("head/", "enlarge/"))]
    return [*convolutions[:1], *convolutions[-1:], *last]


def _positions(graph: onnx.ModelProto) -> list[str]:
    return [node.name for node in graph.graph.node if f"{PREFIX}embedding/" in node.name]


@contextmanager
def _quietly(log: Path) -> Iterator[None]:
    """Silences the quantiser, which prints advice and logs to the root logger."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with log.open("w") as file, redirect_stdout(file):
            yield
    finally:
        logging.disable(level)
