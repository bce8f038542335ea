import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from maskline.modules.tasks.regions import measure_region

Y, X = np.mgrid[-120:120, -120:120] + np.array([0.23, 0.37])[:, None, None]


def assert_measures(inside, length, thickness):
    found = measure_region(inside)
    assert found[0] == pytest.approx(length, rel=0.03)
    assert found[1:3] == pytest.approx((thickness,) * 2, rel=0.05 if thickness >= 5 else 0.1)
    return found


@pytest.mark.parametrize("thickness", [2, 3, 5, 8, 15])
def test_lines_at_any_angle(thickness):
    for angle in np.radians([0, *range(1, 180, 6), 90]):
        along, across = X * np.cos(angle) + Y * np.sin(angle), Y * np.cos(angle) - X * np.sin(angle)
        found = assert_measures((abs(along) <= 100) & (abs(across) <= thickness / 2), 200, thickness)
        assert found[3] == pytest.approx(2 * (200 + thickness), rel=0.06)


@pytest.mark.parametrize("thickness", [3, 5, 8, 15])
@pytest.mark.parametrize("radius", [40, 100])
def test_arcs_and_rings(thickness, radius):
    for start, span in ((0, 1.5), (0.5, 3.5), (1.1, 1.5), (0, 2 * np.pi)):
        inside = (abs(np.hypot(X, Y) - radius) <= thickness / 2) & ((np.arctan2(Y, X) - start) % (2 * np.pi) <= span)
        assert_measures(inside, radius * span, thickness)


def test_a_thin_diagonal_branches_and_a_bulge():
    assert measure_region((abs(X + Y) <= 2.1) & (abs(X - Y) < 141.4))[0] == pytest.approx(200, rel=0.03)
    line = (abs(X) < 2.5) & (abs(Y) < 100)
    assert measure_region(line | line.T)[0] == pytest.approx(400, rel=0.03)
    assert measure_region(line | (np.hypot(X, Y) < 15))[2] == pytest.approx(30, rel=0.05)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=14), elements=st.booleans(), fill=st.nothing()))
def test_any_region_has_sizes(mask):
    labels, count = ndimage.label(mask, np.ones((3, 3)))
    for label in range(1, count + 1):
        assert all(0 < value < 1000 for value in measure_region(labels == label))


@pytest.mark.parametrize("radius", [3, 10, 40])
def test_a_disc_is_as_long_as_it_is_thick(radius):
    length, mean, greatest, _ = measure_region(
        np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius
    )
    assert mean <= greatest <= length <= 2 * radius + 2
