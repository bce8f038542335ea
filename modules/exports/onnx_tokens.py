"""The ONNX writer's part for layers that work on tokens. They are [batch, tokens, channels] there too."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from maskline.modules.exports.onnx_support import refusal
from maskline.modules.models import transformer

Add = Callable[..., str]  # adds a node to the graph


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
        own = add("Slice", x, [part * width], [(part + 1) * width], [2])
        return add("Transpose", add("Reshape", own, [0, 0, layer.heads, width // layer.heads]), perm=order)

    queries = add("Mul", by_head(0, [0, 2, 1, 3]), (width // layer.heads) ** -0.5)
    shares = add("Softmax", add("MatMul", queries, by_head(1, [0, 2, 3, 1])), axis=-1)
    mixed = add("Transpose", add("MatMul", shares, by_head(2, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return add("Reshape", mixed, [0, 0, width])
