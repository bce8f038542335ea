"""The size at which a model works."""

import math

from maskline.modules.data.description import Description

_DEFAULT_AREA = 128 * 128


def working_size(description: Description, stated: tuple[int, int] | None) -> tuple[int, int]:
    """By default the median image's shape, shrunk until a CPU trains on it at a useful rate."""
    if stated:
        return stated
    height, width = description.median_size
    scale = min(1, math.sqrt(_DEFAULT_AREA / (height * width)))
    return max(16, round(height * scale / 16) * 16), max(16, round(width * scale / 16) * 16)
