"""Fills in what the user left open."""

import math

from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.preprocessing.geometry import working_size

DEFAULT_BUDGET = 300.0


def make_plan(config: Config, description: Description) -> Config:
    train = config.train
    batch_size = train.batch_size or 8
    lengths = [
        train.steps,
        train.epochs and math.ceil(train.epochs * description.splits["train"] / batch_size),
    ]
    steps = min(filter(None, lengths), default=None)
    chosen = {
        "batch_size": batch_size,
        "steps": steps,
        "time_budget": train.time_budget or (None if steps else DEFAULT_BUDGET),
        "learning_rate": 3e-3 if train.learning_rate is None else train.learning_rate,
    }
    model = config.model.model_copy(update={"input_size": working_size(description, config.model.input_size)})
    return config.model_copy(update={"train": train.model_copy(update=chosen), "model": model})
