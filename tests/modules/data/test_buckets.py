"""Buckets through fsspec, with its file system in memory. tests/engines/ has a real S3 server."""

import shutil
from collections import Counter

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from maskline import InputError
from maskline.modules.cache import address_of
from maskline.modules.data.sources.buckets import Mirror
from maskline.modules.errors import RunError
from maskline.modules.mounts import is_remote
from tests.samples import assert_reads, command, messages, save, survey_of, write_pairs


class Flaky(MemoryFileSystem):
    """`faults` has, for the end of a path, the errors that the next requests for it meet."""

    protocol = "flaky"
    faults, fetched = {}, Counter()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def _strike(self, path):
        if errors := next((errors for ending, errors in self.faults.items() if path.endswith(ending)), None):
            raise errors.pop()

    def ls(self, path, **options):
        self._strike(path)
        return super().ls(path, **options)

    def get_file(self, path, *arguments, **options):
        self._strike(path)
        self.fetched[path] += 1
        return super().get_file(path, *arguments, **options)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKLINE_CACHE", str(tmp_path / "cache"))
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    Flaky.faults.clear(), Flaky.fetched.clear(), Flaky.store.clear()
    return Flaky()


@pytest.fixture
def truth(bucket, tmp_path):
    truth = write_pairs(tmp_path / "data")
    bucket.put(f"{tmp_path / 'data'}/", "/shop/parts", recursive=True)
    return truth


def test_a_source_reads_as_its_folder_does_and_only_changes_are_fetched_again(bucket, truth, tmp_path):
    assert survey_of("flaky://shop/parts").description.digest == survey_of(tmp_path / "data").description.digest
    bucket.cp("/shop/parts/masks/part1.png", "/shop/parts/masks/part0.png")
    bucket.rm(["/shop/parts/images/part2.png", "/shop/parts/masks/part2.png"])
    save(tmp_path / "cache/buckets/flaky/shop/parts/masks/part3.png", "someone wrote over the copy")
    del truth["part2"]
    assert_reads(survey_of("flaky://shop/parts/"), truth | {"part0": truth["part1"]})
    again = sorted(path for path, count in bucket.fetched.items() if count > 1)
    assert again == ["/shop/parts/masks/part0.png", "/shop/parts/masks/part3.png"]


def test_where_a_listing_has_no_versions_a_change_of_the_same_size_is_not_missed(bucket, monkeypatch):
    def without_times(files, path, listed=Flaky.ls, **options):
        return [{key: info[key] for key in ("name", "size", "type")} for info in listed(files, path, **options)]

    monkeypatch.setattr(Flaky, "ls", without_times)
    for content in (b"old", b"new"):
        bucket.pipe("/shop/a.png", content)
        assert (Mirror("flaky://shop").pull() / "a.png").read_bytes() == content


def test_an_archive_comes_alone_and_a_list_with_its_folder(bucket, truth, tmp_path):
    bucket.put(shutil.make_archive(tmp_path / "parts", "zip", tmp_path / "data"), "/shop/parts.zip")
    assert_reads(survey_of("flaky://shop/parts.zip"), truth)
    assert list(bucket.fetched) == ["/shop/parts.zip"]
    names = sorted(truth)[:6]
    rows = ["image,mask", *(f"images/{name}.png,masks/{name}.png" for name in names)]
    bucket.pipe("/shop/parts/some.csv", "\n".join(rows).encode())
    assert_reads(survey_of("flaky://shop/parts/some.csv"), {name: truth[name] for name in names})


def test_a_workdir_inside_the_data_is_not_fetched(bucket, truth):
    for name in ("format.json", "runs/1/report.html"):
        bucket.pipe(f"/shop/parts/work/{name}", b"x")
    assert_reads(survey_of("flaky://shop/parts"), truth)
    assert len(bucket.fetched) == 2 * len(truth)


def test_a_message_names_the_original_and_not_its_copy(tmp_path):
    write_pairs(tmp_path)
    (tmp_path / "masks/part1.png").unlink()
    for name in ("check", "run"):
        done = command(name, "--data", f"local://{tmp_path}", cwd=tmp_path / "images")
        assert f"local://{str(tmp_path).lstrip('/')}/images/part1.png has no mask" in done.stdout + done.stderr


def test_passing_faults_are_tried_again(bucket, truth):
    bucket.faults |= {
        "/masks": [ConnectionResetError()] * 2,
        "images/part4.png": [TimeoutError(), OSError(503, "busy")],
    }
    assert_reads(survey_of("flaky://shop/parts"), truth)
    assert not any(bucket.faults.values())


@pytest.mark.parametrize("denial", [OSError("Forbidden: b/shop/o"), type("HttpError", (Exception,), {"code": 401})()])
def test_googles_denials_are_not_tried_again(bucket, truth, denial):
    bucket.faults["/masks"] = [denial]
    assert "refused the request" in messages(survey_of("flaky://shop/parts"))


def test_a_listing_that_fails_is_never_taken_for_an_empty_folder(bucket, truth):
    copy = Mirror("flaky://shop/parts").pull()
    bucket.faults["/masks"] = [ConnectionResetError("the line is down")] * 99
    with pytest.raises(RunError, match="flaky://shop/parts can't be reached: the line is down"):
        Mirror("flaky://shop/parts", patience=0.2).pull()
    assert len(list(copy.glob("masks/*"))) == len(truth)
    bucket.faults["/masks"] = [PermissionError("Access Denied")]
    assert "Check your credentials" in messages(survey_of("flaky://shop/parts"))


@pytest.mark.parametrize(
    ("address", "words"),
    [("flaky://shop/none", "does not exist"), ("s4://shop", "no known kind"), ("flaky://shop/../x", "has `..` in it")],
)
def test_a_wrong_address_is_named(bucket, truth, address, words):
    assert words in messages(survey_of(address))


def test_a_missing_library_names_its_extra(monkeypatch):
    def lacking(scheme):
        raise ImportError("Please install gcsfs")

    monkeypatch.setattr(fsspec, "get_filesystem_class", lacking)
    with pytest.raises(InputError, match="its `gcs` extra"):
        Mirror("gs://shop/parts")


def test_no_object_is_written_outside_its_copy(bucket, tmp_path):
    bucket.pipe("/shop/parts/../../../../escaped.png", b"x")
    with pytest.raises(InputError, match="can't be a file's name"):
        Mirror("flaky://shop/parts").pull()
    assert not list(tmp_path.rglob("escaped.png"))


def test_what_a_kill_left_unsent_is_kept_and_sent_once(bucket):
    place = Mirror("flaky://shop/out")
    files = [save(place.pull(keep_unsent=True) / name, name) for name in ("a/1.png", "2.png")]
    place.push(files[:1])
    first = bucket.info("/shop/out/a/1.png")
    place.pull(keep_unsent=True)
    place.push(files)
    assert (bucket.info("/shop/out/a/1.png"), bucket.cat("/shop/out/2.png"), bucket.fetched) == (first, b"2.png", {})
    assert address_of(files[0]) == "flaky://shop/out/a/1.png"


def test_a_mount_wins_except_where_kubeflow_has_only_staged_artifacts(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKLINE_MOUNTS", str(tmp_path))
    (tmp_path / "s3/shop/artifacts").mkdir(parents=True)
    paths = ["s3://shop/artifacts", "s3://shop/parts", "s3://other/parts", "minio://other/parts", "https://a/b", "c:/d"]
    assert list(filter(is_remote, paths)) == ["s3://other/parts"]
    monkeypatch.setenv("KFP_POD_NAME", "ingest")
    assert list(filter(is_remote, paths)) == ["s3://shop/parts", "s3://other/parts"]


def test_a_list_never_reaches_old_copies_outside_its_folder(bucket, truth):
    rows = [f"../images/{name}.png,../masks/{name}.png" for name in truth]
    bucket.pipe("/shop/parts/lists/pairs.csv", "\n".join(["image,mask", *rows]).encode())
    assert_reads(survey_of("flaky://shop/parts", "data.masks=lists/pairs.csv"), truth)
    bucket.cp("/shop/parts/masks/part1.png", "/shop/parts/masks/part0.png")
    assert "lies outside flaky://shop/parts/lists" in messages(survey_of("flaky://shop/parts/lists/pairs.csv"))
    assert_reads(survey_of("flaky://shop/parts", "data.masks=lists/pairs.csv"), truth | {"part0": truth["part1"]})
