"""All that a training process needs to know, in a form that can be sent to it."""

import os

from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description, Stored
from maskline.modules.serving.card import Card, Normalisation

JOB_FILE = "job.json"
FINISHED_FILE = "finished.json"


class Job(Stored):
    plan: Config  # with every open choice made
    description: Description
    card: Card
    statistics: Normalisation  # of the training pixels, whatever normalisation the model uses
    train_files: tuple[str, ...]
    validation_files: tuple[str, ...]
    train_records: int  # in one epoch
    initial_weights: str | None = None
    folder: str  # for checkpoints and logs; the same whenever this fingerprint trains
    export_folder: str
    token: str  # tells this start from any other

    def path(self, *names: str) -> str:
        return os.path.join(self.folder, *names)

    @property
    def size(self) -> tuple[int, int]:
        return self.card.geometry.height, self.card.geometry.width

    @property
    def batch_size(self) -> int:
        assert self.plan.train.batch_size
        return self.plan.train.batch_size
