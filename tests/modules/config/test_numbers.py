"""No setting takes a number that the arithmetic behind it can't hold."""

import re

import pytest

from maskline import InputError, load_config
from maskline.modules.config.loading import setting_names
from maskline.modules.config.schema import Config


def takes_numbers(name):
    kind = Config
    for part in name.split("."):
        kind = kind.model_fields[part].annotation
    return re.search(r"\b(int|float)\b", str(kind)) and name != "train.loss"


NESTED = ["train.loss={dice: #}", "train.class_weights={a: #}", "model.min_region={a: #}", "model.input_size=8x#"]
NESTED += ["data.sources=[{path: a, weight: #}]", "cloud.resources={Trainer: {cpu: #}}", "train.time_budget=#h"]
NESTED += ["runtime.profile_steps=1,#"]


@pytest.mark.parametrize(
    "number", ["1" + "0" * 400, "-1" + "0" * 400, "9" * 5000, "1e400", "1e300", "nan", "inf"], ids=len
)
def test_a_huge_or_non_finite_number_is_refused_in_brief(number):
    settings = [f"{name}=#" for name in setting_names() if takes_numbers(name)]
    assert len(settings) > 80
    for setting in [*settings, *NESTED]:
        if (setting, number) != ("train.loss_bound=#", "1e300"):
            with pytest.raises(InputError, match=re.escape(setting.partition("=")[0])) as raised:
                load_config(overrides=setting.replace("#", number))
            assert len(str(raised.value)) < 600


@pytest.mark.parametrize("name", ["train.steps", "train.time_budget", "train.learning_rate", "seed"])
def test_so_is_one_from_python(name):
    with pytest.raises(InputError, match=name):
        load_config(overrides={name: 10**5000})


def test_large_numbers_that_stand_for_no_limit_are_accepted():
    train = load_config(overrides=[f"train.steps={10**12}", "train.time_budget=365d", "train.loss_bound=1e300"]).train
    assert (train.steps, train.time_budget, train.loss_bound) == (10**12, 365 * 86400, 1e300)
