"""JPEG 2000, with all its bits and bands. Pillow would keep only 8 bits of at most four."""

import struct
from typing import BinaryIO

import imagecodecs
import numpy as np

_CODESTREAM = b"\xff\x4f\xff\x51"  # its start, and then the segment that states the size
MARKS = (b"\0\0\0\x0cjP  ", _CODESTREAM)


def header(stream: BinaryIO) -> tuple[tuple[int, ...], np.dtype]:
    if stream.read(4) != _CODESTREAM:
        stream.seek(0)
        while (box := struct.unpack(">I4s", stream.read(8)))[1] != b"jp2c":
            if box[0] < 8:
                raise ValueError("it holds no picture")
            stream.seek(box[0] - 8, 1)
        stream.seek(12 if box[0] == 1 else 4, 1)  # a length of 1 means that a longer one follows
    right, bottom, left, top, bands, depth = struct.unpack(">4x4I16xHB", stream.read(39))
    bits = (depth & 0x7F) + 1
    return (bottom - top, right - left, bands), np.dtype("uint8" if bits <= 8 else "uint16" if bits <= 16 else "uint32")


def decode(data: bytes) -> np.ndarray:
    return imagecodecs.jpeg2k_decode(data, planar=False)
