"""Writes a network as an ONNX graph, layer by layer, with the channels first inside it.

tf2onnx takes over ten seconds for a ResNet, in every run, and leaves transposes that slow each image down.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers
from onnx import TensorProto, helper, numpy_helper

from maskline.modules.models.folding import folded
from maskline.modules.models.layers import ConcatenatedReLU, CropLike, Enlarge, FromOneLogit, PadToMultiple
from maskline.modules.serving.card import Card

_OPSET, _IR_VERSION = 17, 8  # which runtimes have read since 2022
_ACTIVATIONS = {"relu": "Relu", "selu": "Selu", "elu": "Elu"}


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.scope = "input"

    def __call__(self, operation: str, *inputs: Any, **attributes: Any) -> str:
        """An input is the name of a result, or values. Gives the name of this result."""
        name, names = f"{self.scope}/{operation}_{len(self.nodes)}", list(inputs)
        for at, values in enumerate(inputs):
            if not isinstance(values, str):
                array, names[at] = np.asarray(values), f"{name}_{at}"
                array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
                self.constants.append(numpy_helper.from_array(array, names[at]))
        self.nodes.append(helper.make_node(operation, names, [name], name, **attributes))
        return name


def to_onnx(network: keras.Model, card: Card) -> bytes:
    """`network` has its channels last. The graph turns `image`, raw pixels at the working size, to `logits`."""
    add, (mean, deviation) = _Graph(), (card.normalisation.mean, card.normalisation.deviation)
    planes = add("Transpose", "image", perm=[0, 3, 1, 2])
    planes = add("Div", add("Sub", planes, np.reshape(mean, (-1, 1, 1))), np.reshape(deviation, (-1, 1, 1)))
    results = {network.inputs[0].name: planes}
    readers = defaultdict(list)
    for layer in network.layers[1:]:
        for tensor in keras.tree.flatten(layer.input):
            readers[tensor.name].append(layer)
    for layer in (layer for layer in network.layers[1:] if layer.output.name not in results):
        add.scope, inputs = layer.name, [results[tensor.name] for tensor in keras.tree.flatten(layer.input)]
        match layer, readers[layer.output.name]:
            case layers.Conv2D(use_bias=False), [layers.BatchNormalization() as norm]:
                # Or the runtime would fold them each time that it starts.
                results[norm.output.name] = _translate(add, layer, folded(layer, norm), *inputs)
            case _:
                weights = [weight.numpy() for weight in layer.weights]
                results[layer.output.name] = _translate(add, layer, weights, *inputs)
    add.nodes.append(helper.make_node("Transpose", [results[network.outputs[0].name]], ["logits"], perm=[0, 2, 3, 1]))

    size = card.geometry.size if card.geometry.mode == "resize" else ("height", "width")
    image, logits = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *size, depth])
        for name, depth in (("image", card.channels), ("logits", len(card.classes)))
    )
    graph = helper.make_graph(add.nodes, network.name, [image], [logits], add.constants)
    versions = {"opset_imports": [helper.make_opsetid("", _OPSET)], "ir_version": _IR_VERSION}
    return helper.make_model(graph, producer_name="maskline", **versions).SerializeToString()


def _translate(add: _Graph, layer: Any, weights: Sequence[np.ndarray], x: str, *others: str) -> str:
    match layer:
        case layers.Conv2D() | layers.Conv2DTranspose():
            operation = "Conv" if isinstance(layer, layers.Conv2D) else "ConvTranspose"
            kernel = weights[0].transpose(3, 2, 0, 1)
            return add(operation, x, kernel, *weights[1:], **_window(layer, layer.kernel_size))
        case layers.SeparableConv2D():
            each, across = weights[0].transpose(2, 3, 0, 1), weights[1].transpose(3, 2, 0, 1)
            x = add("Conv", x, each, group=len(each), **_window(layer, layer.kernel_size))
            return add("Conv", x, across, *weights[2:])
        case layers.MaxPooling2D():
            return add("MaxPool", x, **_window(layer, layer.pool_size))
        case layers.BatchNormalization():
            return add("BatchNormalization", x, *weights, epsilon=layer.epsilon)
        case layers.GroupNormalization():
            grouped, ones = add("Reshape", x, [0, layer.groups, -1]), np.ones(layer.groups)
            grouped = add("InstanceNormalization", grouped, ones, 0 * ones, epsilon=layer.epsilon)
            gamma, beta = (weight[:, None, None] for weight in weights)
            return add("Add", add("Mul", add("Reshape", grouped, add("Shape", x)), gamma), beta)
        case layers.Activation():
            return add(_ACTIVATIONS[layer.activation.__name__], x)
        case layers.LeakyReLU():
            return add("LeakyRelu", x, alpha=layer.negative_slope)
        case layers.PReLU():
            return add("PRelu", x, weights[0].reshape(-1, 1, 1))
        case ConcatenatedReLU():
            return add("Relu", add("Concat", x, add("Neg", x), axis=1))
        case layers.Add():
            return add("Add", x, *others)
        case layers.Concatenate():
            return add("Concat", x, *others, axis=1)
        case FromOneLogit():
            return add("Pad", x, [0, 1, 0, 0, 0, 0, 0, 0])
        case layers.UpSampling2D(interpolation="nearest"):
            rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return add("Resize", x, "", [1.0, 1.0, *layer.size], mode="nearest", **rule)
        case layers.UpSampling2D():
            return add("Resize", x, "", [1.0, 1.0, *layer.size], mode="linear")
        case Enlarge():
            return add("Resize", x, "", [1.0, 1.0, layer.factor, layer.factor], mode="linear")
        case layers.ZeroPadding2D(padding=((top, bottom), (left, right))):
            return add("Pad", x, [0, 0, top, left, 0, 0, bottom, right])
        case PadToMultiple():
            missing = add("Mod", add("Neg", add("Shape", x, start=2)), layer.multiple)
            return add("Pad", x, add("Concat", [0] * 6, missing, axis=0))
        case CropLike():
            return add("Slice", x, [0, 0], add("Shape", others[0], start=2), [2, 3])
    raise NotImplementedError(f"{type(layer).__name__} has no translation to ONNX.")


def _window(layer: Any, size: tuple[int, int]) -> dict[str, Any]:
    """Every side is a multiple of the stride, so `same` pads by a known amount; an odd pixel goes at the far end."""
    same = layer.padding == "same"
    total = [max(side - stride, 0) * same for side, stride in zip(size, layer.strides, strict=True)]
    pads = [*(amount // 2 for amount in total), *(amount - amount // 2 for amount in total)]
    return {"kernel_shape": list(size), "strides": list(layer.strides), "pads": pads}
