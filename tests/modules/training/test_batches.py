from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from maskline.modules.config.train import PlannedAugment
from maskline.modules.training.input.augmentation import augment
from maskline.modules.training.input.batches import Share, training_batches, training_records
from tests.jobs import TINY, job_in

pytestmark = pytest.mark.integration

STILL = "train.augment.flip_horizontal=false"


def take(job, count, share=Share(), step=0, attempt=0):  # noqa: B008
    batches = training_batches(job, training_records(job, share), share, step, attempt)
    return [images for images, _ in batches.take(count).as_numpy_iterator()]


def numbers(batches):
    return [round(float(image[0, 0, 0]) * 40 + 100) for batch in batches for image in batch]


@pytest.mark.parametrize("cache", ["memory", "disk", "none"])
def test_each_epoch_has_every_record_in_a_new_order(tmp_path, cache):
    seen = numbers(take(job_in(tmp_path, STILL, f"train.input.cache={cache}"), 5))
    assert sorted(seen[:20]) == sorted(seen[20:]) == list(range(20))
    assert seen[:20] != seen[20:]


@pytest.mark.parametrize(("workers", "devices"), [(2, 1), (3, 1), (1, 3), (2, 2)])
def test_workers_divide_the_same_global_batches(tmp_path, workers, devices):
    job = job_in(tmp_path, "train.augment={rotation: 20, noise: 0.1}")
    parts = [take(job, 3 * devices, Share(worker, workers, devices)) for worker in range(workers)]
    for step, whole in enumerate(take(job, 3)):
        joined = [part for of_worker in parts for part in of_worker[step * devices : (step + 1) * devices]]
        np.testing.assert_array_equal(np.concatenate(joined), whole)


def test_sharding_by_file_and_its_fallback(tmp_path):
    job = job_in(tmp_path, STILL, "train.input.sharding=file")
    assert [set(numbers(take(job, 5, Share(worker, 2)))) for worker in (0, 1)] == [
        {*range(0, 20, 2)},
        {*range(1, 20, 2)},
    ]
    assert len({number for worker in range(4) for number in numbers(take(job, 2, Share(worker, 4)))}) == 16


def test_a_resumed_stream_goes_on_and_a_recovered_one_differs(tmp_path):
    job = job_in(tmp_path)
    unbroken = take(job, 6)
    np.testing.assert_array_equal(take(job, 3, step=3), unbroken[3:])
    assert not np.array_equal(take(job, 1, step=3, attempt=1)[0], unbroken[3])


def test_sources_are_drawn_by_weight(tmp_path):
    counts = Counter(number % 2 for number in numbers(take(job_in(tmp_path, STILL, weights=(4, 1, 2)), 100)))
    assert counts[0] / 800 == pytest.approx(0.8, abs=0.04)


def test_only_images_with_foreground(tmp_path):
    job = job_in(tmp_path, STILL, "train.input.images=with_foreground", "train.steps=", "train.epochs=4")
    assert set(numbers(take(job, 4))) == {number for number in range(20) if number % 4}
    assert job.plan.train.steps == 8  # 15 records, 4 times, in batches of 8


@pytest.mark.parametrize(
    ("kind", "scale", "shift"), [("none", 1, 0), ("zero_one", 255, 0), ("zero_centered", 127.5, 1)]
)
def test_input_normalisations(tmp_path, kind, scale, shift):
    raw = take(job_in(tmp_path, STILL), 1)[0] * 40 + 100
    np.testing.assert_allclose(
        take(job_in(tmp_path, STILL, f"model.input_normalisation={kind}"), 1)[0], raw / scale - shift, atol=1e-4
    )


PATCHES = [setting for setting in TINY if "input_size" not in setting] + ["model.patch_size=4", "model.scale=1"]


@pytest.mark.parametrize("cache", ["memory", "none"])
def test_patches_are_aimed_at_the_foreground(tmp_path, cache):
    def share_with_foreground(aimed):
        job = job_in(tmp_path, f"train.foreground_share={aimed}", f"train.input.cache={cache}", base=PATCHES)
        batches = training_batches(job, training_records(job, Share()), Share(), 0, 0).take(25)
        masks = np.concatenate([masks for _, masks in batches.as_numpy_iterator()])
        assert masks.shape == (200, 4, 4)
        return (masks == 1).any((1, 2)).mean()

    unaimed = share_with_foreground(0)
    assert unaimed < 0.5 and share_with_foreground(1) == 1
    assert share_with_foreground(0.5) == pytest.approx((1 + unaimed) / 2, abs=0.1)


def augmented(size, count=24, **options):
    """The image's one channel is its own mask, so the two must stay equal."""
    mask = np.random.default_rng(0).integers(1, 9, (size[0] // 8, size[1] // 8), np.int32).repeat(8, 0).repeat(8, 1)
    config = PlannedAugment(**{"flip_horizontal": False, **options})
    results = [
        augment(tf.constant(mask[..., None], tf.float32), tf.constant(mask), config, tf.constant([0, n]))
        for n in range(count)
    ]
    return mask, [(image.numpy()[..., 0], moved.numpy()) for image, moved in results]


def test_flips_and_quarter_turns_are_the_eight_exact_symmetries():
    mask, results = augmented((24, 24), 64, flip_horizontal=True, flip_vertical=True, quarter_turns=True)
    assert all(np.array_equal(image, moved) for image, moved in results)
    symmetries = {np.rot90(side, turns).tobytes() for side in (mask, mask.T) for turns in range(4)}
    assert {moved.tobytes() for _, moved in results} == symmetries


def test_crops_are_exact_windows_from_all_over():
    mask, results = augmented((32, 48), crop=(16, 8))
    windows = {window.tobytes() for row in np.lib.stride_tricks.sliding_window_view(mask, (16, 8)) for window in row}
    assert {moved.tobytes() for _, moved in results} <= windows
    assert len({moved.tobytes() for _, moved in results}) > 15


@pytest.mark.parametrize("options", [{"rotation": 180}, {"zoom": 0.3}, {"quarter_turns": True}, {"crop": 40}])
def test_image_and_mask_move_together_and_what_is_new_is_ignored(options):
    _, results = augmented((32, 48), **options)
    assert any((moved == 255).any() for _, moved in results)
    for image, moved in results:
        assert set(np.unique(moved)) <= {*range(1, 9), 255}
        assert np.mean(np.abs(image - moved)[moved != 255] < 0.01) > 0.7


def test_the_samples_that_are_not_warped_stay_exact():
    mask, results = augmented((32, 48), rotation=30, zoom=0.3, warped_share=0.5)
    exact = [np.array_equal(image, mask) and np.array_equal(moved, mask) for image, moved in results]
    assert 0.25 < np.mean(exact) < 0.75


@pytest.mark.parametrize("option", ["brightness", "contrast", "gamma", "noise"])
def test_photometric_changes_leave_the_mask_alone(option):
    mask, results = augmented((32, 48), 4, **{option: 0.3})
    assert all(np.array_equal(moved, mask) and 0 < np.abs(image - mask).max() < 1.6 for image, moved in results)
