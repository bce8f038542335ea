import numpy as np
import pytest
from PIL import Image

from maskline.modules.data.description import SCALES
from maskline.modules.data.statistics import class_shapes, shrinking_counts, thickness_counts
from maskline.modules.tasks.counts import class_votes


def test_thickness_and_place_are_measured_for_each_class():
    mask = np.zeros((200, 200), np.uint8)
    mask[20:23, 5:195], mask[120:180, 10:70], mask[100] = 1, 2, 255
    _, line, square, absent = class_shapes(thickness_counts(mask, 4), class_votes(mask, 4), shrinking_counts(mask, 4))
    assert (line.thin, square.thin) == pytest.approx((3, 30), rel=0.1)
    assert (line.top_share, line.left_share, square.top_share, square.left_share) == pytest.approx(
        (1, 0.5, 0, 1), abs=0.03
    )
    assert (line.images, absent.images) == (1, 0)


@pytest.mark.parametrize("side", [400, 3000])
def test_what_shrinking_keeps_is_what_pillow_keeps(side):
    rows, columns = np.indices((side, side))
    mask = ((rows + 0.37 * columns) % 41 < 5).astype(np.uint8)
    shared, union = shrinking_counts(mask, 2)[1].T
    for scale, kept in zip(SCALES[:4], shared / union, strict=False):
        small = Image.fromarray(mask).resize((round(side * scale),) * 2, Image.NEAREST)
        restored = np.asarray(small.resize((side, side), Image.NEAREST))
        assert kept == pytest.approx((restored & mask).sum() / (restored | mask).sum(), abs=0.01)
