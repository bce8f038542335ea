"""All that a training process needs to know, in a form that can be sent to it."""

import json
import math
import os
from pathlib import Path

from maskline.modules.config.schema import Plan
from maskline.modules.data.description import Description, Stored
from maskline.modules.exports.card import Card, Normalisation
from maskline.modules.planning.planner import window_of
from maskline.modules.preprocessing.geometry import Size
from maskline.modules.tasks import Task, task_of

JOB_FILE = "job.json"
LOG_FILE = "log.jsonl"
FINISHED_FILE = "finished.json"
UNCHECKED_ONNX_FILE = "unchecked.onnx"
MEASUREMENTS_FILE = "circumstances.json"
ENCODER_FILE, ANOMALY_FILE = "encoder.safetensors", "anomaly-encoder.safetensors"
TEACHER_LABELS_FILE, TEACHER_OUTCOME_FILE = "teacher-labels.gz", "teacher-labels.json"
FEATURES_FOLDER = "features"  # beside the jobs' folders, which share it


def training_folder(training: str | Path, fingerprint: str) -> Path:
    return Path(training, fingerprint[:16])


def warnings_file(model: Path) -> Path:
    """Gives the file of training's warnings. It lies beside the model, so that a cached run can tell them again."""
    return model.with_name("warnings.json")


def training_warnings(model: Path) -> list[str]:
    file = warnings_file(model)
    return json.loads(file.read_bytes()) if file.exists() else []


class Lesson(Stored):
    """What a teacher does once it is trained."""

    images: tuple[str, ...]  # files of unlabelled records
    labels: str  # the file to write them to
    seconds: float | None  # that it may take


class Job(Stored):
    plan: Plan
    reasons: tuple[tuple[str, str], ...] = ()  # each choice, and why it was made
    remarks: tuple[str, ...] = ()  # on the whole plan, such as its latency
    description: Description
    card: Card
    statistics: Normalisation  # of the training pixels, whatever normalisation the model uses
    train_files: tuple[str, ...]
    validation_files: tuple[str, ...]
    train_records: int
    epoch_size: float  # in samples: the images, or as many patches as would cover them
    stored: Size | float  # the size or the scale of Transform's records
    encoder_weights: str | None = None  # a safetensors file that every worker can read
    anomaly_weights: str | None = None  # the same, for the encoder of the prototypes
    held_back: frozenset[str] = frozenset()  # the keys of good parts that are not trained on
    reserved_seconds: float = 0.0  # of the time budget, for the prototypes and the operating point
    spent_seconds: float = 0.0  # of it, by a teacher
    lesson: Lesson | None = None  # only a teacher has one, and it exports nothing
    teacher: "Job | None" = None  # which must give its lesson first
    folder: str  # for checkpoints and logs; the same whenever this fingerprint trains
    export_folder: str
    token: str  # tells this start from any other
    reused_model: str | None = None  # whose weights are exported again, with no training

    def path(self, *names: str) -> str:
        return os.path.join(self.folder, *names)

    @property
    def task(self) -> Task:
        return task_of(self.description)

    @property
    def window(self) -> Size:
        return window_of(self.plan)

    @property
    def area_ratio(self) -> float:
        """How many of an image's pixels one pixel at the working size stands for."""
        geometry = self.card.geometry
        if geometry.mode == "tiles":
            return geometry.scale**-2
        return math.prod(self.description.median_size) / math.prod(geometry.size)

    @property
    def batch_size(self) -> int:
        return self.plan.train.batch_size
