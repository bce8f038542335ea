"""Training jobs on records written as Transform writes them, without the minute that a pipeline takes."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from maskline import load_config
from maskline.modules.events import ignore
from maskline.modules.planning.fingerprint import training_settings
from maskline.modules.training.checkpoints import newest_checkpoint
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.strategies import Team
from maskline.modules.training.export import add_onnx, export_trained
from maskline.modules.training.learner import Learner
from maskline.modules.training.loop import train
from maskline.modules.training.setup.job_planner import make_job
from maskline.modules.training.tracking import Trackers
from tests.samples import described, random_for, shapes

SIZE = (16, 24)
TINY = ["model.depth=1", "model.width=4", "model.input_size=16x24", "train.learning_rate=0.02", "train.steps=10"]
TINY += ["train.loss=cross_entropy+dice", "train.validations=5", "model.thresholds=0.5", "model.min_region=0"]
TINY += ["train.augment={flip_horizontal: true, flip_vertical: false, zoom: 0, brightness: 0, contrast: 0}"]
COUNTS = {"train": 20, "validation": 10, "test": 1}


def pair(number, size=SIZE):
    """Each image's first pixel is its number. Every fourth has no foreground, and the odd ones are of source 1."""
    mask = np.roll(shapes(number, 2, size), number, (0, 1)) * (number % 4 > 0)
    image = (80 + 90 * mask[..., None] + random_for(number).normal(0, 10, (*size, 3))).astype(np.uint8)
    image[0, 0], mask[0, 0] = number, 255
    return image, mask


def record(number, size=SIZE):
    image, mask = pair(number, size)
    example = tf.train.Example()
    features = example.features.feature
    for name, array in (("image", image), ("mask", mask[..., None])):
        features[name].bytes_list.value.append(tf.io.serialize_tensor(array).numpy())
    features["name"].bytes_list.value.append(b"%03d" % number)
    features["source"].int64_list.value.append(number % 2)
    features["foreground_share"].float_list.value.append(np.mean(mask == 1))
    features["mean"].float_list.value.extend([100] * 3)
    features["deviation"].float_list.value.extend([40] * 3)
    return example.SerializeToString()


def job_in(
    folder, *settings, weights=(), base=TINY, listener=ignore, model="model", is_chief=True, counts=COUNTS, size=SIZE
):
    for split in ("train", "validation") if is_chief else ():
        (folder / split).mkdir(parents=True, exist_ok=True)
        for shard in range(2):
            with tf.io.TFRecordWriter(str(folder / split / f"{shard}.gz"), "GZIP") as writer:
                for number in range(shard, counts[split], 2):
                    writer.write(record(number + 100 * (split == "validation"), size))
    description = described(size, splits=counts, digest=str(counts), source_weights=weights)
    config = load_config(overrides=[*base, *settings])
    places = {"serving": str(folder / "serving"), "training": str(folder / "training")}
    return make_job(
        SimpleNamespace(
            custom_config={"settings": training_settings(config), **places},
            hyperparameters=description.model_dump(),
            train_files=[f"{folder}/train/*"],
            eval_files=[f"{folder}/validation/*"],
            serving_model_dir=str(folder / model),
        ),
        is_chief=is_chief,
        listener=listener,
    )


def train_here(job, listener=lambda event: None, asked_to_stop=lambda: False):
    """In this process, on one device."""
    team, trackers = Team(job, Cluster(), 0), Trackers(job, active=True)
    learner = Learner(job, team)
    try:
        train(job, team, learner, trackers, listener, asked_to_stop)
        return learner
    finally:
        trackers.close("FINISHED")


def log_of(folder, kind):
    entries = map(json.loads, Path(folder, "log.jsonl").read_text().splitlines())
    return [entry for entry in entries if entry["kind"] == kind]


def final_weights(job):
    return newest_checkpoint(job.path("checkpoints")).part("weights")


def largest_difference(some, others):
    assert some.keys() == others.keys()
    return max(np.abs(some[name] - others[name]).max() for name in some)


def train_and_export_here(job, listener=ignore):
    team = Team(job, Cluster(), 0)
    learner, trackers = Learner(job, team), Trackers(job, active=True)
    validator = train(job, team, learner, trackers, listener, lambda: False)
    trackers.close("FINISHED")
    export_trained(job, learner, validator(), listener)
    add_onnx(job, listener)
    return validator()
