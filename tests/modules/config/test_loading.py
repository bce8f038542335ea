import pytest
from pydantic import ValidationError

from maskline import InputError, load_config
from tests.samples import save


def test_later_settings_win_key_by_key(tmp_path):
    first = save(tmp_path / "a.yaml", "train: {steps: 1, epochs: 1, batch_size: 1}\nseed: 1")
    second = save(tmp_path / "b.json", '{\n\t"train": {"epochs": 2, "batch_size": 2}}')
    config = load_config(first, second, overrides=["train.batch_size=3"])
    assert (config.train.steps, config.train.epochs, config.train.batch_size, config.seed) == (1, 2, 3, 1)


def test_the_config_is_frozen():
    with pytest.raises(ValidationError):
        load_config().train.steps = 5


@pytest.mark.parametrize(("typed", "seconds"), [("90", 90), ("5m", 300), ("1h30m", 5400), ("2.5 Min", 150)])
def test_durations(typed, seconds):
    assert load_config(overrides=[f"train.time_budget={typed}"]).train.time_budget == seconds


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.learning_rte=1", "Did you mean train.learning_rate?"),
        ("trian.steps=1", "Did you mean train.steps?"),
        ("batch_size=4", "Did you mean train.batch_size?"),
        ("model.batch_size=4", "Did you mean train.batch_size?"),
        ("data.sources=[{path: a, wieght: 2}]", "Did you mean weight?"),
        ("train.steps=true", "should be a valid integer"),
        ("train.steps=0", "should be greater than 0"),
        ("train.learning_rate=nan", "should be a finite number"),
        ("train.time_budget=5ms", "should be a duration"),
        ("data.on_error=ignore", "should be 'stop' or 'skip'"),
        ("data.classes={a: 0, b: #ff0000}", "can't be read"),
        ("data.mask_pattern=.*", "should have a group"),
        ("train=5", "should be a section"),
        ("train.steps", "Write key=value"),
    ],
)
def test_a_bad_setting_is_explained(override, expected):
    with pytest.raises(InputError) as error:
        load_config(overrides=[override])
    assert expected in str(error.value)


def test_yaml_guesses_nothing(tmp_path):
    config = load_config(save(tmp_path / "c.yaml", "data: {classes: [no, on, 010]}\ntrain: {learning_rate: 1e-3}"))
    assert [item.name for item in config.data.classes] == ["no", "on", "010"]
    assert config.train.learning_rate == 0.001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "sets" / "a").mkdir(parents=True)
    text = "Data:\r\n  Sources: [sets\\a]\r\n\r\n  classes: [Fond, Défaut]\r\n\xa0\xa0ON_ERROR:\xa0Skip\r\n"
    data = load_config(save(tmp_path / "c.yaml", text.encode(encoding))).data
    assert [item.name for item in data.classes] == ["Fond", "Défaut"]
    assert (data.on_error, data.sources[0].path) == ("skip", str(tmp_path / "sets/a"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "train:\n  steps: 1\ntrain:\n  epochs: 1",
            "line 3, is not valid YAML or JSON: train is given twice",
        ),
        ("train:\n  stepz: 1", "c.yaml: train.stepz is not a setting"),
        ("- 1", "holds no settings"),
        ("a: &a [*a]", "nested too deeply"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, expected):
    with pytest.raises(InputError, match=expected):
        load_config(save(tmp_path / "c.yaml", text))


def test_a_config_survives_the_trip_to_another_process():
    config = load_config(overrides=["data.classes={a: 0, b: [1, 2]}", "data.sources=x", "model.input_size=64x96"])
    assert type(config).model_validate_json(config.model_dump_json(exclude_defaults=True)) == config


def test_a_length_replaces_that_of_a_preset_but_not_the_users_own(tmp_path):
    train = load_config("azure-pets", overrides="train.steps=900").train
    assert (train.steps, train.epochs) == (900, None)
    train = load_config("nvidia-dagm", overrides=["train.epochs=2", "train.steps=900"]).train
    assert (train.steps, train.epochs) == (900, 2)
    assert load_config("azure-pets", overrides="train.time_budget=1h").train.epochs == 7
