"""One integer for any mask value, so that grey and colour masks share all their logic.

A grey value is itself, and so is a grey colour. Any other colour is COLOUR + 0xRRGGBB.
"""

import re

import numpy as np

COLOUR = 1 << 30
MaskValue = int | tuple[int, int, int]


def from_rgb(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR | red << 16 | green << 8 | blue


def from_rgb_array(rgb: np.ndarray) -> np.ndarray:  # [..., 3] uint8 -> [...]
    red, green, blue = (rgb[..., channel] for channel in range(3))
    grey = (red == green) & (green == blue)
    if grey.all():
        return np.ascontiguousarray(red)
    return np.where(grey, red, COLOUR | red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue)


def is_colour(code: int) -> bool:
    return code >= COLOUR


def to_rgb(code: int) -> tuple[int, int, int]:
    return (code >> 16 & 255, code >> 8 & 255, code & 255) if is_colour(code) else (code, code, code)


def from_value(value: MaskValue) -> int:
    return value if isinstance(value, int) else from_rgb(*value)


def parse(text: str) -> int | None:
    """Reads 7, #ff0000 or 255,0,0. Anything else is a name, and gives None."""
    text = text.strip()
    if re.fullmatch(r"[-+]?\d{1,9}(\.0*)?", text):
        return int(float(text))
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return from_rgb(*bytes.fromhex(text[1:]))
    triple = re.fullmatch(r"[(\[]?\s*(\d{1,3})[\s,]+(\d{1,3})[\s,]+(\d{1,3})\s*[)\]]?", text)
    if triple and max(map(int, triple.groups())) < 256:
        return from_rgb(*map(int, triple.groups()))
    return None


def show(code: int) -> str:
    return show_value(to_rgb(code) if is_colour(code) else code)


def show_value(value: MaskValue) -> str:
    """Shows a value as the masks hold it: in a colour set, greys are colours too."""
    return str(value) if isinstance(value, int) else "#{:02x}{:02x}{:02x}".format(*value)


def show_some(codes: list[int], most: int = 8) -> str:
    more = f" and {len(codes) - most} more" if len(codes) > most else ""
    return ", ".join(show(code) for code in codes[:most]) + more
