"""Writes a network as an ONNX graph, layer by layer, with the channels first. It refuses a layer that it doesn't know.

tf2onnx takes over ten seconds for a ResNet, in every run, and leaves transposes that slow each image down.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import keras
import numpy as np
from keras import layers
from onnx import TensorProto, helper, numpy_helper

from maskline.modules.exports.card import Card
from maskline.modules.exports.export_file import FEATURES_NAME, ONNX_OPSET, ExportError
from maskline.modules.models import anomalies, transformer
from maskline.modules.models.folding import can_fold, folded
from maskline.modules.models.layers import BatchNorm, ConcatenatedReLU, CropLike, Enlarge, FromOneLogit, PadToMultiple
from maskline.modules.models.network import deepest_features

_CONVOLUTION = ("kernel_size", "strides", "padding", "use_bias", "activation")
# Every other option must have its default. A subclass may compute something else, so it needs its own entry.
_TRANSLATED: dict[type, tuple[str, ...]] = {
    layers.Conv2D: (*_CONVOLUTION, "filters", "dilation_rate", "groups"),
    layers.Conv2DTranspose: (*_CONVOLUTION, "filters"),
    layers.SeparableConv2D: (*_CONVOLUTION, "filters", "dilation_rate", "depth_multiplier"),
    layers.DepthwiseConv2D: (*_CONVOLUTION, "dilation_rate", "depth_multiplier"),
    layers.MaxPooling2D: ("pool_size", "strides", "padding"),
    layers.BatchNormalization: ("epsilon",),
    BatchNorm: ("epsilon",),
    layers.GroupNormalization: ("groups", "epsilon"),
    layers.Activation: ("activation",),
    layers.LeakyReLU: ("negative_slope",),
    layers.PReLU: ("shared_axes",),
    layers.Add: (),
    layers.Concatenate: (),
    layers.UpSampling2D: ("size", "interpolation"),
    layers.ZeroPadding2D: ("padding",),
    ConcatenatedReLU: ("axis",),
    FromOneLogit: (),
    Enlarge: ("factor",),
    PadToMultiple: ("multiple",),
    CropLike: ("axis",),
    anomalies.Resize: ("size",),
    anomalies.NearestPrototype: ("count", "factor"),
    anomalies.AddFlaws: (),
    anomalies.Fusion: ("classes", "background"),
    transformer.ToTokens: (),
    transformer.ToGrid: ("skipped",),
    transformer.Embedding: ("side", "largest_side"),
    transformer.LayerNorm: (),
    transformer.Scale: (),
    transformer.Linear: ("width", "gelu", "initialiser"),
    transformer.Attention: ("heads",),
}
_ONLY_FOR_TRAINING = ("trainable", "momentum", "synchronized", "_initializer", "_regularizer", "_constraint")

Add = Callable[..., str]  # adds a node to the graph

_IR_VERSION = 8  # that of the opset
_ACTIVATIONS = {keras.activations.relu: "Relu", keras.activations.selu: "Selu", keras.activations.elu: "Elu"}


def require_translatable(layer: Any) -> None:
    if type(layer) not in _TRANSLATED:
        raise refusal(layer, f"the type {type(layer).__name__}")
    options = layer.get_config()
    plain = type(layer)(**{key: options[key] for key in ("name", *_TRANSLATED[type(layer)])}).get_config()
    if "axis" in options:  # it must be that of the channels, which has two numbers
        plain["axis"] = 3 if options["axis"] == 3 else -1
    if getattr(layer, "output_padding", None) is not None:  # Keras leaves it out of the config
        options["output_padding"] = layer.output_padding
    for key, value in options.items():
        if value != plain.get(key) and not key.endswith(_ONLY_FOR_TRAINING):
            raise refusal(layer, f"{key}={layer.dtype_policy.name if key == 'dtype' else value}")


def refusal(layer: Any, finding: str) -> ExportError:
    return ExportError(f"the layer {layer.name} has {finding}, which Maskline can't write as ONNX")


def translate_for_tokens(add: Add, layer: Any, weights: Sequence[np.ndarray], x: str, *others: str) -> str:
    match layer:
        case transformer.ToTokens():
            return _tokens_of(add, x)
        case transformer.ToGrid():
            x = add("Slice", x, [layer.skipped], [2**31], [1]) if layer.skipped else x
            shape = add("Concat", [0, 0], add("Shape", others[0], start=2), axis=0)  # 0 keeps that side
            return add("Reshape", add("Transpose", x, perm=[0, 2, 1]), shape)
        case transformer.Embedding():
            return _embedding(add, layer, x, *weights)
        case transformer.LayerNorm():
            return add("LayerNormalization", x, *weights, epsilon=transformer.NORM_EPSILON)
        case transformer.Scale():
            return add("Mul", x, weights[0])
        case transformer.Linear():
            x = add("Add", add("MatMul", x, weights[0]), weights[1])
            # In the order of operations that runtimes recognise, and fuse.
            return (
                add("Mul", add("Mul", x, add("Add", add("Erf", add("Div", x, 2**0.5)), 1.0)), 0.5) if layer.gelu else x
            )
        case transformer.Attention():
            return _attention(add, layer, x)
    raise refusal(layer, f"the type {type(layer).__name__}")


def _tokens_of(add: Add, grid: str) -> str:
    return add("Transpose", add("Reshape", grid, [0, 0, -1]), perm=[0, 2, 1])


def _embedding(add: Add, layer: Any, grid: str, positions: np.ndarray, class_token: np.ndarray) -> str:
    table = add("Identity", transformer.resizing_table(layer.side, layer.largest_side))

    def resizing(axis: int) -> str:
        size = add("Shape", grid, start=axis, end=axis + 1)
        end = add("Div", add("Mul", size, add("Add", size, 1)), 2)
        return add("Slice", table, add("Sub", end, size), end, [0])

    rows = add("Reshape", add("MatMul", resizing(2), positions.reshape(layer.side, -1)), [0, layer.side, -1])
    resized = add("Reshape", add("MatMul", resizing(3), rows), [1, -1, len(class_token)])
    first = add("Expand", class_token[None, None], add("Concat", add("Shape", grid, end=1), [1, 1], axis=0))
    return add("Concat", first, add("Add", _tokens_of(add, grid), resized), axis=1)


def _attention(add: Add, layer: Any, x: str) -> str:
    width = layer.output.shape[-1]

    def by_head(part: int, order: list[int]) -> str:
        piece = add("Slice", x, [part * width], [(part + 1) * width], [2])
        return add("Transpose", add("Reshape", piece, [0, 0, layer.heads, width // layer.heads]), perm=order)

    queries = add("Mul", by_head(0, [0, 2, 1, 3]), (width // layer.heads) ** -0.5)
    shares = add("Softmax", add("MatMul", queries, by_head(1, [0, 2, 3, 1])), axis=-1)
    mixed = add("Transpose", add("MatMul", shares, by_head(2, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return add("Reshape", mixed, [0, 0, width])


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.scope = "input"

    def __call__(self, operation: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node, and gives the name of its result. An input is the name of a result, or values."""
        name, names = f"{self.scope}/{operation}_{len(self.nodes)}", list(inputs)
        for at, values in enumerate(inputs):
            if not isinstance(values, str):
                array, names[at] = np.asarray(values), f"{name}_{at}"
                array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
                self.constants.append(numpy_helper.from_array(array, names[at]))
        self.nodes.append(helper.make_node(operation, names, [name], name, **attributes))
        return name


def to_onnx(network: keras.Model, card: Card) -> bytes:
    """Writes the graph from `image`, raw pixels at the working size, to `logits`.

    `network` has its channels last. Raises ExportError if it has a part that can't be translated exactly.
    """
    add, (mean, deviation) = _Graph(), (card.normalisation.mean, card.normalisation.deviation)
    planes = add("Transpose", "image", perm=[0, 3, 1, 2])
    planes = add("Div", add("Sub", planes, np.reshape(mean, (-1, 1, 1))), np.reshape(deviation, (-1, 1, 1)))
    results = {network.inputs[0].name: planes}
    readers = defaultdict(list)

    def result_of(tensor: keras.KerasTensor) -> str:
        if tensor.name not in results:
            raise ExportError(
                "the network uses a layer twice, or computes outside its layers, which Maskline can't write as ONNX"
            )
        return results[tensor.name]

    for layer in network.layers[1:]:
        require_translatable(layer)
        for tensor in keras.tree.flatten(layer.input):
            readers[tensor.name].append(layer)
    for layer in (layer for layer in network.layers[1:] if layer.output.name not in results):
        add.scope, inputs = layer.name, [result_of(tensor) for tensor in keras.tree.flatten(layer.input)]
        match layer, readers[layer.output.name]:
            case _, [norm] if can_fold(layer, norm):
                # Or the runtime would fold them each time that it starts.
                results[norm.output.name] = _translate(add, layer, folded(layer, norm), *inputs)
            case _:
                weights = [weight.numpy() for weight in layer.weights]
                results[layer.output.name] = _translate(add, layer, weights, *inputs)
    add.nodes.append(helper.make_node("Transpose", [result_of(network.outputs[0])], ["logits"], perm=[0, 2, 3, 1]))
    if card.keeps_features and (features := deepest_features(network)) is not None:
        add.nodes.append(helper.make_node("Identity", [result_of(features)], [FEATURES_NAME]))

    size = card.geometry.size if card.geometry.mode == "resize" else ("height", "width")
    image, logits = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *size, depth])
        for name, depth in (("image", card.channels), ("logits", network.output.shape[-1]))
    )
    graph = helper.make_graph(add.nodes, network.name, [image], [logits], add.constants)
    versions = {"opset_imports": [helper.make_opsetid("", ONNX_OPSET)], "ir_version": _IR_VERSION}
    return helper.make_model(graph, producer_name="maskline", **versions).SerializeToString()


def _translate(add: _Graph, layer: Any, weights: Sequence[np.ndarray], x: str, *others: str) -> str:
    match layer:
        case layers.Conv2D():
            kernel = weights[0].transpose(3, 2, 0, 1)
            return _activate(add, layer, add("Conv", x, kernel, *weights[1:], group=layer.groups, **_window(layer)))
        case layers.Conv2DTranspose():
            kernel = weights[0].transpose(3, 2, 0, 1)
            return _activate(add, layer, add("ConvTranspose", x, kernel, *weights[1:], **_transposed_window(layer)))
        case layers.DepthwiseConv2D():
            return _activate(add, layer, _depthwise(add, layer, x, *weights))
        case layers.SeparableConv2D():
            x = add("Conv", _depthwise(add, layer, x, weights[0]), weights[1].transpose(3, 2, 0, 1), *weights[2:])
            return _activate(add, layer, x)
        case layers.MaxPooling2D():
            return add("MaxPool", x, **_window(layer))
        case layers.BatchNormalization():
            return add("BatchNormalization", x, *weights, epsilon=layer.epsilon)
        case layers.GroupNormalization():
            grouped, ones = add("Reshape", x, [0, layer.groups, -1]), np.ones(layer.groups)
            grouped = add("InstanceNormalization", grouped, ones, 0 * ones, epsilon=layer.epsilon)
            gamma, beta = (weight[:, None, None] for weight in weights)
            return add("Add", add("Mul", add("Reshape", grouped, add("Shape", x)), gamma), beta)
        case layers.Activation():
            return _activate(add, layer, x)
        case layers.LeakyReLU():
            return add("LeakyRelu", x, alpha=layer.negative_slope)
        case layers.PReLU():
            if weights[0].shape[:2] != (1, 1):
                raise refusal(layer, "a slope for each pixel")
            return add("PRelu", x, weights[0].reshape(-1, 1, 1))
        case ConcatenatedReLU():
            return add("Relu", add("Concat", x, add("Neg", x), axis=1))
        case layers.Add():
            return reduce(partial(add, "Add"), others, x)
        case layers.Concatenate():
            return add("Concat", x, *others, axis=1)
        case FromOneLogit():
            return add("Pad", x, [0, 1, 0, 0, 0, 0, 0, 0])
        case layers.UpSampling2D(interpolation="nearest"):
            rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return add("Resize", x, "", [1.0, 1.0, *layer.size], mode="nearest", **rule)
        case layers.UpSampling2D(interpolation="bilinear"):
            return add("Resize", x, "", [1.0, 1.0, *layer.size], mode="linear")
        case layers.UpSampling2D():
            raise refusal(layer, f"interpolation={layer.interpolation}")
        case Enlarge():
            return add("Resize", x, "", [1.0, 1.0, layer.factor, layer.factor], mode="linear")
        case layers.ZeroPadding2D(padding=((top, bottom), (left, right))):
            return add("Pad", x, [0, 0, top, left, 0, 0, bottom, right])
        case PadToMultiple():
            missing = add("Mod", add("Neg", add("Shape", x, start=2)), layer.multiple)
            return add("Pad", x, add("Concat", [0] * 6, missing, axis=0))
        case CropLike():
            return add("Slice", x, [0, 0], add("Shape", others[0], start=2), [2, 3])
        case anomalies.Resize():
            return _resize(add, x, list(layer.size) if layer.size else add("Shape", others[0], start=2))
        case anomalies.NearestPrototype():
            x = add("Div", x, add("Sqrt", add("Add", add("ReduceSumSquare", x, axes=[1]), transformer.NORM_EPSILON)))
            products = add("Conv", x, -2 * weights[0][..., None, None], np.square(weights[0]).sum(1))
            distances = add("Add", add("ReduceMin", products, axes=[1]), 1.0)
            return add("Mul", add("Log", add("Max", distances, anomalies.LEAST_DISTANCE)), layer.factor)
        case anomalies.AddFlaws():
            gains, floors = (values[:, None, None] for values in weights)
            above = add("Relu", add("Sub", _flaw_strengths(add, others[0]), floors))
            return add("Add", x, add("Conv", above, gains[None]))
        case anomalies.Fusion():
            return _fusion(add, layer, weights, x, *others)
    return translate_for_tokens(add, layer, weights, x, *others)


def _resize(add: _Graph, x: str, sides: Any) -> str:
    return add("Resize", x, "", "", add("Concat", add("Shape", x, end=2), sides, axis=0), mode="linear")


def _flaw_strengths(add: _Graph, logits: str) -> str:
    lines, spots = (add("Gather", logits, [at], axis=1) for at in (-2, -1))
    cell, reach, marked = anomalies.CELL, anomalies.LINE_REACH, add("Relu", lines)
    cells = add("AveragePool", marked, kernel_shape=[cell] * 2, strides=[cell] * 2, auto_pad="SAME_UPPER")
    sums = add("Conv", cells, np.full((1, 1, reach, reach), float(cell**2)), pads=[reach // 2] * 4)
    roots = _resize(add, add("Sqrt", add("Relu", sums)), add("Shape", lines, start=2))
    return add("Concat", add("Mul", roots, add("Min", marked, 1.0)), spots, axis=1)


def _fusion(add: _Graph, layer: Any, weights: Sequence[np.ndarray], distances: str, logits: str | None = None) -> str:
    (gain, bias, floor), is_background = weights, np.eye(layer.classes)[layer.background, :, None, None]
    odds = add("Add", add("Mul", distances, gain), bias)
    if logits is None:
        return add("Mul", odds, -is_background)
    best = add("ReduceMax", add("Sub", logits, 1e9 * is_background), axes=[1])
    margin = add("Sub", best, add("Gather", logits, [layer.background], axis=1))
    cells = add(
        "MaxPool", margin, kernel_shape=[anomalies.CELL] * 2, strides=[anomalies.CELL] * 2, auto_pad="SAME_UPPER"
    )
    nearby = add("MaxPool", cells, kernel_shape=[anomalies.REACH] * 2, pads=[anomalies.REACH // 2] * 4)
    nearby = _resize(add, add("Relu", nearby), add("Shape", margin, start=2))
    suppressed = add("Mul", add("Mul", nearby, add("Sigmoid", add("Neg", margin))), anomalies.SUPPRESSION)
    odds = add("Add", odds, add("Sub", add("Max", margin, floor), suppressed))
    return add("Sub", add("Mul", add("Sub", logits, best), 1 - is_background), add("Mul", odds, is_background))


def _activate(add: _Graph, layer: Any, x: str) -> str:
    if layer.activation is keras.activations.linear:
        return x
    if layer.activation not in _ACTIVATIONS:
        raise refusal(layer, f"the activation {getattr(layer.activation, '__name__', layer.activation)}")
    return add(_ACTIVATIONS[layer.activation], x)


def _depthwise(add: _Graph, layer: Any, x: str, kernel: np.ndarray, *bias: np.ndarray) -> str:
    rows, columns, channels, _ = kernel.shape  # the last is the depth multiplier
    filters = kernel.transpose(2, 3, 0, 1).reshape(-1, 1, rows, columns)
    return add("Conv", x, filters, *bias, group=channels, **_window(layer))


def _window(layer: Any) -> dict[str, Any]:
    """Gives the attributes of a convolution or a pooling."""
    size = np.array(layer.pool_size if isinstance(layer, layers.MaxPooling2D) else layer.kernel_size)
    strides, dilations = np.array(layer.strides), np.array(getattr(layer, "dilation_rate", (1, 1)))
    window = {"kernel_shape": size.tolist(), "strides": strides.tolist(), "dilations": dilations.tolist()}
    if layer.padding == "valid" or size.max() == 1:
        return window
    if strides.max() == 1:
        return window | {"pads": _split((size - 1) * dilations)}
    if (size < strides).any() or dilations.max() > 1:  # runtimes disagree with TensorFlow on these
        raise refusal(layer, f"strides={layer.strides} with `same` padding and a smaller or dilated window")
    return window | {"auto_pad": "SAME_UPPER"}  # how much is padded depends on the image's size


def _transposed_window(layer: Any) -> dict[str, Any]:
    overlap = np.subtract(layer.kernel_size, layer.strides)
    if overlap.min() < 0:
        raise refusal(layer, f"strides={layer.strides} with a smaller kernel")
    pads = _split(overlap * (layer.padding == "same"))
    return {"kernel_shape": list(layer.kernel_size), "strides": list(layer.strides), "pads": pads}


def _split(total: np.ndarray) -> list[int]:
    """Divides padding among top, left, bottom and right. An odd pixel goes at the far end."""
    return [*(total // 2).tolist(), *(total - total // 2).tolist()]
