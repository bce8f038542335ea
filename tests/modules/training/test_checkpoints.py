import pytest

from maskline import load_config
from maskline.modules.training.learner import seconds_between_saves


@pytest.mark.parametrize(
    ("length", "saving_takes", "expected"),
    [
        ("train.time_budget=60s", [], 2),
        ("train.time_budget=60s", [0.01], 2),
        ("train.time_budget=60s", [0.1], 5),
        ("train.time_budget=60s", [0.01, 0.5], 2),
        ("train.time_budget=60s", [5], 30),
        ("train.time_budget=1h", [0.01], 30),
        ("train.steps=100", [0.01], 30),
    ],
)
def test_a_short_run_saves_often_if_that_is_cheap(length, saving_takes, expected):
    assert seconds_between_saves(load_config(overrides=[length]), saving_takes) == pytest.approx(expected)
