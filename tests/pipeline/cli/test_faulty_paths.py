"""Each faulty path gets its cause and its fix."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from maskline import InputError
from maskline.modules.exports.card import read_card
from maskline.modules.inference.batch.jobs import plan_jobs
from maskline.pipeline.cli.display import print_table
from maskline.pipeline.cli.main import maskline
from maskline.pipeline.cli.text import printable
from maskline.pipeline.metadata.history import History
from maskline.pipeline.workdir import Workdir
from tests.exports import exported
from tests.samples import command, save, write_pairs

pytestmark = pytest.mark.integration

# Root may write anywhere. Everything is imported first, as the other user may be unable to read this Python.
AS_ANOTHER_USER = """
import os, filelock, maskline.pipeline.local.runner, maskline.pipeline.cli.progress, maskline.pipeline.cleanup
import maskline.pipeline.cli.scores, rich.cells, shutil, encodings.utf_8_sig
from maskline.pipeline.cli.main import main
if os.getuid() == 0:
    os.setgid(65534), os.setuid(65534)
main()
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    work = Workdir("maskline-work").create()
    History(work).note("first")
    return work


@pytest.mark.parametrize(
    "damage",
    [lambda whole: b"not a database" * 99, lambda whole: whole[:20000], lambda whole: whole[:-8192] + b"\xff" * 8192],
    ids=["replaced", "cut short", "overwritten"],
)
def test_a_damaged_history_is_named(work, damage):
    work.metadata.write_bytes(damage(work.metadata.read_bytes()))
    for arguments in (["runs"], ["lineage"], ["report"], ["clean"], ["promote", "first", "--reason", "why"]):
        with pytest.raises(InputError, match=r"(?s)metadata\.sqlite is damaged.*move it"):
            maskline(arguments, standalone_mode=False)
    work.metadata.unlink()
    assert History(work).runs() == []


def test_a_rollback_works_without_the_history(work, capfd):
    for version, name in enumerate("ab", start=1):
        exported(work.serving / str(version), fingerprint=name, onnx=False)
    work.metadata.write_bytes(b"not a database" * 99)
    assert maskline(["rollback", "1"], standalone_mode=False) == 0
    assert read_card(work.model_path()).fingerprint == "a"
    assert "metadata.sqlite is damaged" in capfd.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        "runs --workdir loop",
        "run --workdir loop",
        "runs --config loop",
        "predict a.png --out out --model loop",
        "kubeflow --target vertex --image a --pipeline-root gs://a --out loop",
    ],
)
def test_a_link_to_itself_is_named(work, arguments):
    os.symlink("loop", "loop")
    with pytest.raises(InputError, match=r"(?s)loop.*link that leads back to itself.*Remove the link"):
        maskline(arguments.split(), standalone_mode=False)


@pytest.mark.parametrize("path", ["loop", "loop/inside"])
def test_so_is_one_given_as_data_or_for_the_masks(work, capfd, path):
    os.symlink("loop", "loop")
    assert maskline(["check", path], standalone_mode=False) == 2
    assert "link that leads back to itself" in capfd.readouterr().out
    for images, out in (([path], "out"), (["."], path)):
        with pytest.raises(InputError, match="link that leads back to itself"):
            plan_jobs(images, Path(out))


def test_a_read_only_workdir_can_be_read_and_says_why_it_can_not_be_changed():
    with tempfile.TemporaryDirectory() as home:
        work = Workdir(Path(home, "maskline-work")).create()
        History(work).note("20260101-000000-abcd")
        for path in (work.metadata, work.runs, work.root, Path(home)):
            path.chmod(0o555)

        def call(*arguments):
            words = [sys.executable, "-c", AS_ANOTHER_USER, *arguments]
            return subprocess.run(words, cwd=home, capture_output=True, text=True)

        listed, refused = call("runs", "--json"), call("clean", "--yes")
        assert call("clean", "--dry-run").returncode == 0
    assert listed.returncode == 0 and "abcd" in listed.stdout, listed.stderr
    assert refused.returncode == 2 and "Permission denied" in refused.stderr and "writable" in refused.stderr


def test_control_characters_in_a_name_are_shown_as_escapes(tmp_path, capsys):
    name = "two\nLines. \t\x1b[2J"
    write_pairs(tmp_path / "data")
    save(tmp_path / f"data/images/{name}.png", np.zeros((8, 8), np.uint8))
    for arguments in (["data"], [f"missing{name}"], ["data", "--config", f"missing{name}"]):
        done = command("check", *arguments, cwd=tmp_path)
        assert r"two\nLines. \t\x1b[2J" in done.stdout + done.stderr and "two\n" not in done.stdout + done.stderr
    print_table(["Class"], [[name]])
    assert r"two\nLines" in capsys.readouterr().out
    assert printable(message := f"It is in {tmp_path}/data\nLook there.") == message


@pytest.mark.parametrize("timeout", ["nan", "1e400", "-1", "9" * 400 + "h"], ids=len)
def test_a_timeout_must_be_a_real_duration(work, timeout):
    with pytest.raises(InputError, match="should be a duration"):
        maskline(["evaluate", "--watch", "--timeout", timeout], standalone_mode=False)


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "--data", "data", "--preview"],
        ["suggest", "data/images", "--count", "1", "--out"],
        ["kubeflow", "--target", "kfp", "--image", "parts:1", "--workdir", "work", "--out"],
    ],
)
def test_an_address_where_only_a_path_will_do_makes_no_folder_of_that_name(tmp_path, arguments):
    write_pairs(tmp_path / "data")
    done = command(*arguments, "s3://shop/out.png", cwd=tmp_path)
    assert done.returncode == 2 and "s3://shop/out.png is an address" in done.stderr
    assert os.listdir(tmp_path) == ["data"]
