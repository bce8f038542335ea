import numpy as np
import pytest

from maskline.modules.data.shapes import class_shapes, thickness_counts
from maskline.modules.evaluation.blind import votes


def test_thickness_and_place_are_measured_for_each_class():
    mask = np.zeros((200, 200), np.uint8)
    mask[20:23, 5:195], mask[120:180, 10:70], mask[100] = 1, 2, 255
    _, line, square, absent = class_shapes(thickness_counts(mask, 4), votes(mask, 4))
    assert (line.thin, square.thin) == pytest.approx((3, 30), rel=0.1)
    assert (line.top_share, line.left_share, square.top_share, square.left_share) == pytest.approx(
        (1, 0.5, 0, 1), abs=0.03
    )
    assert (line.images, absent.images) == (1, 0)
