import base64
import hashlib
import io
import json
import os
import re
import shutil
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from maskline import load_config
from maskline.modules.data.sources import archives, fetching
from maskline.modules.data.survey.check import check
from maskline.modules.data.survey.discovery import discovered_for_workers
from maskline.modules.events import ignore
from tests.samples import assert_reads, classes_of, messages, offered, photo, save, shapes, survey_of, write_pairs


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


@pytest.fixture
def server(tmp_path):
    statuses, options = [], SimpleNamespace(dated=True, tagged=False, failing=False)

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, code="-", size="-"):
            statuses.append(int(code))

        def send_head(self):
            if options.failing:
                return self.send_error(503)
            if options.tagged and self.headers["If-None-Match"] == self.tag():
                return self.send_error(304)
            return super().send_head()

        def tag(self):
            return f'"{checksum(self.translate_path(self.path))}"'

        def send_header(self, name, value):
            if name == "Last-Modified" and options.tagged:
                super().send_header("ETag", self.tag())
            if name != "Last-Modified" or options.dated:
                super().send_header(name, value)

        def copyfile(self, source, output):
            output.write(source.read(100 if "cut" in self.path else -1))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()

        def stop():
            running.shutdown()
            running.server_close()

        yield SimpleNamespace(
            url=f"http://127.0.0.1:{running.server_port}", statuses=statuses, options=options, stop=stop
        )
        stop()


def pack(tmp_path, kind="zip", **options):
    shutil.rmtree(tmp_path / "parts", ignore_errors=True)
    truth = write_pairs(tmp_path / "parts", **options)
    return shutil.make_archive(str(tmp_path / "set"), kind, tmp_path, "parts"), truth


def checksum(path):
    with open(path, "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_reads_as_its_folder_does_and_is_unpacked_again_when_replaced(tmp_path, kind):
    archive, _ = pack(tmp_path, kind)
    assert survey_of(archive).require_sound() == survey_of(tmp_path / "parts").require_sound()
    archive, truth = pack(tmp_path, kind, count=5)
    assert_reads(survey_of(archive), truth)
    os.truncate(archive, os.path.getsize(archive) // 2 // 512 * 512)
    assert "can't be unpacked" in messages(survey_of(archive))


@pytest.mark.parametrize(
    ("name", "kind", "link"),
    [
        ("../../../escaped.png", tarfile.REGTYPE, ""),
        ("..\\..\\..\\escaped.png", tarfile.REGTYPE, ""),
        ("ROOT/escaped.png", tarfile.REGTYPE, ""),
        ("images", tarfile.SYMTYPE, "ROOT"),
        ("images/a.png", tarfile.LNKTYPE, "../../../escaped.png"),
    ],
)
def test_an_archive_cannot_write_outside_its_folder(tmp_path, name, kind, link):
    member = tarfile.TarInfo(name.replace("ROOT", str(tmp_path)))
    member.type, member.linkname = kind, link.replace("ROOT", str(tmp_path))
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(member, io.BytesIO())
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr(member.name if not link else "../escaped.png", b"")
    for archive in ("a.tar", "a.zip"):
        assert "leads outside it" in messages(survey_of(tmp_path / archive))
    assert not list(tmp_path.rglob("escaped.png"))


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_past_the_size_limit_is_refused_and_leaves_nothing(tmp_path, monkeypatch, cache, kind):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 10_000)
    assert "more than the limit" in messages(survey_of(pack(tmp_path, kind)[0]))
    assert not list(cache.rglob("*.png"))


@pytest.mark.parametrize(("dated", "tagged"), [(True, False), (False, True), (False, False)])
def test_a_url_is_fetched_again_unless_its_server_shows_that_it_is_the_same(tmp_path, server, dated, tagged):
    server.options.dated, server.options.tagged = dated, tagged

    def bytes_fetched(truth):
        events = []
        assert_reads(check(load_config(overrides={"data.sources": f"{server.url}/set.zip"}).data, events.append), truth)
        return [event["done"] for event in events if event.get("task") == "Downloading"]

    # The last has an earlier date, as a file that was restored or copied with its times has.
    for count, date in ((8, 2000), (5, 3000), (6, 1000)):
        archive, truth = pack(tmp_path, count=count)
        os.utime(archive, (0, date))
        assert bytes_fetched(truth) == [os.path.getsize(archive)]
        assert bytes_fetched(truth) == ([] if dated or tagged else [os.path.getsize(archive)])


def test_an_earlier_download_never_stands_in_for_a_server_that_is_down(tmp_path, server):
    _, truth = pack(tmp_path)
    url = f"{server.url}/set.zip"
    assert_reads(survey_of(url), truth)
    server.options.failing = True
    assert "(503)" in messages(survey_of(url))
    server.stop()
    (digest,) = re.findall(r"sha256: (\w+)", messages(survey_of(url)))
    assert_reads(survey_of("", {"data.sources": [{"path": url, "sha256": digest}]}), truth)


def test_files_that_were_changed_in_the_cache_never_pass_for_the_source(tmp_path, server, cache):
    _, truth = pack(tmp_path)
    server.options.tagged, url = True, f"{server.url}/set.zip"
    assert_reads(survey_of(url), truth)
    for file in cache.rglob("part0.png"):
        file.unlink()
    assert_reads(survey_of(url), truth)
    save(next(cache.rglob("masks/part1.png")), np.zeros((32, 40), np.uint8))
    assert_reads(survey_of(url), truth)
    save(next(cache.rglob("set.zip")), "damaged")
    assert_reads(survey_of(url), truth)


def test_a_checksum_is_verified_and_then_spares_the_server(tmp_path, server):
    archive, truth = pack(tmp_path)

    def with_sum(digest):
        return survey_of("", {"data.sources": [{"path": f"{server.url}/set.zip", "sha256": digest}]})

    assert f"has the SHA-256 {checksum(archive)}" in messages(with_sum("0" * 64))
    assert_reads(with_sum(checksum(archive)), truth)
    assert_reads(with_sum(checksum(archive).upper()), truth)
    assert server.statuses == [200, 200]


def test_failed_downloads_are_explained_without_their_tokens(tmp_path, server, cache):
    pack(tmp_path)
    text = messages(survey_of(f"{server.url}/lost.zip?token=secret"))
    assert "(404)" in text and "secret" not in text
    assert "ended after 100 of" in messages(survey_of(f"{server.url}/set.zip?cut"))
    assert not list(cache.rglob("*.zip"))


def test_oxford_pets_joins_its_two_archives(tmp_path, server, monkeypatch):
    truth = write_pairs(tmp_path / "pets", (1, 2, 3), masks="annotations/trimaps")
    files = [
        shutil.make_archive(str(tmp_path / "two" / n), "gztar", tmp_path / "pets", n) for n in ("images", "annotations")
    ]
    urls = {f"{server.url}/two/{os.path.basename(file)}": checksum(file) for file in files}
    monkeypatch.setitem(fetching.CATALOG, "oxford-pets", urls)
    for source in ("oxford-pets", tmp_path / "two"):
        assert survey_of(source).layouts == ["oxford-pets"]
        assert_reads(survey_of(source), truth)


def test_a_tfds_set(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    folder = tmp_path / "tfds/parts/1.0.0"
    folder.mkdir(parents=True)
    features = {
        "image": tfds.features.Image(),
        "segmentation_mask": tfds.features.Image(shape=(None, None, 1)),
    }
    identity = tfds.core.DatasetIdentity("parts", tfds.core.Version("1.0.0"), str(folder), "parts")
    writer = tfds.core.SequentialWriter(
        tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features)), 4
    )
    writer.initialize_splits(["train", "test"])
    examples = [{"image": photo(n), "segmentation_mask": shapes(n, 3)[..., None]} for n in range(9)]
    writer.add_examples({"train": examples[:6], "test": examples[6:]})
    writer.close_all()
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))

    description = survey_of("tfds:parts").require_sound()
    assert description.splits["test"] == 3
    assert description.pixels == np.bincount(np.ravel([shapes(n, 3) for n in range(9)])).tolist()
    (setting,) = (text for text in offered(survey_of("tfds:parts", "data.masks=depth")) if "segmentation" in text)
    assert survey_of("tfds:parts", setting).require_sound() == description


def test_sources_are_mixed_by_class_name(tmp_path):
    first, second = (
        write_pairs(tmp_path / "a", (0, 1, 2), prefix="a"),
        write_pairs(tmp_path / "b", (0, 1, 2), prefix="b"),
    )
    save(tmp_path / "a/classes.txt", "background\ncrack\nspot")
    save(tmp_path / "b/classes.txt", "background\nspot\ndent")
    survey = survey_of("", f"data.sources=[{{path: {tmp_path}/a, weight: 3}}, {tmp_path}/b]")
    assert classes_of(survey) == [("background", 0), ("crack", 1), ("spot", 2), ("dent", 3)]
    assert_reads(survey, first | {name: np.array([0, 2, 3])[mask] for name, mask in second.items()})
    assert survey.description.source_weights == (3, 1)


def test_separate_train_and_test_folders(tmp_path):
    write_pairs(tmp_path / "a", (0, 1, 2), prefix="a")
    write_pairs(tmp_path / "b", (0, 2), prefix="b", count=3)
    survey = survey_of("", f"data.sources=[{tmp_path}/a, {{path: {tmp_path}/b, split: test}}]")
    assert [sample.split == "test" for sample in survey.samples] == [False] * 8 + [True] * 3
    assert [bool(pixels) for pixels in survey.description.class_pixels["test"]] == [True, False, True]


def test_a_source_made_absolute_reads_the_same_from_another_folder(tmp_path, monkeypatch):
    truth = write_pairs(tmp_path / "set", masks="expert")
    write_pairs(tmp_path / "set", (0, 1, 2))
    monkeypatch.chdir(tmp_path)
    config = load_config(overrides=["data.sources=set", "data.masks=set/expert"]).data
    assert_reads(check(config), truth)
    config = config.model_copy(update={"sources": [fetching.absolute(config.settings_for(config.sources[0]))]})
    monkeypatch.chdir("/")
    assert_reads(check(config), truth)


def test_workers_elsewhere_read_an_archive_and_its_embedded_images_from_the_shared_folder(tmp_path):
    for number in range(3):
        picture = base64.b64encode(save(tmp_path / "a.png", photo(number)).read_bytes()).decode()
        shape = {"label": "dent", "shape_type": "rectangle", "points": [[2, 2], [9, 9]]}
        content = {
            "shapes": [shape],
            "imagePath": "gone.png",
            "imageData": picture,
            "imageHeight": 32,
            "imageWidth": 40,
        }
        save(tmp_path / f"data/part{number}.json", json.dumps(content))
    archive = shutil.make_archive(tmp_path / "parts", "zip", tmp_path / "data")
    config, shared = load_config(overrides={"data.sources": archive}).data, tmp_path / "shared"
    with discovered_for_workers(config, str(shared), ignore) as (source,):
        files = [Path(file) for pair in source.found.pairs for file in (pair.image, pair.mask.path)]
        assert len(files) == 6 and all(file.is_file() and file.is_relative_to(shared) for file in files)
    assert not list(shared.iterdir())
