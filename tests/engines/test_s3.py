"""Data, masks and releases in a real S3 server's buckets: through fsspec, and mounted."""

import json
import os
import subprocess
import time

import numpy as np
import pytest
from PIL import Image

from maskline import load_model
from tests.engines.s3 import serving_s3
from tests.exports import exported
from tests.processes import wait_until
from tests.samples import MASKLINE, QUICK, command, command_json, photo, save, sets, write_learnable
from tests.servers import serving, upload

pytestmark = pytest.mark.engines
PAIRS = 1100  # so that each folder's listing has a second page


@pytest.fixture
def s3(tmp_path):
    with serving_s3(tmp_path / "server") as server:
        server.environment["MASKLINE_CACHE"] = str(tmp_path / "cache")
        server.files.mkdir("shop")
        yield server


def test_a_large_bucket_is_read_whole_through_a_restart_and_then_only_what_changed(s3, tmp_path):
    data = write_learnable(tmp_path / "data", count=PAIRS)
    s3.files.put(f"{data}/", "shop/parts", recursive=True)
    arguments = ["run", "--data", "s3://shop/parts", "--workdir", tmp_path / "work", *QUICK, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def copies():
        return list(tmp_path.glob("cache/buckets/s3/shop/parts/*/part*"))

    with subprocess.Popen([MASKLINE, *arguments], env=s3.environment, **pipes) as run:
        wait_until(lambda: len(copies()) > 100 or run.poll() is not None)
        s3.kill()
        time.sleep(10)
        assert 100 < len(copies()) < 2 * PAIRS
        s3.start()
        output, errors = run.communicate(timeout=900)
    assert json.loads(output).get("status") == "pushed", errors
    assert command_json("run", "--data", data, *arguments[3:-1])["status"] == "unchanged"

    def check():
        done = command("check", "--data", "s3://shop/parts/", "--workdir", tmp_path / "work", env=s3.environment)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    assert "Fetching" not in check()
    s3.files.cp("shop/parts/masks/part6.png", "shop/parts/masks/part0.png")
    s3.files.rm(["shop/parts/images/part1.jpg", "shop/parts/masks/part1.png"])
    told = check()
    assert f"Fetching 1 of {2 * PAIRS - 2:,} files" in told and f"{PAIRS - 1:,} pairs" in told

    wrong = command("check", "--data", "s3://shop/parts", env=s3.environment | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    assert wrong.returncode == 2 and "Check your credentials" in wrong.stdout + wrong.stderr
    absent = command("check", "--data", "s3://shop/none", env=s3.environment)
    assert absent.returncode == 2 and "s3://shop/none does not exist" in absent.stdout + absent.stderr


def test_predict_reads_and_writes_there(s3, tmp_path):
    exported(tmp_path / "model")
    s3.files.put(f"{tmp_path / 'model'}/", "shop/model", recursive=True)
    for name in ("a/1.png", "a/2 é#%.png", "b/1.png"):
        s3.files.pipe(f"shop/in/{name}", save(tmp_path / "in" / name, photo(name)).read_bytes())
    s3.files.pipe("shop/in/a/", b"")  # as a console marks a folder

    def predict(images, cache):
        environment = s3.environment | {"MASKLINE_CACHE": str(tmp_path / cache)}
        arguments = ["--out", "s3://shop/out", "--model", "s3://shop/model", "--regions"]
        return command_json("predict", images, *arguments, env=environment)["masks"]

    assert [entry["mask"] for entry in predict("s3://shop/in/[a]/*.png", "one")] == [
        "s3://shop/out/a/1.png",
        "s3://shop/out/a/2 é#%.png",
    ]
    assert not (tmp_path / "one/buckets/s3/shop/in/b").exists()
    assert [entry["skipped"] for entry in predict("s3://shop/in", "other")] == [True, True, False]
    with s3.files.open("shop/out/b/1.png") as file:
        np.testing.assert_array_equal(
            np.asarray(Image.open(file)) > 0, load_model(tmp_path / "model")(photo("b/1.png")).mask
        )
    assert b"s3://shop/in/b/1.png,flagged" in s3.files.cat("shop/out/regions.csv")


@pytest.mark.parametrize(
    "driver", [["s3fs"], ["rclone", "--vfs-cache-mode", "writes", "--vfs-write-back", "1s"]], ids=["s3fs", "rclone"]
)
def test_a_mounted_workdir_releases_and_a_server_follows_it_through_a_restart(s3, tmp_path, driver):
    data, image = write_learnable(tmp_path / "data"), save(tmp_path / "photo.png", photo("a")).read_bytes()
    with s3.mounted("shop", tmp_path / "mount", *driver) as mount:

        def ask(*arguments):
            return command_json(*arguments, "--workdir", mount / "work")

        assert ask("run", "--data", data, *QUICK, *sets("model.input_size=16"))["version"] == 1
        wait_until(lambda: s3.files.exists("shop/work/last-release.json"))
        time.sleep(3)  # rclone sends each file a second after it is closed
        with serving("--workdir", "s3://shop/work", **s3.environment) as client:
            statuses = []

            def version():
                answer = upload(client, image)
                statuses.append(answer.status_code)
                return int(answer.headers["Maskline-Version"])

            assert version() == 1
            assert ask("run", "--data", data, *QUICK)["baseline"] == 1
            wait_until(lambda: version() == 2, 60)
            s3.kill()
            until = time.monotonic() + 20
            wait_until(lambda: version() != 2 or time.monotonic() > until)
            s3.start()
            assert version() == 2 and ask("rollback")["version"] == 3
            wait_until(lambda: version() == 3, 120)
            assert set(statuses) == {200}
        assert ask("clean", "--yes", "--keep-runs", 0, "--keep-versions", 1)["bytes"]
        wait_until(lambda: not s3.files.exists("shop/work/serving/2/saved_model.pb"))
        time.sleep(3)

    with s3.mounted("shop", tmp_path / "elsewhere", *driver) as mount:
        assert [record["versions"] for record in command_json("runs", "--workdir", mount / "work")] == [[1, 3], [2]]
        assert load_model(mount / "work").card.geometry.size == (16, 16)


def test_a_mount_that_could_not_hold_a_workdir_is_refused_before_anything_is_written(s3, tmp_path):
    with s3.mounted("shop", tmp_path / "mount", "rclone") as mount:
        done = command("run", "--data", write_learnable(tmp_path / "data"), "--workdir", mount / "work")
        assert done.returncode == 2 and "--vfs-cache-mode writes" in done.stderr
        assert os.listdir(mount) == []
    assert s3.files.find("shop") == []
