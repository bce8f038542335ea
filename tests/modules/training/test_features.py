"""A frozen encoder that runs once."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from maskline import load_model
from maskline.modules.events import ignore
from maskline.modules.exports.saved_model import stored_weights
from maskline.modules.training.checkpoints import newest_checkpoint
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.launcher import launch
from maskline.modules.training.distribution.strategies import Team
from maskline.modules.training.input.batches import Share, training_batches
from maskline.modules.training.job import FEATURES_FOLDER
from maskline.modules.training.learner import Learner
from maskline.modules.training.loop import from_views
from maskline.modules.training.tracking import Trackers
from maskline.modules.training.validation.validator import score_checkpoints
from tests.encoders import timm_weights, write_weights
from tests.jobs import COUNTS, final_weights, job_in, largest_difference, log_of, train_and_export_here, train_here
from tests.samples import photo

pytestmark = pytest.mark.integration

BASE = ["train.steps=6", "model.input_size=16x24", "model.encoder_stages=2", "model.width=4", "train.views=2"]
BASE += ["train.validations=1", "train.calibration_batches=2", "runtime.tensorboard=false"]
SGD = ["train.optimiser=sgd", "train.learning_rate=0.05", "model.activation=elu"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    file = write_weights(tmp_path_factory.mktemp("weights") / "model.safetensors", timm_weights((2, 2)))
    return [*BASE, f"model.encoder_weights={file}"]


def encode(job, listener=ignore):
    team, trackers = Team(job, Cluster(), 0), Trackers(job, active=True)
    learner = Learner(job, team)
    learner.load_starting_weights()
    data = from_views(job, team, learner, trackers, listener, lambda: False)
    trackers.close("FINISHED")
    return learner, data


def encoded(job):
    entry = log_of(job.folder, "encoding")[-1]
    return entry["images"], entry["views"]


def test_a_later_run_encodes_only_what_is_new_or_damaged(tmp_path, base):
    encode(first := job_in(tmp_path, base=base))
    assert encoded(first) == (30, 20 + 15 + 10)  # the data is sparse, and 15 training images have foreground

    more = COUNTS | {"train": 25}
    encode(second := job_in(tmp_path, "seed=7", base=base, counts=more))
    assert second.folder != first.folder and encoded(second) == (5, 5 + 3)

    largest = max((tmp_path / "training" / FEATURES_FOLDER).glob("*/*"), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-2])
    encode(second)
    assert encoded(second) == (1, 1)

    other = write_weights(
        tmp_path / "other.safetensors", {key: 2 * weight for key, weight in timm_weights((2, 2)).items()}
    )
    encode(third := job_in(tmp_path, f"model.encoder_weights={other}", base=base))
    assert encoded(third) == encoded(first)


def test_a_window_holds_the_features_and_the_mask_of_its_own_pixels(tmp_path, base):
    settings = ["train.augment={crop: 8x16, feature_dropout: 0, zoom: 0, brightness: 0, contrast: 0}", "train.views=4"]
    job = job_in(tmp_path, *settings, "train.augment.flip_vertical=true", base=base)
    learner, data = encode(job)
    views = data.training()
    whole = [views.load(piece) for piece in views.dataset()]
    assert len({planes["image"].numpy().tobytes() for planes, _ in whole}) == 20 + 3 * 15
    for planes, _ in whole[::9]:
        expected = learner.encoder(tf.cast(planes["image"][None], tf.float32))["features_8"][0]
        np.testing.assert_allclose(tf.cast(planes["features_8"], tf.float32), expected, rtol=0.01, atol=0.01)

    def cut(planes, mask, top, left):
        features = [
            planes[f"features_{stride}"][top // stride :, left // stride :][: 8 // stride, : 16 // stride]
            for stride in (4, 8)
        ]
        parts = [whole[top:, left:][:8, :16] for whole in (planes["image"], mask)] + features
        return b"".join(np.asarray(part).tobytes() for part in parts)

    corners = {cut(*view, top, left): (top, left) for view in whole for top in (0, 8) for left in (0, 8)}
    samples = training_batches(job, views, Share(), 0, 0).take(5).unbatch()
    assert len({corners[cut(planes, mask, 0, 0)] for planes, mask in samples}) == 4


def test_encoding_counts_in_the_budget_and_stops_when_its_share_is_spent(tmp_path, base):
    job, notes = job_in(tmp_path, "train.time_budget=0.001", base=base), []
    learner, data = encode(job, notes.append)
    assert learner.state.seconds == learner.state.encoding_seconds > 0.001
    assert (data.training().count, encoded(job)) == (1, (11, 11))
    assert "allowed only 1 of the 35 views" in notes[-1]["text"]


def test_a_stopped_run_resumes_to_the_same_weights_and_its_checkpoints_start_other_runs(tmp_path, base):
    whole, broken = job_in(tmp_path / "whole", base=base), job_in(tmp_path / "broken", base=base)
    train_and_export_here(whole)
    events = []
    with pytest.raises(KeyboardInterrupt):
        train_here(broken, events.append, lambda: sum(event["kind"] == "training" for event in events) >= 3)
    train_here(broken)
    assert encoded(broken) == (0, 0) and largest_difference(final_weights(whole), final_weights(broken)) < 1e-6
    assert not any(name.startswith("encoder_") for name in final_weights(whole))

    served = stored_weights(Path(whole.export_folder))
    np.testing.assert_array_equal(served["encoder_conv1-kernel"].transpose(3, 2, 0, 1), timm_weights()["conv1.weight"])
    (watched,) = score_checkpoints(whole, timeout=5)
    assert watched["metrics"]["loss"] == pytest.approx(log_of(whole.folder, "validation")[-1]["loss"], rel=0.2)
    for start in (whole.export_folder, whole.path("checkpoints")):
        later = job_in(tmp_path / "whole", f"train.initial_weights={start}", base=BASE)
        encode(later)
        assert encoded(later) == (0, 0)  # so the encoder has the same weights


def test_two_workers_share_the_encoding_and_train_the_same_model(tmp_path, base):
    alone, shared = (
        job_in(tmp_path / "1", *SGD, base=base),
        job_in(tmp_path / "2", *SGD, "runtime.workers=2", base=base),
    )
    train_here(alone)
    launch(shared, ignore)
    assert encoded(shared)[1] == encoded(alone)[1]
    assert largest_difference(final_weights(alone), final_weights(shared)) < 2e-3
    assert load_model(shared.export_folder, "tensorflow")(photo(0)).mask.shape == (32, 40)


@pytest.mark.slow
def test_a_transformer_trains_in_tiles_under_a_parameter_server(tmp_path):
    settings = [
        "model.encoder=dinov2-hybrid",
        "model.encoder_weights=random",
        "model.encoder_stages=1",
        "train.views=2",
    ]
    settings += ["model.scale=1", "model.patch_size=16", "runtime.workers=2", "runtime.parameter_servers=1"]
    job = job_in(tmp_path, *settings, base=["train.steps=40", "model.width=4", "train.validations=1"])
    launch(job, ignore)
    assert log_of(job.folder, "validation")[-1]["miou"] > 0.7
    assert load_model(job.export_folder, "tensorflow")(photo(0, (70, 600))).mask.shape == (70, 600)


@pytest.mark.parametrize("views", [0, 1])
def test_validation_images_are_scored_once_then_trained_on_and_tune_nothing(tmp_path, base, views):
    def trained(folder, until):
        settings = [f"train.views={views}", f"train.validation_until={until}", "train.steps=8", "train.batch_size=30"]
        job, events = job_in(tmp_path / folder, *settings, "runtime.log_every=1", base=base), []
        train_and_export_here(job, events.append) if until < 1 else train_here(job)
        return job, [entry["loss"] for entry in log_of(job.folder, "train")], events

    (job, joined, events), (_, held_out, _) = trained("joined", 0.5), trained("held out", 1)
    assert [entry["step"] for entry in log_of(job.folder, "validation")] == [4]
    assert joined[:4] == pytest.approx(held_out[:4], abs=1e-5) and joined[4] != pytest.approx(held_out[4], abs=1e-5)
    assert list(score_checkpoints(job, timeout=5)) == []
    assert any("No threshold was tuned" in event.get("text", "") for event in events)
    served = stored_weights(Path(job.export_folder))
    last = newest_checkpoint(job.path("checkpoints")).current_weights
    np.testing.assert_array_equal(served["head-kernel"], last["head-kernel"])
