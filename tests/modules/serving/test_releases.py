from concurrent.futures import ThreadPoolExecutor

from maskline.modules.serving.releases import LiveModelChangedError, live_version, publish, read_release
from tests.samples import save


def staged(folder):
    return save(folder / "assets.extra/maskline.json", "{}").parent.parent


def test_versions_count_up_as_numbers(tmp_path):
    serving = tmp_path / "serving"
    for name in ("9", "10", "notes"):
        staged(serving / name)
    assert publish(staged(tmp_path / "new"), serving, 10, {"run_id": "r"}) == 11
    assert read_release(serving / "11") == {"run_id": "r", "version": 11, "baseline": 10}


def test_of_models_compared_with_one_baseline_only_one_goes_live(tmp_path):
    def attempt(index):
        try:
            return publish(staged(tmp_path / str(index)), tmp_path / "serving", None, {})
        except LiveModelChangedError:
            return None

    assert [version for version in ThreadPoolExecutor(8).map(attempt, range(8)) if version] == [1]
    assert live_version(tmp_path / "serving") == 1
