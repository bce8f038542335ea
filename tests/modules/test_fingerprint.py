from maskline import load_config
from maskline.modules.fingerprint import fingerprint


def of(*settings, data="digest"):
    return fingerprint(data, load_config(overrides=settings))


def test_data_and_training_settings_change_the_fingerprint():
    assert len({of(), of(data="other"), of("seed=1"), of("train.steps=9"), of("model.width=4")}) == 5


def test_the_gate_the_path_and_spelling_do_not():
    assert of() == of("gate.min_miou=0.9") == of("data.sources=moved") == of("seed=0")
    assert of("train.time_budget=5m") == of("train.time_budget=300")
