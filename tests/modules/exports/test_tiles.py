import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from maskline.modules.exports.saved_model import in_tiles, region_areas
from maskline.modules.preprocessing.geometry import Geometry

GEOMETRY = Geometry(mode="tiles", height=96, width=128, overlap=32)


def tiled(logits_of):
    def within_the_limit(tile):
        fits = tf.debugging.assert_less_equal(tf.shape(tile)[:2], GEOMETRY.size)
        with tf.control_dependencies([fits]):
            return logits_of(tf.identity(tile))

    signature = [tf.TensorSpec([None, None, 1])]
    return tf.function(lambda image: in_tiles(within_the_limit, image, GEOMETRY, 1), signature, autograph=False)


def blur(image):
    """Sees 8 pixels each way, and is wrong near a tile's edge."""
    return tf.nn.avg_pool2d(image[None], 17, 1, "SAME")[0]


TILED_BLUR, AREAS = (
    tiled(blur),
    tf.function(region_areas, [tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([], tf.int32)]),
)


@given(st.integers(1, 400), st.integers(1, 400))
def test_tiles_give_what_the_whole_image_would(height, width):
    image = np.random.default_rng(0).normal(size=(height, width, 1)).astype(np.float32)
    np.testing.assert_allclose(TILED_BLUR(image), blur(image), atol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_tiles_that_disagree_leave_no_seam(axis):
    ramp = np.indices((400, 400), np.float32)[axis][..., None]
    logits = tiled(lambda tile: tf.zeros_like(tile) + tf.reduce_mean(tile))(ramp).numpy()
    assert np.ptp(logits) > 250  # so neighbours differ by 60 or more
    assert np.abs(np.diff(logits, axis=axis)).max() < 7


@given(
    arrays(np.int32, array_shapes(min_dims=2, max_dims=2, max_side=24), elements=st.integers(0, 2), fill=st.nothing()),
    st.integers(0, 2),
)
def test_region_areas_are_those_of_scipy(mask, background):
    areas = AREAS(mask, background).numpy()
    for value in {0, 1, 2} - {background}:
        labels = ndimage.label(mask == value, np.ones((3, 3)))[0]
        np.testing.assert_array_equal(areas[mask == value], np.bincount(labels.ravel())[labels[mask == value]])
