import numpy as np

from maskline.modules.config.model import ModelConfig
from maskline.modules.serving.card import handicap
from maskline.modules.training.tuning import tune
from tests.samples import described

SPARSE, DENSE = described(pixels=(99, 1)), described(pixels=(1, 1))
BLOB, CRACK, SPECK = np.s_[:40, :40], np.s_[60, 10:30], np.s_[80:82, 80]


def seen(true, predicted, count=8):
    """`predicted` are pairs of a place and its probability."""
    truth, logits = np.zeros((100, 100), np.uint8), np.zeros((100, 100, 2), np.float16)
    logits[..., 1] = handicap(0.01)
    for place in true:
        truth[place] = 1
    for place, probability in predicted:
        logits[(*place, 1)] = handicap(probability)
    return [(logits, truth)] * count


def test_faint_cracks_are_kept_though_pooled_iou_would_give_them_up():
    halo = np.s_[:40, 40:42]  # four times the crack's pixels
    images = seen([BLOB, CRACK], [(BLOB, 0.99), (halo, 0.35), (CRACK, 0.35)])
    assert tune(images, SPARSE, ModelConfig(), 1).thresholds["crack"] < 0.35
    assert tune(images, DENSE, ModelConfig(), 1).thresholds == {}


def test_faint_false_alarms_raise_the_threshold():
    images = seen([BLOB], [(BLOB, 0.99), (np.s_[50:90, 50:90], 0.65)])
    for data in (SPARSE, DENSE):
        assert tune(images, data, ModelConfig(), 1).thresholds["crack"] > 0.65


def test_specks_are_dropped_in_the_originals_pixels_unless_true_regions_are_as_small():
    predicted = [(place, 0.99) for place in (BLOB, CRACK, SPECK)]
    assert tune(seen([BLOB, CRACK], predicted), SPARSE, ModelConfig(), 4).min_region == {"crack": 16}
    tiny = np.s_[90:92, 5]
    assert tune(seen([BLOB, CRACK, tiny], [*predicted, (tiny, 0.99)]), SPARSE, ModelConfig(), 4).min_region == {}


def test_what_is_stated_stands_and_a_few_images_tune_nothing():
    true, predicted = [BLOB, CRACK], [(BLOB, 0.99), (CRACK, 0.35), (SPECK, 0.99)]
    stated = tune(seen(true, predicted), SPARSE, ModelConfig(thresholds=0.77, min_region={"crack": 99}), 1)
    assert (stated.thresholds, stated.min_region) == ({"crack": 0.77}, {"crack": 99})
    few = tune(seen(true, predicted, count=2), SPARSE, ModelConfig(), 1)
    assert (few.thresholds, few.min_region) == ({}, {})
