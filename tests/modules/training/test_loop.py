import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from maskline import InputError
from maskline.modules.errors import RunError
from maskline.modules.exports.saved_model import export_model
from maskline.modules.training.checkpoints import list_checkpoints, newest_checkpoint, write_checkpoint
from maskline.modules.training.distribution import strategies
from maskline.modules.training.input.batches import Share, training_batches, training_records
from maskline.modules.training.learner import Learner, _all_finite
from maskline.modules.training.validation.validator import score_checkpoints
from tests.jobs import final_weights, job_in, largest_difference, log_of, train_here

pytestmark = pytest.mark.integration

FULL = ["train.steps=30", "model.dropout=0.2", "train.average_decay=0.9", "runtime.log_every=1"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = job_in(tmp_path_factory.mktemp("unbroken"), *FULL)
    return job, train_here(job)


def stop_after(steps):
    calls = itertools.count(1)
    return lambda: next(calls) >= steps


def test_it_learns_and_logs(unbroken):
    job, learner = unbroken
    validations = log_of(job.folder, "validation")
    assert [entry["step"] for entry in validations] == [6, 12, 18, 24, 30]
    assert learner.state.metrics["miou"] == max(entry["miou"] for entry in validations) > 0.8
    assert len(list_checkpoints(job.path("checkpoints"))) == 2

    (events,) = Path(job.path("tensorboard")).glob("events.*")
    tags = {value.tag for event in tf.compat.v1.train.summary_iterator(str(events)) for value in event.summary.value}
    assert {"train/loss", "train/rate", "validation/iou/crack", "validation/image_truth_prediction"} <= tags


def test_the_step_is_traced_once(tmp_path):
    with mock.patch("maskline.modules.training.learner._all_finite", wraps=_all_finite) as traced:
        train_here(job_in(tmp_path))
    assert traced.call_count == 1


def test_a_stopped_run_resumes_to_the_same_weights_past_a_damaged_checkpoint(unbroken, tmp_path):
    job = job_in(tmp_path, *FULL)
    with pytest.raises(KeyboardInterrupt):
        train_here(job, asked_to_stop=stop_after(14))
    whole = Path(list_checkpoints(job.path("checkpoints"))[-1]).read_bytes()
    Path(job.path("checkpoints", "step-000000020.npz")).write_bytes(whole[: len(whole) // 2])
    Path(job.path("checkpoints", "step-000000021.npz")).write_bytes(whole[:2000] + bytes(500) + whole[2500:])

    resumed = train_here(job)
    assert [entry["step"] for entry in log_of(job.folder, "resume")] == [14]
    assert largest_difference(final_weights(job), final_weights(unbroken[0])) == 0
    assert largest_difference(resumed.chosen, unbroken[1].chosen) == 0
    assert resumed.state.best_score == unbroken[1].state.best_score


def test_the_chosen_weights_have_statistics_measured_for_them(tmp_path):
    """After one step, the moving mean has come a tenth of the way."""
    job = job_in(tmp_path, "train.steps=1", "train.learning_rate=0", "train.augment.flip_horizontal=false")
    learner = train_here(job)
    images = np.concatenate(
        [batch for batch, _ in training_batches(job, training_records(job, Share()), Share(), 0, 0).take(5)]
    )
    features = tf.nn.conv2d(images, learner.chosen["down0_conv1-kernel"], 1, "SAME").numpy()
    np.testing.assert_allclose(learner.chosen["down0_norm1-moving_mean"], features.mean((0, 1, 2)), rtol=0.1)
    np.testing.assert_allclose(learner.chosen["down0_norm1-moving_variance"], features.var((0, 1, 2)), rtol=0.1)


def poison(monkeypatch, value, attempts=1):
    """Spoils the eighth batch of the first attempts."""
    real = strategies.training_batches

    def spoiled(job, records, share, start, attempt):
        def spoil(index, batch):
            return tf.where((index + start == 7) & (attempt < attempts), value * batch[0], batch[0]), batch[1]

        return real(job, records, share, start, attempt).enumerate().map(spoil)

    monkeypatch.setattr(strategies, "training_batches", spoiled)


@pytest.mark.parametrize("value", [float("nan"), 1e12])
def test_a_nan_or_runaway_loss_recovers_with_half_the_rate(tmp_path, monkeypatch, value):
    poison(monkeypatch, value)
    settings = [
        "model.normalisation=none",
        "train.schedule=constant",
        "train.warmup=0",
        "runtime.checkpoint_interval=1e-9",
    ]
    job = job_in(tmp_path, *settings, "train.steps=30", "runtime.log_every=1")
    learner = train_here(job)
    assert [(entry["step"], entry["restored_step"]) for entry in log_of(job.folder, "recovery")] == [(8, 7)]
    assert [entry["rate"] for entry in log_of(job.folder, "train")] == [0.02] * 7 + [0.01] * 23
    assert learner.state.metrics["miou"] > 0.8


def test_a_checkpoint_that_is_itself_ruined_is_given_up(tmp_path):
    job = job_in(tmp_path, "model.normalisation=none")
    with pytest.raises(KeyboardInterrupt):
        train_here(job, asked_to_stop=stop_after(4))
    ruined = newest_checkpoint(job.path("checkpoints"))
    ruined.arrays["weights/head-kernel"] *= 1e20
    write_checkpoint(job.path("checkpoints"), ruined, kept=2)
    assert train_here(job).state.step == 10
    first, second = (entry["restored_step"] for entry in log_of(job.folder, "recovery"))
    assert second < first == 4


@pytest.mark.parametrize("tries", [0, 2])
def test_recovery_gives_up_after_its_tries(tmp_path, monkeypatch, tries):
    poison(monkeypatch, float("nan"), attempts=9)
    with pytest.raises(RunError, match=f"the loss was nan at step 8, after {tries} recoveries"):
        train_here(job_in(tmp_path, f"train.recovery_tries={tries}"))


def test_early_stopping_and_plateaus(tmp_path):
    settings = ["train.learning_rate=1e-20", "model.normalisation=none", "train.steps=99", "train.warmup=0"]
    job = job_in(tmp_path, *settings, "train.patience=3", "train.schedule=plateau", "train.plateau_patience=2")
    assert train_here(job).state.step == 12  # an epoch is 3 steps, and the first validation is the best
    assert log_of(job.folder, "train")[-1]["rate"] * 1e20 == pytest.approx(0.2)


def test_a_time_budget_ends_the_run(tmp_path):
    job = job_in(tmp_path, "train.steps=", "train.time_budget=1s", "runtime.log_every=1")
    train_here(job)
    seconds = [entry["seconds"] for entry in log_of(job.folder, "train")]
    assert seconds[-2] < 1 <= seconds[-1]


@pytest.fixture(scope="module")
def plain_losses(tmp_path_factory):
    return losses_with(tmp_path_factory.mktemp("plain"))


def losses_with(folder, *settings):
    job = job_in(folder, "train.optimiser=sgd", "runtime.log_every=1", *settings)
    train_here(job)
    return [entry["loss"] for entry in log_of(job.folder, "train")]


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        (["runtime.xla=true"], 1e-4),
        (["runtime.xla=true", "model.compute_layout=nchw"], 1e-4),
        (["runtime.precision=float16", "runtime.loss_scale=128"], 0.01),
    ],
)
def test_other_arithmetic_follows_the_same_curve(plain_losses, tmp_path, settings, tolerance):
    assert plain_losses[-1] < 0.8 * plain_losses[0]
    np.testing.assert_allclose(losses_with(tmp_path, *settings), plain_losses, rtol=tolerance)


def test_bfloat16_computes_in_bfloat16_and_learns(plain_losses, tmp_path):
    """A CPU without such instructions also sums gradients in 8 bits of precision, so its curve is its own."""
    job = job_in(tmp_path, "runtime.precision=bfloat16", "train.steps=40", "runtime.log_every=1")
    learner = train_here(job)
    assert learner.network.get_layer("down0_conv1").output.dtype == "bfloat16"
    assert log_of(job.folder, "train")[0]["loss"] == pytest.approx(plain_losses[0], rel=0.01)
    assert learner.state.metrics["miou"] > 0.8


def test_a_loss_scale_that_overflows_is_lowered_and_harms_nothing(tmp_path, monkeypatch):
    real = Learner.restore

    def with_huge_scale(learner):
        learner.state.loss_scale = 2.0**28
        return real(learner)

    monkeypatch.setattr(Learner, "restore", with_huge_scale)
    learner = train_here(job_in(tmp_path, "runtime.precision=float16", "train.steps=50"))
    assert learner.state.loss_scale < 2**24 and learner.state.recoveries == 0
    assert learner.state.metrics["miou"] > 0.8


@pytest.mark.parametrize("source", ["live", "folder", "file"])
def test_initial_weights(unbroken, tmp_path, source):
    earlier, learner = unbroken
    export_model(learner.network, earlier.card, str(tmp_path / "serving/1"))
    last = newest_checkpoint(earlier.path("checkpoints"))
    path = {"live": "live", "folder": earlier.folder, "file": list_checkpoints(earlier.path("checkpoints"))[-1]}[source]
    job = job_in(tmp_path, f"train.initial_weights={path}", "train.steps=1", "train.learning_rate=0")
    train_here(job)
    expected = last.part("weights" if source == "live" else "average")
    np.testing.assert_array_equal(final_weights(job)["head-kernel"], expected["head-kernel"])
    with pytest.raises(InputError, match="for down0_conv1-kernel"):
        train_here(job_in(tmp_path, f"train.initial_weights={path}", "model.width=5"))


def test_continuous_evaluation_scores_the_newest_checkpoint_and_times_out(unbroken):
    (result,) = score_checkpoints(unbroken[0], timeout=1)
    assert (result["step"], result["metrics"]["miou"]) == (30, log_of(unbroken[0].folder, "validation")[-1]["miou"])


def test_mlflow_gets_one_run_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    from mlflow import MlflowClient

    store = f"sqlite:///{tmp_path}/store/mlflow.db"
    job = job_in(tmp_path, f"runtime.mlflow={store}", "runtime.experiment=line 3", "runtime.log_every=5")
    with pytest.raises(KeyboardInterrupt):
        train_here(job, asked_to_stop=stop_after(6))
    train_here(job)
    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("line 3").experiment_id])
    history = [(entry.step, entry.value) for entry in client.get_metric_history(run.info.run_id, "train/loss")]
    assert history == [(entry["step"], entry["loss"]) for entry in log_of(job.folder, "train")]
    assert (run.info.status, run.data.params["train.steps"], len(history)) == ("FINISHED", "10", 2)
