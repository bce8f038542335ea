"""Publishing, rollback and clean on real exported models, with a kill or a full disk at every step."""

import errno
import itertools
import multiprocessing
import os
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from maskline import InputError
from maskline.modules.config.cloud import CloudConfig
from maskline.modules.config.gate import GateConfig
from maskline.modules.exports.card import CARD_FILE, model_digest, read_card
from maskline.modules.exports.export_file import ONNX_FILE
from maskline.modules.releases import publishing
from maskline.modules.releases.integrity import require_sound, why_unusable
from maskline.modules.releases.publishing import RefusedError, publish
from maskline.modules.releases.serving_folder import (
    Release,
    finish_pending,
    live_release,
    live_version,
    use_claims,
    versions,
)
from maskline.pipeline.cleanup import plan_removals, remove
from maskline.pipeline.manual_releases import promote, roll_back
from maskline.pipeline.metadata.history import History, lineage_of
from maskline.pipeline.metadata.logs import FolderLog, StepRecord
from maskline.pipeline.metadata.store import open_store
from maskline.pipeline.workdir import Workdir
from tests.exports import exported
from tests.samples import command, command_json, photo, save

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def one_smoke_test_for_each_model():
    """These tests publish the same three models hundreds of times, and a fresh TensorFlow takes seconds."""
    sound = set()

    def remembering(model):
        if (content := model_digest(model)) in sound:
            return None
        return why_unusable(model) or sound.add(content)

    with mock.patch.object(publishing, "why_unusable", remembering):
        yield


@pytest.fixture(scope="module")
def models(tmp_path_factory, one_smoke_test_for_each_model):
    home = tmp_path_factory.mktemp("models")
    paths = {name: exported(home / name, kernel_value=ord(name), fingerprint=name).path for name in "abc"}
    assert list(ThreadPoolExecutor(2).map(publishing.why_unusable, paths.values())) == [None] * 3
    return paths


def push(workdir, model, **fields):
    name = read_card(model).fingerprint
    draft = {"fingerprint": name, "run_id": f"run-{name}", "baseline": live_version(workdir.serving)} | fields
    return publish(workdir.serving, lambda scratch: shutil.copytree(model, scratch / "model"), Release(**draft))


def served(workdir):
    return "".join(read_card(workdir.serving / str(version)).fingerprint for version in versions(workdir.serving))


@pytest.fixture
def workdir(tmp_path, models):
    workdir = Workdir(tmp_path / "work").create()
    for name in "ab":
        push(workdir, models[name])
        History(workdir).note(f"run-{name}", fingerprint=name)
    return workdir


def test_versions_count_up_as_numbers_past_a_model_copied_in_by_hand(workdir, models):
    for name in ("9", "10", "notes"):
        shutil.copytree(models["a"], workdir.serving / name)
    release = push(workdir, models["c"])
    assert (release.version, release.baseline, release.reference) == (11, 10, 11)
    assert live_release(workdir.serving) == release


@pytest.mark.parametrize("shared", [False, True])
def test_of_models_compared_with_one_baseline_only_one_goes_live(workdir, models, shared):
    if shared:
        use_claims(workdir.serving)

    def attempt(index):
        try:
            return push(workdir, models["c"], run_id=str(index), baseline=2).version
        except RefusedError as error:
            assert "Version 3 went live in the meantime" in str(error)

    assert [version for version in ThreadPoolExecutor(8).map(attempt, range(8)) if version] == [3]


def test_on_a_shared_disk_a_version_is_never_seen_half_copied(workdir, models):
    use_claims(workdir.serving)

    def stop_at_a_file_of_its_own(event, arguments):
        if event == "os.mkdir" and Path(arguments[0]).is_relative_to(workdir.serving / "3"):
            os._exit(0)

    struck(lambda: (sys.addaudithook(stop_at_a_file_of_its_own), push(workdir, models["c"])), -1, "kill")
    assert served(workdir) == "abc"


def test_a_retried_push_publishes_once(workdir, models):
    assert push(workdir, models["b"], baseline=1).version == 2
    assert served(workdir) == "ab"


@pytest.mark.parametrize("fault", ["cut short", "nan"])
def test_a_model_that_a_fresh_process_cannot_use_stays_out(workdir, models, tmp_path, fault):
    if fault == "nan":
        broken = exported(tmp_path / "nan", kernel_value=float("nan"), onnx=False, fingerprint="n").path
    else:
        broken = shutil.copytree(models["c"], tmp_path / "short")
        os.truncate(next(broken.glob("variables/*data*")), 10)
    with pytest.raises(RefusedError, match="NaN" if fault == "nan" else "fresh process"):
        push(workdir, broken)
    assert served(workdir) == "ab"


def test_rollbacks_walk_back_and_only_promote_undoes_one(workdir, models):
    push(workdir, models["c"])
    assert (roll_back(workdir, None, "x")[0].restores, roll_back(workdir, None, None)[0].restores) == (2, 1)
    assert served(workdir) == "abcba"
    with pytest.raises(InputError, match="no earlier model"):
        roll_back(workdir, None, None)
    with pytest.raises(InputError, match="maskline promote run-c"):
        roll_back(workdir, 3, None)
    with pytest.raises(RefusedError, match="withdrew"):
        push(workdir, models["b"], run_id="next-week")

    release, is_new = promote(workdir, "run-b", "it was the lamp")
    assert (is_new, release.reason, [item.fingerprint for item in release.withdrawn]) == (
        True,
        "it was the lamp",
        ["c"],
    )
    assert promote(workdir, "2", "again") == (release, False)
    assert served(workdir) == "abcbab"


def test_a_rollback_to_a_version_withdraws_all_after_it_even_if_the_live_one_is_damaged(workdir, models):
    push(workdir, models["c"])
    (workdir.serving / "3/saved_model.pb").unlink()
    assert [item.version for item in roll_back(workdir, 1, None)[0].withdrawn] == [2, 3]


def test_the_weights_of_a_withdrawn_model_stay_out_under_another_fingerprint(workdir, models):
    roll_back(workdir, None, None)
    with pytest.raises(RefusedError, match="withdrew") as refusal:
        push(workdir, models["b"], fingerprint="one more test image", run_id="next-week")
    assert (refusal.value.decision, served(workdir)) == ("withdrawn", "aba")


def test_a_rollback_brings_back_the_references_of_its_model_and_a_promotion_has_none(workdir, models):
    push(workdir, models["c"], references=[1])
    push(workdir, models["b"], fingerprint="d", run_id="run-d", references=[1, 3])
    assert roll_back(workdir, None, None)[0].references == [1]
    assert promote(workdir, "2", "a new convention")[0].references == []


@pytest.mark.parametrize("has_second_copy", [True, False])
def test_a_deleted_rollback_is_reported_and_mended(workdir, models, has_second_copy):
    push(workdir, models["c"])
    command_json("rollback", 1, "--workdir", workdir.root)
    shutil.rmtree(workdir.serving / "4")
    if not has_second_copy:
        (workdir.root / "last-release.json").unlink()
    image = save(workdir.root.parent / "in/a.png", photo("a"))
    predict = ["predict", image, "--out", workdir.root.parent / "out"]
    for arguments, status in ((["runs"], 0), (predict, 2), ([*predict, "--model", 3], 0)):
        done = command(*arguments, "--workdir", workdir.root)
        assert (
            done.returncode == status and "Version 3 was withdrawn by a rollback, but it is live again" in done.stderr
        )
    with pytest.raises(InputError, match="maskline rollback"):
        require_sound(workdir.serving, live_release(workdir.serving))
    release, _ = roll_back(workdir, None, None)
    assert (release.restores, [withdrawal.version for withdrawal in release.withdrawn]) == (1, [2, 3])
    assert command("runs", "--workdir", workdir.root).stderr == ""


@pytest.mark.parametrize("shared", [False, True])
def test_a_model_that_is_live_again_by_a_deletion_may_be_promoted(workdir, shared):
    if shared:
        use_claims(workdir.serving)
    roll_back(workdir, None, None)
    shutil.rmtree(workdir.serving / "3")
    release, is_new = promote(workdir, "2", "it was right")
    assert (is_new, release.withdrawn, served(workdir)) == (True, [], "abb")


@pytest.mark.parametrize("file", ["saved_model.pb", "variables/variables.index", CARD_FILE, ONNX_FILE])
def test_a_damaged_live_model_is_reported_and_a_rollback_mends_it(workdir, models, file):
    os.truncate(workdir.serving / "2" / file, 20)
    with pytest.raises(InputError, match=f"version 2, is damaged: .*{file}"):
        require_sound(workdir.serving, live_release(workdir.serving))
    assert roll_back(workdir, None, None)[0].restores == 1

    os.truncate(workdir.serving / "3" / file, 20)  # no earlier model is left, but version 1 is a copy of this one
    roll_back(workdir, None, None)
    require_sound(workdir.serving, live_release(workdir.serving))
    assert model_digest(workdir.serving / "4") == model_digest(models["a"])


def test_an_edited_card_stops_a_run_and_the_advice_mends_it(workdir, models):
    shutil.copytree(models["b"], workdir.root / "artifacts/Trainer/model/1/Format-Serving")
    edited = read_card(models["b"]).model_copy(update={"min_region": {"light": 9999}})
    save(workdir.serving / "2" / CARD_FILE, edited.model_dump_json())
    with pytest.raises(InputError, match=r"(?s)version 2, is damaged: .*maskline\.json.*`maskline rollback 2 "):
        require_sound(workdir.serving, live_release(workdir.serving))
    release, _ = roll_back(workdir, 2, None)
    assert (release.withdrawn, model_digest(workdir.model_path())) == ([], model_digest(models["b"]))


def test_a_model_whose_only_onnx_file_is_damaged_is_served_again_without_it(workdir, models):
    os.truncate(workdir.serving / "2" / ONNX_FILE, 20)
    roll_back(workdir, 2, None)
    require_sound(workdir.serving, live_release(workdir.serving))
    assert served(workdir) == "abb" and not (workdir.model_path() / ONNX_FILE).exists()


def test_of_two_rollbacks_at_once_the_second_finds_it_already_rolled_back(workdir, models):
    push(workdir, models["c"])
    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(lambda _: command("rollback", "--workdir", workdir.root), range(2)))
    assert [done.returncode for done in both] == [0, 0] and served(workdir) == "abcb"
    assert sorted("It is already rolled back" in done.stdout for done in both) == [False, True]


def test_a_rollback_that_a_run_overtakes_names_its_version_in_the_advice(workdir, models):
    push(workdir, models["c"])
    with pytest.raises(InputError, match=r"(?s)Nothing was rolled back.*version 3 live.*`maskline rollback 1 "):
        roll_back(workdir, None, None, seen=2)
    assert served(workdir) == "abc"


def test_a_rollback_passes_over_a_damaged_version_and_a_damaged_record(workdir, models):
    push(workdir, models["c"])
    (workdir.serving / "2/saved_model.pb").write_text("damaged")
    with pytest.raises(InputError, match="Version 2 is damaged"):
        roll_back(workdir, 2, None)
    (workdir.serving / "3/assets.extra/release.json").write_text("{")
    release, _ = roll_back(workdir, None, None)
    assert (release.restores, [withdrawal.version for withdrawal in release.withdrawn]) == (1, [2, 3])


def test_report_takes_a_version_and_says_whose_it_gives(workdir):
    for name in "ab":
        save(workdir.runs / f"run-{name}/report.html", name)

    def report(*arguments):
        done = command("report", *arguments, "--workdir", workdir.root)
        return Path(done.stdout.strip()).read_text(), done.stderr

    assert report(1)[0] == "a" and report()[0] == "b"
    roll_back(workdir, None, None)
    assert (
        report()
        == report(3)
        == ("a", "This is the report of run run-a, which trained version 1. Its model is live, as version 3.\n")
    )
    assert "Its model was withdrawn" in report(2)[1]


def test_clean_keeps_what_is_live_and_needed_and_forgets_nothing(workdir, models):
    push(workdir, models["c"], reference=1)
    roll_back(workdir, None, "bad")
    push(workdir, models["a"], run_id="again", reference=1)
    history, rules = History(workdir), GateConfig()
    assert plan_removals(history, rules, 1, None) == []
    remove(history, plan_removals(history, rules, 1, 1), rules, 1)
    assert versions(workdir.serving) == [1, 4, 5]  # the reference, the rollback's target, and the live one
    states = [(entry["removed"], entry["withdrawn"]) for entry in lineage_of(history)["history"]]
    assert states == [(False, False), (True, False), (True, True), (False, False), (False, False)]
    assert roll_back(workdir, None, None)[0].restores == 4


def test_a_workdir_that_a_cluster_takes_over_keeps_its_history(workdir, models):
    History(workdir).catch_up()
    shutil.rmtree(workdir.serving / "1")
    workdir.create_shared(CloudConfig())
    FolderLog(workdir).write_step("run-c", "Ingest", StepRecord(started=1, state="complete"))
    push(workdir, models["c"])
    history = History(workdir)
    assert [(record.run_id, record.version) for record in history.runs()] == [("run-a", 1), ("run-b", 2), ("run-c", 3)]
    assert [entry["removed"] for entry in lineage_of(history)["history"]] == [True, False, False]


@pytest.mark.parametrize("weights", ["encoder.safetensors", "anomaly-encoder.safetensors"])
def test_clean_takes_the_pretrained_weights_of_every_run_but_the_one_that_can_resume(workdir, weights):
    needless = [f"finished/{weights}", "planned/circumstances.json", f"planned/{weights}"]
    for name in (*needless, "finished/job.json", "finished/finished.json", "begun/job.json", f"begun/{weights}"):
        (workdir.training / name).parent.mkdir(parents=True, exist_ok=True)
        (workdir.training / name).write_text("content")
    removals = plan_removals(History(workdir), GateConfig(), 1, None)
    assert [removal.path for removal in removals] == [workdir.training / name for name in needless]


def test_clean_keeps_the_encoded_images_that_were_used_last(workdir):
    for age, name in enumerate(("newest", "older")):
        file = workdir.training / "features" / name / "view"
        file.parent.mkdir(parents=True)
        file.write_text("content")
        os.utime(file.parent, (1000 - age,) * 2)
    assert [removal.path for removal in plan_removals(History(workdir), GateConfig(), 1, None)] == [file.parent]


def struck(action, nth, fault):
    """Runs it in a child, where the fault strikes at the nth call into the file system. Says whether it did."""
    calls = multiprocessing.get_context("fork").Value("i", 0, lock=False)

    def strike(event, _):
        if event == "open" or event.startswith(("os.", "shutil.", "fcntl.")):
            calls.value += 1
            if calls.value == nth and fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if calls.value == nth:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if not (child := os.fork()):
        try:
            sys.addaudithook(strike)
            action()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    return calls.value >= nth


@pytest.mark.parametrize(("fault", "action"), [("kill", "push"), ("kill", "rollback"), ("full disk", "push")])
def test_a_fault_at_each_step_leaves_a_whole_model_and_a_true_history(workdir, models, tmp_path, fault, action):
    History(workdir).note("run-c")
    new, outcomes = "c" if action == "push" else "a", set()
    for nth in itertools.count(1):
        place = Workdir(shutil.copytree(workdir.root, tmp_path / str(nth)))

        def release(place=place):
            return push(place, models["c"]) if action == "push" else roll_back(place, None, "why")

        reached = struck(lambda place=place: (release(), History(place).catch_up()), nth, fault)
        outcome, history = served(place), History(place)
        outcomes.add(outcome)
        assert model_digest(place.model_path()) == model_digest(models[outcome[-1]])  # which a fresh process has called
        assert "".join(logged.fingerprint for logged in history.releases()) == outcome
        assert history.run("run-c").status == ("pushed" if outcome == "abc" else "interrupted")

        if outcome == "ab":
            release()
        history.catch_up()
        assert (served(place), len(open_store(place).get_contexts_by_type("release"))) == (f"ab{new}", 3)
        shutil.rmtree(place.root)
        if not reached:
            break
    assert outcomes == {"ab", f"ab{new}"} and nth > 30


def like_a_bucket(event, arguments):
    if event in ("os.link", "fcntl.flock") or (event == "os.rename" and os.path.isdir(arguments[0])):
        raise OSError(errno.ENOTSUP, "a bucket has no links, no locks and no renaming of folders")


def test_so_does_a_kill_at_each_step_where_folders_cannot_be_renamed(workdir, models, tmp_path):
    use_claims(workdir.serving)
    outcomes = set()
    for nth in itertools.count(1):
        place = Workdir(shutil.copytree(workdir.root, tmp_path / str(nth)))
        reached = struck(lambda place=place: (sys.addaudithook(like_a_bucket), push(place, models["c"])), nth, "kill")
        assert model_digest(place.model_path()) == model_digest(models[served(place)[-1]])
        outcome = served(place)
        finish_pending(place.serving)
        outcomes.add((outcome, served(place)))
        for claim in place.serving.glob(".claims/*"):
            os.utime(claim, (0, 0))
        push(place, models["c"])
        assert (served(place), model_digest(place.model_path())) == ("abc", model_digest(models["c"]))
        assert not list(place.model_path().rglob(".*"))
        shutil.rmtree(place.root)
        if not reached:
            break
    assert outcomes == {("ab", "ab"), ("ab", "abc"), ("abc", "abc")}


def test_a_report_says_what_happened_later(workdir):
    pages = [save(workdir.runs / f"run-{name}/report.html", "<main><header>") for name in "ab"]
    roll_back(workdir, None, "<b>lamp")
    assert "restored by a rollback, and became version 3" in pages[0].read_text()
    assert re.search("withdrew this model, on .* .&lt;b&gt;lamp", pages[1].read_text())
