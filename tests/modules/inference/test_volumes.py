import base64
import csv
import gzip

import nibabel
import numpy as np
import pytest
import tifffile

import maskline
from maskline.modules.data.decoding.stacks import Stack
from maskline.modules.data.decoding.volumes import Volume
from maskline.modules.data.description import Slicing
from maskline.modules.tasks.solids import SolidTracker, pieces_of
from tests.exports import TILES, exported
from tests.samples import command, command_json, photo, save
from tests.servers import serving, upload
from tests.volumes import ball, save_scan, save_tiff, scan, turned

IMAGE, MASK = ball(0)


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """It marks what is bright."""
    return exported(tmp_path_factory.mktemp("flat"), channels=1, geometry=TILES).path


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """It marks a voxel if the one in the next slice is bright."""
    slicing = Slicing(channels=1, offsets=(0, -1, 1), spacing=(0.002, 0.0005, 0.0005))
    return exported(tmp_path_factory.mktemp("deep"), geometry=TILES, slicing=slicing).path


def rows_of(folder):
    return list(csv.DictReader((folder / "regions.csv").read_text().splitlines()))


@pytest.mark.integration
def test_a_mask_lies_where_its_scan_does_however_that_is_stored(tmp_path, flat):
    plain, tilt = scan(IMAGE, (3, 1, 0.5)), nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, 0.2, -0.1))
    scans = {"plain": plain, "flipped": turned(plain), "oblique": nibabel.Nifti1Image(IMAGE.T, tilt @ plain.affine)}
    for name, image in scans.items():
        image.header["descrip"] = "a patient's name"
        save_scan(tmp_path / f"in/{name}.nii{'.gz' * (name != 'plain')}", image)
    arguments = ("predict", "in", "--out", "out", "--regions", "--model", flat)
    assert [entry["count"] for entry in command_json(*arguments, cwd=tmp_path)["masks"]] == [1, 1, 1]
    rows = rows_of(tmp_path / "out")
    for row, (name, image) in zip(rows, sorted(scans.items()), strict=True):
        mask, bright = nibabel.load(tmp_path / f"out/{name}.nii.gz"), np.asarray(image.dataobj) > 128
        np.testing.assert_allclose(mask.affine, image.affine, atol=1e-5)
        np.testing.assert_array_equal(mask.dataobj, 255 * bright)
        places = np.argwhere(bright)
        assert [float(row[f"centre_{axis}"]) for axis in "xyz"] == pytest.approx(places.mean(0) + 0.5, abs=0.01)
        assert [int(row[key]) for key in ("left", "top", "front")] == places.min(0).tolist()
        assert (float(row["real_volume"]), row["unit"]) == (pytest.approx(1.5 * MASK.sum()), "mm")
        assert mask.header["descrip"] == b""
    assert all(entry["skipped"] for entry in command_json(*arguments, cwd=tmp_path)["masks"])
    assert rows_of(tmp_path / "out") == rows


@pytest.mark.integration
def test_a_hyperstack_keeps_its_axes_and_scale(tmp_path, deep):
    movie, expected = np.stack([IMAGE, IMAGE[:, ::-1]]), 255 * np.roll(np.stack([MASK, MASK[:, ::-1]]), -1, 1)
    save_tiff(tmp_path / "in/imagej.tif", movie, "TZYX", compression="zlib")
    save_tiff(tmp_path / "in/ome.ome.tif", movie.swapaxes(0, 1), "ZTYX", ome=True)
    save(tmp_path / "in/unnamed.tif", IMAGE)
    save(tmp_path / "in/photo.png", photo("a"))
    arguments = ("predict", "in", "--out", "out", "--regions", "--model", deep)
    problems = [problem["message"] for problem in command_json(*arguments, cwd=tmp_path, status=2)["problems"]]
    assert "has learned from volumes" in problems[0] and "data.pages" in problems[1]
    with tifffile.TiffFile(tmp_path / "out/imagej.tif") as file:
        assert (file.series[0].axes, file.pages[0].resolution) == ("TZYX", (2, 2))
        assert (file.imagej_metadata["spacing"], file.imagej_metadata["unit"]) == (2, "um")
        np.testing.assert_array_equal(file.asarray(), expected)
    with tifffile.TiffFile(tmp_path / "out/ome.ome.tif") as file:
        assert file.series[0].axes == "ZTYX" and 'PhysicalSizeZ="2.0"' in file.ome_metadata
        np.testing.assert_array_equal(file.asarray(), expected.swapaxes(0, 1))
    found = [(row["time"], row["id"], float(row["real_volume"])) for row in rows_of(tmp_path / "out")[:2]]
    assert found == [("0", "1", MASK.sum() / 2), ("1", "2", MASK.sum() / 2)]

    cut = (tmp_path / "out/imagej.tif").read_bytes()[:-30]
    (tmp_path / "out/imagej.tif").write_bytes(cut)
    done = command(*arguments, "--set", "data.pages=depth", cwd=tmp_path)
    assert "unnamed" not in done.stderr and np.array_equal(tifffile.imread(tmp_path / "out/unnamed.tif"), expected[0])


@pytest.mark.integration
def test_python_and_the_server_give_the_same_volume(tmp_path, flat, deep):
    model, file = maskline.load_model(deep), save_tiff(tmp_path / "a.tif", IMAGE)
    for prediction in (model.volume(file), model.volume(IMAGE, spacing=(0.002, 0.0005, 0.0005))):
        np.testing.assert_array_equal(prediction.mask, np.roll(MASK, -1, 0))
        assert (prediction.count, prediction.regions[0].volume) == (1, MASK.sum())
    coarse = model.volume(IMAGE[:, ::2, ::2], spacing=(0.002, 0.001, 0.001))
    assert np.mean(coarse.mask != np.roll(MASK, -1, 0)[:, ::2, ::2]) < 0.01
    for given in (file, photo("a")):
        with pytest.raises(maskline.InputError, match="stack"):
            model(given)

    file = save_scan(tmp_path / "a.nii.gz", turned(scan(IMAGE)))
    expected = maskline.load_model(flat).volume(file).mask
    np.testing.assert_array_equal(expected, turned(scan(MASK)).dataobj)
    huge = nibabel.Nifti1Header()
    huge.set_data_shape((1000, 1000, 1000))
    with serving("--model", flat) as client:
        plain, reply = (
            upload(client, file.read_bytes(), headers={"Accept": kind}) for kind in ("*/*", "application/json")
        )
        assert upload(client, gzip.compress(huge.binaryblock)).status_code == 413
    assert (
        base64.b64decode(reply.json()["mask"]) == plain.content and reply.json()["regions"][0]["volume"] == MASK.sum()
    )
    np.testing.assert_array_equal(
        nibabel.Nifti1Image.from_bytes(gzip.decompress(plain.content)).dataobj, 255 * expected
    )


@pytest.mark.parametrize(("keeps_apart", "volumes"), [(True, [72, 45]), (False, [117])])
def test_objects_that_touch_stay_two_through_the_slices(keeps_apart, volumes):
    numbers, tracker = np.zeros((4, 3, 14), np.int32), SolidTracker(keeps_apart)
    for at, (edge, left, right) in enumerate([(7, 1, 2), (8, 2, 1), (9, 1, 2)]):
        numbers[at, :, :edge], numbers[at, :, edge:13] = left, right
    joined = [tracker.add(page, pieces_of(page, page > 0, [1.0] * page.max(), page[..., None])) for page in numbers]
    solids, ids = tracker.solids(["background", "cell"], Volume((Stack("", "ZYX", numbers.shape, "u1"),)), 0)
    assert [solid.volume for solid in solids] == volumes == np.bincount(ids[np.array(joined)].ravel())[1:].tolist()
