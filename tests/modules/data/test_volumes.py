import json

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from maskline import load_config
from maskline.modules.data.records import RecordMaker
from maskline.modules.data.survey.check import check
from maskline.modules.data.survey.splits import DataHistory
from maskline.modules.errors import InputError
from tests.samples import messages, offered, save, survey_of, write_pairs
from tests.volumes import ball, save_scan, save_tiff, scan, turned, write_scans, write_tiffs


def slices_of(survey, name):
    """Gives a stack's pixels and labels as training sees them, in the order of the slices."""
    survey.require_sound()
    samples = [s for s in (*survey.samples, *survey.set_aside) if s.pair.in_volume.stack_name == name]
    read = [RecordMaker.of(survey).read(s) for s in sorted(samples, key=lambda s: s.pair.in_volume.index)]
    return np.stack([image.pixels for image, _ in read]), np.stack([mask for _, mask in read])


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"byteorder": ">"}, {"ome": True}])
def test_a_slice_comes_with_the_neighbours_that_its_spacing_allows(tmp_path, options):
    write_tiffs(tmp_path, spacing=(1.0, 0.5, 0.5), **options)
    survey, (image, mask) = survey_of(tmp_path), ball(0)
    pixels, labels = slices_of(survey, "images/case0.tif")
    assert survey.description.slicing.spacing == (0.001, 0.0005, 0.0005)
    np.testing.assert_array_equal(labels, mask)
    np.testing.assert_array_equal(pixels[5], np.dstack(image[[5, 4, 6, 3, 7]]))
    np.testing.assert_array_equal(pixels[0], np.dstack(image[[0, 0, 1, 0, 2]]))


def test_thick_slices_are_seen_alone_unless_the_settings_say_otherwise(tmp_path):
    write_tiffs(tmp_path, spacing=(6.0, 0.5, 0.5))
    assert survey_of(tmp_path).description.channels == 1
    assert survey_of(tmp_path, "data.neighbours=2").description.channels == 5


def test_a_volume_stays_in_one_split_and_blank_slices_join_none(tmp_path):
    for number in range(12):
        image, mask = ball(number)
        image[[0, -1]] = 0
        save_tiff(tmp_path / f"images/{number}.tif", image)
        save_tiff(tmp_path / f"masks/{number}.tif", mask)
    survey = survey_of(tmp_path)
    assert len({(sample.pair.image, sample.split) for sample in survey.samples}) == 12
    assert len({sample.pair.unit(1) for sample in survey.samples}) > 6 and not survey.description.is_inspection
    named = survey_of(tmp_path, "data.hold_out=[images/3.tif]")
    assert {sample.split for sample in named.samples if "/3.tif" in sample.pair.name} == {"test"}


def test_a_single_stack_is_tested_on_a_block_with_a_gap(tmp_path):
    image, mask = (np.concatenate(parts) for parts in zip(*(ball(n)[:2] for n in range(5)), strict=True))
    save_tiff(tmp_path / "images/a.tif", image, spacing=(0.5,) * 3)
    save_tiff(tmp_path / "masks/a.tif", mask, spacing=(0.5,) * 3)
    survey = survey_of(tmp_path, "data.empty_slices=background")
    tested, others = (
        np.array([s.pair.in_volume.index for s in survey.samples if (s.split == "test") == kind]) for kind in (1, 0)
    )
    assert len(tested) == 12 and np.abs(tested[:, None] - others).min() == 5
    assert "say little about any other specimen" in messages(survey, "warning")


def test_unnamed_pages_get_a_question_whose_answers_work(tmp_path):
    for number in range(6):
        for folder, voxels in zip(("images", "masks"), ball(number), strict=True):
            first, *rest = map(Image.fromarray, voxels)
            save(tmp_path / f"{folder}/{number}.tif", first, save_all=True, append_images=rest)
    assert offered(survey_of(tmp_path)) == ["data.pages=depth", "data.pages=time", "data.pages=channels"]
    deep, timed = (survey_of(tmp_path, f"data.pages={pages}").require_sound() for pages in ("depth", "time"))
    assert deep.has_neighbours and sum(deep.splits.values()) == 72
    assert (timed.has_volumes, timed.channels, sum(timed.splits.values())) == (False, 1, 72)
    for number in range(6):
        save(tmp_path / f"masks/{number}.tif", ball(number)[1][5])
    assert survey_of(tmp_path, "data.pages=channels").require_sound().channels == 12
    assert "it marks a single image" in messages(survey_of(tmp_path, "data.pages=depth"))


@pytest.mark.parametrize("repeats", [1, 3])
def test_slices_that_tifffile_called_channels_get_a_question(tmp_path, repeats):
    for number in range(6):
        for folder, voxels in zip(("images", "masks"), ball(number), strict=True):
            (tmp_path / folder).mkdir(exist_ok=True)
            tifffile.imwrite(tmp_path / f"{folder}/{number}.tif", voxels.repeat(repeats, 0), imagej=True)
    as_depth, *_ = offered(survey_of(tmp_path))
    masks = slices_of(survey_of(tmp_path, as_depth), "images/0.tif")[1]
    np.testing.assert_array_equal(masks, ball(0)[1].repeat(repeats, 0))


def test_pages_that_were_written_one_by_one_are_a_stack(tmp_path):
    write_tiffs(tmp_path)
    with tifffile.TiffWriter(tmp_path / "masks/case0.tif") as file:
        for page in ball(0)[1]:
            file.write(page)
    np.testing.assert_array_equal(slices_of(survey_of(tmp_path), "images/case0.tif")[1], ball(0)[1])


def test_a_hyperstack_gives_a_volume_for_each_time_point(tmp_path):
    for number in range(4):
        images, masks = map(np.stack, zip(*(ball((number, time)) for time in range(2)), strict=True))
        save_tiff(tmp_path / f"images/{number}.tif", np.stack([images, 255 - images], 2), "TZCYX")
        save_tiff(tmp_path / f"masks/{number}.tif", masks, "TZYX")
    survey = survey_of(tmp_path)
    sample = next(sample for sample in survey.samples if sample.pair.name == "images/1.tif@2#6")
    (image, labels), (voxels, mask) = RecordMaker.of(survey).read(sample), ball((1, 1))
    np.testing.assert_array_equal(image.pixels[..., :3], np.dstack([voxels[5], 255 - voxels[5], voxels[4]]))
    np.testing.assert_array_equal(labels, mask[5])


@pytest.mark.parametrize("filling", [255, 128, 0])
def test_slices_that_are_filled_with_a_value_of_their_own_are_not_labelled(tmp_path, filling):
    is_labelled = (np.arange(12) % 3 == 0)[:, None, None]
    write_tiffs(tmp_path, change=lambda mask: np.where(is_labelled, mask + (filling == 0), filling).astype(np.uint8))
    survey = survey_of(tmp_path)
    np.testing.assert_array_equal(slices_of(survey, "images/case0.tif")[1], ball(0)[1][::3])


def test_empty_slices_between_labelled_ones_get_a_question(tmp_path):
    write_tiffs(tmp_path, change=lambda mask: mask * (np.arange(12) % 3 == 0)[:, None, None].astype(np.uint8))
    answers = offered(survey_of(tmp_path))
    drawn = sum(ball(number)[1][::3].any((1, 2)).sum() for number in range(6))
    assert [sum(survey_of(tmp_path, answer).require_sound().splits.values()) for answer in answers] == [drawn, 72]


def test_a_scan_is_cut_as_it_was_labelled(tmp_path):
    write_scans(tmp_path)
    for number in range(6):
        save_scan(tmp_path / f"masks/case{number}.nii.gz", scan(ball(number)[1] * (np.arange(24) % 3 == 0).view("u1")))
    assert "data.empty_slices=unlabelled" in offered(survey_of(tmp_path))
    assert survey_of(tmp_path, "data.empty_slices=unlabelled").require_sound().slicing.axis == "X"


@pytest.mark.parametrize(
    ("shape", "spacing", "axis"),
    [
        ((20, 32, 22), (1, 1, 1), "Y"),
        ((20, 22, 32), (1, 1, 1), "X"),
        ((12, 32, 32), (1, 1, 1), "Z"),
        ((20, 32, 22), (1, 1, 2), "X"),
    ],
)
def test_a_scan_is_cut_across_its_thick_voxels_or_else_across_its_length(tmp_path, shape, spacing, axis):
    for number in range(6):
        for folder, voxels in zip(("images", "masks"), ball(number, shape), strict=True):
            save_scan(tmp_path / f"{folder}/{number}.nii", scan(voxels, spacing))
    assert survey_of(tmp_path).require_sound().slicing.axis == axis


def test_flipped_and_swapped_axes_are_lined_up_and_each_scan_is_normalised(tmp_path):
    write_scans(tmp_path)
    pixels, labels = slices_of(survey_of(tmp_path), "images/case0.nii.gz")
    assert abs(pixels[..., 0].mean()) < 1 and pixels[..., 0].std() == pytest.approx(1000, 0.01)
    assert pixels[..., 0][labels == 1].min() > pixels[..., 0][labels == 0].max()
    for folder in ("masks", "images"):
        path = tmp_path / folder / "case0.nii.gz"
        image = turned(nibabel.load(path))
        save_scan(path, nibabel.Nifti1Image(np.asarray(image.dataobj).copy(), image.affine))
        again = slices_of(survey_of(tmp_path), "images/case0.nii.gz")
        np.testing.assert_allclose(again[0], pixels, atol=1)
        np.testing.assert_array_equal(again[1], labels)


@pytest.mark.parametrize(
    ("mask", "finding"),
    [
        (scan(ball(0)[1][1:]), "it has 24x20x11 voxels, and the image 24x20x12"),
        (scan(ball(0)[1], (2, 1, 1)), "its voxels are 1x1x2 mm"),
        (nibabel.Nifti1Image(ball(0)[1].T, np.eye(4)), "shifted or turned against the image, by up to 30 mm"),
    ],
)
def test_a_mask_on_another_grid_is_refused(tmp_path, mask, finding):
    write_scans(tmp_path)
    save_scan(tmp_path / "masks/case0.nii.gz", mask)
    assert finding in messages(survey_of(tmp_path)) and "masks/case0.nii.gz" in messages(survey_of(tmp_path))
    assert sum(survey_of(tmp_path, "data.on_error=skip").require_sound().stacks.values()) == 5


def test_a_scan_of_another_spacing_is_resampled_and_ct_keeps_its_values(tmp_path):
    for number in range(6):
        image, mask = (voxels[::2, ::2, ::2] if number == 0 else voxels for voxels in ball(number))
        spacing = (2, 2, 2) if number == 0 else (1, 1, 1)
        save_scan(tmp_path / f"images/{number}.nii", scan(image.astype(np.int16) - 1000, spacing))
        save_scan(tmp_path / f"masks/{number}.nii", scan(mask, spacing))
    survey = survey_of(tmp_path)
    pixels, labels = slices_of(survey, "images/0.nii")
    assert labels.shape == (6, 20, 24) and survey.description.slicing.values == "hounsfield"
    assert pixels[..., 0].mean() == pytest.approx(ball(0)[0].mean() - 1000, abs=2)
    np.testing.assert_allclose(pixels[2, ..., 2], pixels[2:4, ..., 0].mean(0), atol=1)  # a neighbour lies half-way


def test_the_folders_of_nnunet_and_of_the_decathlon(tmp_path):
    for ending in ("_0000", "_0001"):
        write_scans(tmp_path / "nnunet", images="imagesTr", masks="labelsTr", ending=ending)
    write_scans(tmp_path / "decathlon", images="imagesTr", masks="labelsTr")
    for number in range(6):
        both = scan(np.stack([ball(number)[0]] * 2))
        save_scan(tmp_path / f"decathlon/imagesTr/case{number}.nii.gz", both)
    save_scan(tmp_path / "decathlon/imagesTs/case9.nii.gz", both)
    for name, labels in (("nnunet", {"background": 0, "organ": 1}), ("decathlon", {"0": "background", "1": "organ"})):
        save(tmp_path / name / "dataset.json", json.dumps({"labels": labels}))
        data = survey_of(tmp_path / name).require_sound()
        assert (data.class_names, data.own_channels, sum(data.stacks.values())) == (["background", "organ"], 2, 6)


def test_later_data_is_cut_as_the_live_model_sees_it(tmp_path):
    write_scans(tmp_path / "first")
    write_scans(tmp_path / "later", spacing=(3, 1.5, 1.5))
    slicing = survey_of(tmp_path / "first").description.slicing
    config = load_config(overrides={"data.sources": str(tmp_path / "later")}).data
    assert check(config).description.slicing != slicing
    assert check(config, history=DataHistory(slicing=slicing)).description.slicing == slicing


def test_beside_ordinary_images_slices_are_taken_as_they_are(tmp_path):
    write_tiffs(tmp_path)
    write_pairs(tmp_path, values=(0, 1))
    data = survey_of(tmp_path).require_sound()
    assert data.slicing.is_plain and sum(data.splits.values()) == 80


def test_a_stack_that_is_cut_short_or_changes_is_named(tmp_path):
    write_scans(tmp_path)
    survey, path = survey_of(tmp_path), tmp_path / "images/case0.nii.gz"
    path.write_bytes(path.read_bytes()[:-400])
    assert f"{path} is damaged or cut short" in messages(survey_of(tmp_path))
    with pytest.raises(InputError, match="changed while Maskline was reading"):
        slices_of(survey, "images/case0.nii.gz")


@pytest.mark.parametrize(("file", "way"), [("1.dcm", "dcm2niix"), ("a.svs", "QuPath"), ("a.ome.zarr/0/0", "napari")])
def test_a_format_that_is_not_read_gets_a_way_to_convert_it(tmp_path, file, way):
    save(tmp_path / "images" / file, b"content")
    assert way in messages(survey_of(tmp_path))
