"""An array that `numpy.save` wrote."""

import io
from typing import BinaryIO

import numpy as np

MARKS = (b"\x93NUMPY",)


def header(stream: BinaryIO) -> tuple[tuple[int, ...], np.dtype]:
    first = np.lib.format.read_magic(stream) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(stream)
    return shape, dtype


def decode(data: bytes) -> np.ndarray:
    return np.load(io.BytesIO(data), allow_pickle=False)
