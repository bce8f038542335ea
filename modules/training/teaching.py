"""A strong model, the teacher, labels the unlabelled images, so that a quick one can learn from those too."""

import json
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from maskline.modules import events
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.environment import in_threads, usable_cores
from maskline.modules.events import Listener
from maskline.modules.exports.onnx_graph import to_onnx
from maskline.modules.files import atomic_write, write_atomically
from maskline.modules.inference.latency import BareModel
from maskline.modules.inference.predictor import segment_in_bands
from maskline.modules.inference.runtimes import onnxruntime_network
from maskline.modules.training.input.records import record_writer
from maskline.modules.training.job import TEACHER_OUTCOME_FILE, Job, Lesson
from maskline.modules.wording import counted


def label_images(job: Job, network: keras.Model, seconds_trained: float, listener: Listener) -> None:
    """Writes the unlabelled records again with the teacher's masks, for as long as the lesson allows."""
    lesson, card, started = job.lesson, job.card, time.monotonic()
    assert lesson
    if not isinstance(job.stored, tuple):  # Transform has shrunk the images already
        card = card.model_copy(
            update={"geometry": card.geometry.model_copy(update={"scale": card.geometry.scale / job.stored})}
        )
    teacher, count = BareModel(card, onnxruntime_network(to_onnx(network, card), 1)), 0

    def labelled(record: bytes) -> bytes:
        example = tf.train.Example.FromString(record)
        fields = example.features.feature
        image = tf.io.parse_tensor(fields["image"].bytes_list.value[0], card.dtype).numpy()
        mask = segment_in_bands(teacher, Raster(image)).mask()
        fields["mask"].bytes_list.value[0] = tf.io.serialize_tensor(mask[..., None]).numpy()
        fields["foreground_share"].float_list.value[0] = np.mean(mask != card.background)
        fields["source"].int64_list.value[0] = 0  # whose weight they share
        return example.SerializeToString(deterministic=True)

    records = tf.data.TFRecordDataset(list(lesson.images), "GZIP").as_numpy_iterator()
    with atomic_write(Path(lesson.labels)) as partial, record_writer(str(partial)) as writer:
        for count, record in enumerate(in_threads(labelled, records, usable_cores()), start=1):
            writer.write(record)
            listener(events.progress("Labelling", count, job.description.unlabelled))
            if lesson.seconds and time.monotonic() - started > lesson.seconds:
                break
    write_atomically(_outcome_file(lesson), json.dumps([count, seconds_trained + time.monotonic() - started]))
    listener(events.note(f"  The teacher has labelled {count:,} of {counted(job.description.unlabelled, 'image')}."))


def _outcome_file(lesson: Lesson) -> Path:
    return Path(lesson.labels).with_name(TEACHER_OUTCOME_FILE)


def is_given(lesson: Lesson) -> bool:
    """Says whether an earlier start of this run has finished the lesson."""
    return _outcome_file(lesson).exists()


def after_lesson(job: Job, lesson: Lesson) -> Job:
    """Adds the teacher's labels to the quick model's job, and the teacher's time to what it has spent."""
    count, seconds = json.loads(_outcome_file(lesson).read_bytes())
    changes = {
        "train_files": (*job.train_files, lesson.labels),
        "train_records": job.train_records + count,
        "spent_seconds": seconds,
        "card": job.card.model_copy(update={"is_taught": True}),
    }
    return job.model_copy(update=changes)
