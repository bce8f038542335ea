import numpy as np
import pytest
import tensorflow as tf

from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.training.input.sampling import aim
from maskline.modules.training.setup.mask_counts import count_mask, with_shapes
from tests.jobs import job_in
from tests.samples import photo, save, survey_of

pytestmark = pytest.mark.integration
STROKES = np.full((60, 80), IGNORE, np.uint8)
STROKES[10, 5:70], STROKES[45, 10:60] = 0, 1


def test_check_recognises_strokes_and_the_plan_is_not_for_thin_regions(tmp_path):
    for at in range(8):
        save(tmp_path / f"images/{at}.png", photo(at, STROKES.shape))
        save(tmp_path / f"masks/{at}.png", STROKES)
    survey = survey_of(tmp_path)
    data = survey.require_sound()
    assert len(data.classes) == 2 and "are scribbles: 2.4% of their pixels" in "".join(survey.inferences)
    assert with_shapes(data, count_mask(STROKES, data)).thin_class[1] > 20


def test_windows_lie_on_strokes(tmp_path):
    job = job_in(tmp_path)
    job = job.model_copy(update={"description": job.description.model_copy(update={"labelled_share": {"train": 0.02}})})
    piece, mask = {"aimed": tf.constant(False)}, tf.constant(STROKES, tf.int32)
    rows = {int(aim(job, piece, mask, tf.constant([seed, 0]))[1]) for seed in range(20)}
    assert rows == {10, 45}
