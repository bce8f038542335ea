"""Two pushes, a rejection and a rollback that holds, under each runner."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cloud.platforms import OnKubeflow
from tests.samples import command, command_json, save, sets, write_learnable

pytestmark = pytest.mark.engines
# The size is stated, or the plan would choose it by timing each size against the live model.
MODEL, TRAIN = {"depth": 2, "width": 8, "input_size": [48, 64]}, {"steps": 80, "learning_rate": 0.01}


def tell_story(home, work, run):
    """Gives each run's result, and the test images of the two releases."""
    data, good = write_learnable(home / "volume/data"), {"model": MODEL, "train": TRAIN}
    results = [run(data, {"model": MODEL | {"input_size": 16}, "train": TRAIN})]
    for number in range(40):  # a split goes by the name, so only the workdir's memory keeps these apart
        for file in data.glob(f"*/part{number}.*"):
            file.rename(file.with_stem(f"renamed{number}"))
    results += [run(data, good), run(data, {"model": MODEL, "train": TRAIN | {"steps": 1}})]
    assert command_json("rollback", "--workdir", work)["restores"] == 1
    results.append(run(data, good))
    promoted = command_json("promote", results[2]["run_id"], "--reason", "a trial", "--workdir", work)
    assert (promoted["version"], promoted["overruled"]) == (4, results[2]["reasons"])

    records = (json.loads((work / f"serving/{version}/assets.extra/training.json").read_bytes()) for version in (1, 2))
    first, second = ({pair["image"] for pair in record["pairs"] if pair["split"] == "test"} for record in records)
    assert first and first <= second
    return results


def on_this_machine(home, runner):
    def run(data, settings):
        config = save(home / "config.json", json.dumps(settings))
        done = command(
            "run", "--runner", runner, "--data", data, "--config", config, "--workdir", home / "work", "--json"
        )
        result = json.loads(done.stdout)
        assert done.returncode == 3 * (result.get("status") == "rejected"), done.stderr
        return result

    return tell_story(home, home / "work", run)


def on_kubeflow(home):
    cluster, names = OnKubeflow(home, *sets("cloud.fail_if_rejected=true")), iter("abcd")

    def run(data, settings):
        statuses = cluster.run(name := next(names), data, settings)
        rejected = statuses.pop("Verdict", None)
        statuses.ended_well()
        assert rejected == 3 * (cluster.result(name)["status"] == "rejected")
        return cluster.result(name)

    return tell_story(home, cluster.work, run)


def test_all_three_runners_give_the_same_verdicts(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        stories = [pool.submit(on_kubeflow, tmp_path / "kubeflow")]
        stories += [pool.submit(on_this_machine, tmp_path / runner, runner) for runner in ("local", "beam")]
    verdicts = [("pushed", "passed", 1, None), ("pushed", "passed", 2, 1)]
    verdicts += [("rejected", "below_floor", None, 2), ("rejected", "withdrawn", None, 3)]
    results = [story.result() for story in stories]
    for story in results:
        assert [
            tuple(result[name] for name in ("status", "decision", "version", "baseline")) for result in story
        ] == verdicts
        for name in ("metrics", "checks", "difference"):
            assert [result[name] for result in story] == [result[name] for result in results[0]]
