import numpy as np
import pytest
from PIL.PngImagePlugin import PngInfo

from maskline import InputError
from maskline.modules.inference.batch.jobs import describe_left_out, plan_jobs
from tests.samples import photo, save


def test_masks_keep_the_stem_and_the_path_inside_the_folder(tmp_path):
    for name in ("in/a.b.JPG", "in/line 1/c.tif", "in/.hidden.png", "single.png"):
        save(tmp_path / name, photo(name))
    jobs = plan_jobs([str(tmp_path / "in"), str(tmp_path / "single.png")], tmp_path / "out")
    assert [str(job.outputs["mask"].relative_to(tmp_path / "out")) for job in jobs] == [
        "a.b.png",
        "line 1/c.png",
        "single.png",
    ]


def test_arrays_and_unread_pictures_are_jobs_beside_ordinary_images(tmp_path):
    save(tmp_path / "in/a.jpg", photo(0)), save(tmp_path / "in/c.heic", b"\0\0\0\x18ftypheic")
    np.save(tmp_path / "in/b.npy", photo(1))
    for given in ("in", "in/*"):
        jobs = plan_jobs([str(tmp_path / given)], tmp_path / "out")
        assert [job.image.name for job in jobs] == ["a.jpg", "b.npy", "c.heic"]


def test_every_file_is_a_job_or_is_left_out_with_a_reason(tmp_path):
    files = {save(tmp_path / "in" / name, "x") for name in ("a.jpg", "a.npy", "a.heic", "notes.txt", "b", ".c.png")}
    left_out = {}
    (job,) = plan_jobs([str(tmp_path / "in")], tmp_path / "out", left_out=left_out)
    assert job.image.name == "a.jpg" and set(left_out) == files - {job.image}
    assert sorted(describe_left_out(left_out)) == [
        "Left out: 1 file hidden, or of the system or a workdir (.c.png).",
        "Left out: 2 files with no image's ending (b, notes.txt).",
        "Left out: 2 files with the name of an image in another format (a.heic, a.npy).",
    ]


def test_two_images_with_one_output_name_are_refused(tmp_path):
    for name in ("in/a.jpg", "in/A.bmp"):
        save(tmp_path / name, photo(name))
    with pytest.raises(InputError, match="would both be written"):
        plan_jobs([str(tmp_path / "in")], tmp_path / "out")


@pytest.mark.parametrize("out", ["in", "link"])
def test_an_input_is_never_overwritten(tmp_path, out):
    save(tmp_path / "in/a.png", photo(0))
    (tmp_path / "link").symlink_to(tmp_path / "in")
    with pytest.raises(InputError, match="would overwrite the input"):
        plan_jobs([str(tmp_path / "in")], tmp_path / out)


def test_a_file_that_predict_did_not_write_is_never_overwritten(tmp_path):
    image = save(tmp_path / "in/a.jpg", photo(0))
    save(tmp_path / "in/a.png", photo(1))  # the label, beside its image
    with pytest.raises(InputError, match="not a mask that Maskline wrote"):
        plan_jobs([str(image)], tmp_path / "in")


def test_earlier_masks_inside_the_input_folder_are_not_inputs(tmp_path):
    stamp = PngInfo()
    stamp.add_text("maskline", "x")
    save(tmp_path / "a.jpg", photo(0))
    save(tmp_path / "out/a.png", photo(1), pnginfo=stamp)
    assert [job.image.name for job in plan_jobs([str(tmp_path)], tmp_path / "out")] == ["a.jpg"]


def test_a_pattern_keeps_the_path_below_its_fixed_start_and_takes_only_images(tmp_path):
    for name in ("in/a/1.jpg", "in/b/1.jpg", "in/b/2.png", "in/b/1.txt"):
        save(tmp_path / name, "notes" if name.endswith("txt") else photo(name))
    jobs = plan_jobs([f"{tmp_path}/in/**/1.*", str(tmp_path / "in/a")], tmp_path / "out")
    assert [str(job.outputs["mask"].relative_to(tmp_path / "out")) for job in jobs] == ["a/1.png", "b/1.png", "1.png"]
    with pytest.raises(InputError, match="matches no images"):
        plan_jobs([f"{tmp_path}/in/*/*.txt"], tmp_path / "out")
    save(tmp_path / "above.bmp", photo(0))
    with pytest.raises(InputError, match="would be written outside"):
        plan_jobs([f"{tmp_path}/in/a*/../../*.bmp"], tmp_path / "out")


def test_a_place_that_cannot_be_written_is_refused_at_once(tmp_path):
    image = save(tmp_path / "a.png", photo(0))
    with pytest.raises(InputError, match=r"a\.png is a file"):
        plan_jobs([str(image)], image / "out")


def test_an_overlay_does_not_take_the_place_of_a_mask(tmp_path):
    for name in ("in/a.jpg", "in/overlays/a.jpg"):
        save(tmp_path / name, photo(name))
    assert len(plan_jobs([str(tmp_path / "in")], tmp_path / "out")) == 2
    with pytest.raises(InputError, match="would both be written"):
        plan_jobs([str(tmp_path / "in")], tmp_path / "out", kinds=["overlay"])


def test_channel_files_are_one_image_but_numbered_frames_are_not(tmp_path):
    for name in ("case_0000", "case_0001", "frame_0000", "frame_0001", "frame_0002"):
        save(tmp_path / f"in/{name}.png", photo(name, channels=1))
    jobs = plan_jobs([str(tmp_path / "in")], tmp_path / "out", channels=2)
    assert [len(job.more_channels) for job in jobs] == [1, 0, 0, 0]


@pytest.mark.parametrize("pattern", ["**/*.png", "**", "**/b/**/*.png"])
def test_a_pattern_takes_each_image_once_where_folders_are_linked_in_a_loop(tmp_path, pattern):
    image = save(tmp_path / "in/a [1]/b/one.png", photo("one"))
    for name in ("up", "again"):
        (tmp_path / "in/a [1]" / name).symlink_to(tmp_path / "in")
    assert [job.image for job in plan_jobs([f"{tmp_path}/in/{pattern}"], tmp_path / "out")] == [image]
