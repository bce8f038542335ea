"""Decides whether a strong model should label the unlabelled images for a quick one, and shares out the budget."""

import math

from maskline.modules.config.model import ModelConfig
from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.planning.plan import Situation, training_cost
from maskline.modules.planning.planner import make_plan, stored_as

TRAINING_SHARE, LABELLING_SHARE = 0.3, 0.2  # of the time budget; the quick model gets what those leave
_LEAST_LEAD = 1.5  # times the quick model's work


def wants_teacher(config: Config, situation: Situation) -> bool:
    """Says whether a teacher would be much stronger than the model that the labels alone give."""
    data, alone = situation.data, make_plan(config, situation).config
    teacher = make_plan(teacher_for(config, alone, data), Situation(data, situation.train_records, situation.machine))
    return _work(teacher.config.model, data) >= _LEAST_LEAD * _work(alone.model, data)


def teacher_for(config: Config, student: Config, data: Description) -> Config:
    """Gives the teacher's settings, as for a run with no limit on latency."""
    budget = student.train.time_budget
    length = {
        "time_budget": budget and TRAINING_SHARE * budget,
        "steps": config.train.steps,
        "epochs": config.train.epochs,
    }
    stored = stored_as(config, data)
    # Transform has stored the images for the quick model's settings.
    is_free = stored == stored_as(config.with_settings({"model": ModelConfig()}), data)
    model = (
        ModelConfig() if is_free else ModelConfig(**{"input_size" if isinstance(stored, tuple) else "scale": stored})
    )
    teacher = Config(model=model, runtime=config.runtime.with_settings({"mlflow": None}), seed=config.seed)
    return teacher.with_settings({f"train.{name}": value for name, value in length.items()})


def _work(model: ModelConfig, data: Description) -> float:
    """Estimates the operations for one image, up to a common factor."""
    area = math.prod(model.input_size or data.median_size) * (model.scale or 1) ** 2
    return area * training_cost(model.with_settings({"frozen_stages": 0}))
