"""Decides whether a strong model should label the unlabelled images for a quick one, and shares out the budget."""

import math

from maskline.modules.config.model import ModelConfig
from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.planning.plan import Situation, training_cost
from maskline.modules.planning.planner import make_plan, stored_as

TRAINING_SHARE, LABELLING_SHARE = 0.3, 0.2  # of the time budget; the quick model gets what those leave
_LEAST_LEAD = 1.5  # times the quick model's work


def teacher_for(config: Config, student: Config, situation: Situation) -> Config | None:
    """Gives the teacher's settings, as for a run with no limit on latency; or None if it would be no stronger."""
    budget = student.train.time_budget
    length = {
        "time_budget": budget and TRAINING_SHARE * budget,
        "steps": config.train.steps,
        "epochs": config.train.epochs,
    }
    stored = stored_as(config, situation.data)
    # Transform has stored the images for the quick model's settings.
    is_free = stored == stored_as(config.with_settings({"model": ModelConfig()}), situation.data)
    model = (
        ModelConfig() if is_free else ModelConfig(**{"input_size" if isinstance(stored, tuple) else "scale": stored})
    )
    teacher = Config(model=model, runtime=config.runtime.with_settings({"mlflow": None}), seed=config.seed)
    teacher = teacher.with_settings({f"train.{name}": value for name, value in length.items()})
    planned = make_plan(teacher, Situation(situation.data, situation.train_records, situation.machine)).config
    is_stronger = _work(planned.model, situation.data) >= _LEAST_LEAD * _work(student.model, situation.data)
    return teacher if is_stronger else None


def _work(model: ModelConfig, data: Description) -> float:
    """Estimates the operations for one image, up to a common factor."""
    area = math.prod(model.input_size or data.median_size) * (model.scale or 1) ** 2
    return area * training_cost(model.with_settings({"frozen_stages": 0}))
