"""Notices a method whose results have changed while its version has not. tests/methods has the inputs."""

import json

import pytest

from maskline.modules import methods
from tests.methods.record import METHODS, RECORDED, results_of, updated
from tests.methods.results import changed

RECORD = {"version": 3, "results": {"loss": [0.5, 2.0], "plan": "abc"}}


@pytest.mark.parametrize("method", METHODS)
def test_the_results_are_those_recorded_for_this_version(method, tmp_path):
    recorded, version = json.loads(RECORDED.read_text())[method], getattr(methods, method)
    assert version == recorded["version"], f"{method} has a new version. Run `make record-methods`."
    results = results_of(method, tmp_path)
    different = changed(recorded["results"], results)
    assert not different, (
        f"These results have changed: {'; '.join(different)}.\n"
        f"If that is meant, raise {method} to {version + 1} in modules/methods.py, and run "
        "`make record-methods`. Otherwise users would keep the models and scores of the old method."
    )
    assert results.keys() == recorded["results"].keys(), "Results were added or removed. Run `make record-methods`."


def test_every_stated_method_is_covered():
    assert {name for name in vars(methods) if name.isupper()} == set(METHODS)


@pytest.mark.parametrize("change", [{"loss": [0.5, 2.01]}, {"loss": [0.5]}, {"plan": "abd"}])
def test_other_results_are_recorded_only_under_a_higher_or_an_unreleased_version(change):
    results = RECORD["results"] | change
    with pytest.raises(ValueError, match="its version is still 3"):
        updated(RECORD, 3, results)
    with pytest.raises(ValueError, match="has fallen"):
        updated(RECORD, 2, results)
    assert updated(RECORD, 4, results) == {"version": 4, "results": results}
    assert updated(RECORD, 3, results, unreleased=True) == {"version": 3, "results": results}


def test_a_new_result_needs_no_new_version_and_rounding_moves_no_figure():
    results = {"loss": [0.50001, 2.0], "plan": "abc", "new": "def"}
    assert updated(RECORD, 3, results)["results"] == RECORD["results"] | {"new": "def"}
