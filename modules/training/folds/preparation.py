"""Makes the records and the plan that all folds share. No model of theirs is released, so this needs no pipeline."""

import math
from pathlib import Path

import numpy as np
import tensorflow as tf

from maskline.modules.config.runtime import RuntimeConfig
from maskline.modules.config.schema import Config
from maskline.modules.data.decoding.images import conform
from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.records import Encoder
from maskline.modules.data.shapes import looks_inverted
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.events import Listener, with_progress
from maskline.modules.planning.machine import measure_machine
from maskline.modules.planning.planner import make_plan, stored_as
from maskline.modules.planning.situation import Situation
from maskline.modules.preprocessing.pixels import resize_mask, to_working_form
from maskline.modules.threads import in_threads, usable_cores
from maskline.modules.training.job import Job
from maskline.modules.training.setup.job_planner import Places, plan_job
from maskline.modules.training.setup.mask_counts import add_counts, count_mask, with_shapes
from maskline.modules.wording import counted

_MEASURED = 200  # pairs, for the shapes and the normalisation
_ENCODING_RUN = 0.6  # of the budget: a frozen encoder runs once for all folds, so it is planned as for this long a run


def prepare(survey: Survey, folds: list[list[int]], config: Config, folder: Path, listener: Listener) -> Job:
    """The job's `validation_files` are the folds, one each, and it has no others."""
    inverted = _inverted(survey)
    if inverted:
        text = f"  No fold trains on {counted(len(inverted), 'mask')} that may be inverted."
        listener({"kind": "note", "text": text})
    data, statistics = _measured(
        survey, [own for at, own in enumerate(survey.samples) if at not in inverted], len(folds)
    )
    config = _for_a_fold(config, data, len(folds))
    encoder, form = Encoder.of(survey), stored_as(config, data)

    def record(index: int) -> bytes:
        sample = survey.samples[index]
        raster, mask = encoder.read(sample)
        mask = np.full_like(mask, IGNORE) if index in inverted else mask
        image = to_working_form(tf.cast(conform(raster, data.channels, data.dtype), tf.float32), form, data.dtype)
        tensors = {"image": tf.cast(image, data.dtype), "mask": resize_mask(mask[..., None], tf.shape(image)[:2])}
        example = tf.train.Example()
        features = example.features.feature
        for name, tensor in tensors.items():
            features[name].bytes_list.value.append(tf.io.serialize_tensor(tensor).numpy())
        features["name"].bytes_list.value.append(b"%09d" % index)  # records are read in the order of their names
        features["source"].int64_list.value.append(sample.pair.source)
        foreground = bool(survey.classes_in(sample) - {data.background})
        for name, values in (statistics | {"foreground_share": [float(foreground)]}).items():
            features[name].float_list.value.extend(values)
        return example.SerializeToString()

    (folder / "records").mkdir(parents=True, exist_ok=True)
    files = tuple(str(folder / "records" / f"{number}.gz") for number in range(len(folds)))
    for file, fold in with_progress(zip(files, folds, strict=True), "Preparing the folds", len(folds), listener):
        with tf.io.TFRecordWriter(file, tf.io.TFRecordOptions("GZIP", compression_level=0)) as writer:
            for content in in_threads(record, fold, min(usable_cores(), 4)):
                writer.write(content)
    places = Places(files, files, serving=None, training=str(folder.parent), export="")
    job = plan_job(config, data, places, is_chief=True, listener=listener)
    return job.model_copy(update={"train_files": ()})


def _inverted(survey: Survey) -> set[int]:
    """Where foreground is rare, a few masks with the classes swapped hold most of it, and would ruin every fold."""
    pixels, background = np.array(list(map(survey.class_pixels, survey.samples))), survey.class_list.background
    shares = (pixels.sum(1) - pixels[:, background]) / np.maximum(pixels.sum(1), 1)
    return set(np.flatnonzero(looks_inverted(shares)).tolist())


def _measured(survey: Survey, samples: list[Sample], folds: int) -> tuple[Description, dict[str, list[float]]]:
    """As if one fold were the validation split. Also gives the pixels' mean and deviation."""
    encoder, data, count = Encoder.of(survey), survey.require_sound(), len(survey.samples)
    by_pair, shares = (
        np.array(list(map(survey.class_pixels, samples))),
        {"train": 1 - 1 / folds, "validation": 1 / folds},
    )
    changes = {
        "splits": {"train": count - count // folds, "validation": count // folds, "test": 0},
        "class_pixels": {split: tuple(map(math.ceil, by_pair.sum(0) * share)) for split, share in shares.items()},
        "class_images": {"train": tuple((by_pair > 0).sum(0).tolist())},
    }
    data, counts, pixels = data.model_copy(update=changes), [], []
    # Pairs with foreground come first, as it may be rare.
    ranked = sorted(samples, key=lambda own: (len(survey.classes_in(own)) < 2, own.facts.image_digest))
    for sample in ranked[:_MEASURED]:
        raster, mask = encoder.read(sample)
        counts.append(count_mask(mask, data))
        values = conform(raster, data.channels, data.dtype).reshape(-1, data.channels)
        pixels.append(values[:: 1 + len(values) // 1000].astype(np.float64))
    mean, deviation = np.concatenate(pixels).mean(0), np.concatenate(pixels).std(0)
    statistics = {"mean": mean.tolist(), "deviation": np.where(deviation > 0, deviation, 1).tolist()}
    return with_shapes(data, add_counts(counts)), statistics


def _for_a_fold(config: Config, data: Description, folds: int) -> Config:
    """Nothing is chosen by the held-out pairs, and all folds train in this process."""

    def lasting(seconds: float | None) -> Config:
        inputs = config.train.input.model_copy(update={"parallelism": 2, "prefetch": 2, "service": None})
        train = {"time_budget": seconds, "validation_until": 1.0, "validations": 1, "input": inputs}
        runtime = RuntimeConfig(**config.runtime.model_dump(include={"precision", "xla", "code_folders"}))
        runtime = runtime.model_copy(update={"strategy": "one_device", "gpus": min(1, config.runtime.gpus)})
        train |= {"initial_weights": None}  # or a model could start from weights that have seen its fold
        return config.model_copy(update={"train": config.train.model_copy(update=train), "runtime": runtime})

    if not (budget := config.train.time_budget):
        return lasting(None)
    shared = lasting(_ENCODING_RUN * budget)
    situation = Situation(data, data.splits["train"], measure_machine(shared.runtime))
    return shared if make_plan(shared, situation).config.train.views else lasting(budget / folds)
