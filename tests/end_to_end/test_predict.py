"""`predict`, as a user calls it."""

import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio import features

from maskline.modules.data.decoding.rasters import NODATA_TAG
from maskline.modules.data.description import ClassInfo
from maskline.modules.inference.runtimes import has_bfloat16
from maskline.modules.inference.scenes import HUGE_PIXELS
from tests.exports import TILES, exported
from tests.samples import command, command_json, photo, save

CLASSES = [ClassInfo(name="sound", value=0), ClassInfo(name="=1+1", value=255)]
GEO_TAGS = [
    (33550, "d", 3, (0.5, 0.5, 0.0)),
    (33922, "d", 6, (0.0, 0.0, 0.0, 500000.0, 4100000.0, 0.0)),
    (34735, "H", 12, (1, 1, 0, 2, 1026, 34737, 8, 0, 3072, 0, 1, 32633)),
    (34737, "s", 0, "UTM 33N|"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("model"), classes=CLASSES, geometry=TILES, min_region={"=1+1": 5}).path


@pytest.fixture
def predict(model, tmp_path):
    def call(*more, status=0, model=model):
        return command_json("predict", "in", "--out", "out", "--model", model, *more, status=status, cwd=tmp_path)

    return call


def with_box(top=5, left=8, size=(40, 50)):
    image = np.zeros((*size, 3), np.uint8)
    image[top : top + 10, left : left + 20] = 255
    return image


def done_anew(result):
    return sorted(os.path.basename(entry["image"]) for entry in result["masks"] if not entry["skipped"])


def test_it_skips_only_what_this_model_made_from_this_content(predict, tmp_path):
    paths = [save(tmp_path / f"in/{name}.bmp", with_box(top)) for top, name in enumerate("abcd")]
    assert done_anew(predict()) == ["a.bmp", "b.bmp", "c.bmp", "d.bmp"]
    os.utime(paths[3])
    assert done_anew(predict()) == []

    before = paths[0].stat()
    save(paths[0], with_box(20))
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "out/b.png").unlink()
    (tmp_path / "out/c.png").write_bytes((tmp_path / "out/c.png").read_bytes()[:-30])
    assert done_anew(predict()) == ["a.bmp", "b.bmp", "c.bmp"]
    np.testing.assert_array_equal(Image.open(tmp_path / "out/a.png"), with_box(20)[..., 0])

    other = exported(tmp_path / "other", middle=127, classes=CLASSES, geometry=TILES).path  # the same fingerprint
    assert len(done_anew(predict(model=other))) == 4
    assert len(done_anew(predict("--overlays", model=other))) == 4

    save(paths[1], "no longer an image")
    assert [problem["file"] for problem in predict(status=2)["problems"]] == ["in/b.bmp"]
    assert sorted(path.name for path in (tmp_path / "out").glob("*.png")) == ["a.png", "c.png", "d.png"]


def test_overlays_probabilities_and_the_table(model, tmp_path):
    specks = with_box()
    specks[30:32, 2:4] = 255  # below the smallest region
    save(tmp_path / "@cmd.png", specks), save(tmp_path / "clean.png", specks * 0), save(tmp_path / "broken.png", "?")
    arguments = ["@cmd.png", "clean.png", "broken.png", "--overlays", "--probabilities", "--regions"]
    for _ in ("made", "skipped"):
        done = command("predict", *arguments, "--out", "out", "--model", model, cwd=tmp_path)
        assert (done.returncode, done.stderr.split(" ")[0]) == (2, "broken.png")
        with (tmp_path / "out/regions.csv").open(newline="") as file:
            assert [row[:9] for row in csv.reader(file)] == [
                ["file", "verdict", "class", "area", "left", "top", "width", "height", "confidence"],
                ["'@cmd.png", "flagged", "'=1+1", "200", "8", "5", "20", "10", "1.0"],
                ["clean.png", "clean", *[""] * 7],
                ["broken.png", "unreadable", *[""] * 7],
            ]
    assert "Skipped 2 images" in done.stdout
    probabilities = tifffile.imread(tmp_path / "out/probabilities/@cmd.tif")
    np.testing.assert_allclose(probabilities[..., 1], specks[..., 0] / 255, atol=1e-4)
    tinted = (np.asarray(Image.open(tmp_path / "out/overlays/@cmd.png")) != specks).any(-1)
    np.testing.assert_array_equal(tinted, with_box()[..., 0] > 0)

    save(tmp_path / "out/regions.csv", "my,own,table")
    assert (
        "not a table that Maskline"
        in command("predict", *arguments, "--out", "out", "--model", model, cwd=tmp_path).stderr
    )


@pytest.mark.parametrize("byteorder", ["<", ">"])
def test_a_geotiff_keeps_its_place_on_the_map(predict, tmp_path, byteorder):
    source = save(tmp_path / "in/field.tiff", with_box(), extratags=GEO_TAGS, byteorder=byteorder)
    (written,) = predict("--probabilities")["masks"]
    for kind in ("tiff", "probabilities"):
        geo = tifffile.TiffFile(tmp_path / written[kind]).geotiff_metadata
        assert geo == tifffile.TiffFile(source).geotiff_metadata
        assert (geo["ProjectedCSTypeGeoKey"], geo["ModelTiepoint"][3]) == (32633, 500000)
    for kind in ("tiff", "mask"):
        np.testing.assert_array_equal(Image.open(tmp_path / written[kind]), with_box()[..., 0])


def test_regions_as_geojson_lie_on_the_map_or_in_pixels(predict, tmp_path):
    image = with_box()
    image[8:10, 12:15], image[15:18, 28:31], image[30:35, 2:6] = 0, 255, 255  # a hole, a corner that touches, another
    source = save(tmp_path / "in/field.tif", image, extratags=GEO_TAGS)
    save(tmp_path / "in/slide.png", image)
    with rasterio.open(source) as opened:
        places = (opened.transform, rasterio.Affine.identity())
    for written, place in zip(predict("--geojson")["masks"], places, strict=True):
        content = json.loads((tmp_path / written["geojson"]).read_text())
        assert [(feature["properties"]["class"], feature["properties"]["area"]) for feature in content["features"]] == [
            ("=1+1", 203),
            ("=1+1", 20),
        ]
        drawn = features.rasterize([feature["geometry"] for feature in content["features"]], (40, 50), transform=place)
        np.testing.assert_array_equal(drawn * 255, image[..., 0])
    with (tmp_path / "out/field.geojson").open() as file:
        assert rasterio.CRS.from_string(json.load(file)["crs"]["properties"]["name"]).to_epsg() == 32633
    assert done_anew(predict("--geojson")) == []


def test_regions_are_measured_in_pixels_and_in_real_units(predict, tmp_path):
    save(tmp_path / "in/a.png", with_box()), save(tmp_path / "in/b.tif", with_box(), extratags=GEO_TAGS)
    save(tmp_path / "in/c.tif", with_box(), imagej=True, resolution=(4, 4), metadata={"unit": "micron"})
    save(tmp_path / "in/d.tif", with_box(), ome=True, metadata={"PhysicalSizeX": 2, "PhysicalSizeY": 2})
    save(tmp_path / "in/e.tif", with_box(), resolution=(72, 72))
    save(tmp_path / "out/regions.csv", "file,verdict,class,area,left,top,width,height,confidence\r\n")

    def measured(*settings):
        predict("--regions", *settings)
        with (tmp_path / "out/regions.csv").open(newline="") as file:
            return [(row["length"], row["unit"], row["real_length"], row["real_area"]) for row in csv.DictReader(file)]

    plain = ("20.0", "", "", "")
    assert measured() == [
        plain,
        ("20.0", "m", "10", "50"),
        ("20.0", "um", "5", "12.5"),
        ("20.0", "um", "40", "800"),
        plain,
    ]
    assert measured("--set", "data.pixel_size=0.05 mm") == [("20.0", "mm", "1", "0.5")] * 5
    assert "such as 0.05mm" in predict("--set", "data.pixel_size=0.05", status=2)["error"]
    save(tmp_path / "out/regions.csv", "file,verdict,class,area,left,top,width,height,confidence,my notes\r\n")
    assert "not a table that Maskline" in predict("--regions", status=2)["error"]


def test_nodata_is_in_no_region_and_stays_nodata(predict, tmp_path):
    image = with_box()
    image[:8] = 250  # bright, so it would be a region
    save(tmp_path / "in/field.tif", image, extratags=[*GEO_TAGS, (NODATA_TAG, "s", 0, "250")])
    (written,) = predict("--probabilities", "--regions")["masks"]
    image[:8] = 0
    np.testing.assert_array_equal(Image.open(tmp_path / written["mask"]), image[..., 0])
    (row,) = (tmp_path / "out/regions.csv").read_text().splitlines()[1:]
    assert row.startswith("in/field.tif,flagged,'=1+1,140,8,8,20,7,1.0,")
    for kind in ("tiff", "probabilities"):
        with rasterio.open(tmp_path / written[kind]) as opened:
            np.testing.assert_array_equal(opened.read_masks(1) == 0, np.indices((40, 50))[0] < 8)


def test_a_huge_tiff_is_read_and_written_in_tiles(predict, tmp_path):
    side = int(HUGE_PIXELS**0.5) + 7
    image = np.zeros((side, side), np.uint8)
    image[np.arange(side), np.arange(side)] = 255  # one region, joined only by corners, through every band
    image[-3:, :1] = 255
    save(tmp_path / "in/scene.tif", image, tile=(512, 512), compression="zlib")
    (written,) = predict("--regions", "--overlays")["masks"]
    image[-3:, :1] = 0
    assert tifffile.TiffFile(tmp_path / written["tiff"]).pages.first.is_tiled
    assert np.array_equal(tifffile.imread(tmp_path / written["tiff"]), image)
    assert np.array_equal(Image.open(tmp_path / written["mask"]), image)
    assert Image.open(tmp_path / written["overlay"]).size == (-(-side // 2),) * 2
    row = f"in/scene.tif,flagged,'=1+1,{side},0,0,{side},{side},1.0" + "," * 10  # too large for a skeleton
    assert (tmp_path / "out/regions.csv").read_text().splitlines()[1:] == [
        f"{row},1,{side / 2},{side / 2}" + ",255.0" * 6
    ]


def modules_of(*arguments, **options):
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
        "from maskline.pipeline.cli.main import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split()), done.stderr


def test_tensorflow_is_imported_only_when_it_must_be(model, tmp_path):
    image, copy = save(tmp_path / "a.png", with_box()), shutil.copytree(model, tmp_path / "copy")
    loaded, said = modules_of("predict", image, "--out", tmp_path / "quick", "--model", copy)
    assert (loaded & {"tensorflow", "onnxruntime", "openvino", "onnx"}, said) == ({"onnxruntime"}, "")
    (copy / "assets.extra/model.onnx").unlink()
    loaded, said = modules_of("predict", image, "--out", tmp_path / "slow", "--model", copy)
    assert "tensorflow" in loaded and "TensorFlow runs the model" in said
    assert (tmp_path / "slow/a.png").read_bytes() == (tmp_path / "quick/a.png").read_bytes()


def test_openvino_is_tried_once_on_a_large_job_and_reports_to_nobody(predict, model, tmp_path, monkeypatch):
    monkeypatch.setenv("MASKLINE_CACHE", str(tmp_path / "cache"))
    for number in range(100):
        save(tmp_path / f"in/{number}.png", photo(number))
    loaded, _ = modules_of("predict", "in", "--out", "first", "--model", model, cwd=tmp_path)
    assert "openvino" in loaded and "openvino_telemetry" not in loaded
    (verdict,) = (tmp_path / "cache/runtimes").iterdir()
    for runtime in ("openvino", "onnxruntime"):
        verdict.write_text(runtime)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        assert predict()["runtime"] == runtime
        assert all(
            file.read_bytes() == (tmp_path / "out" / file.name).read_bytes() for file in tmp_path.glob("first/*")
        )


@pytest.mark.skipif(not has_bfloat16(), reason="the processor has no bfloat16")
def test_a_mask_from_bfloat16_does_not_pass_for_an_exact_one(predict, tmp_path):
    save(tmp_path / "in/a.png", with_box())
    assert done_anew(predict("--runtime", "openvino-bf16")) == ["a.png"]
    assert done_anew(predict("--runtime", "openvino-bf16")) == []
    assert done_anew(predict("--runtime", "openvino")) == ["a.png"]
    assert done_anew(predict()) == []


def test_a_mask_keeps_its_scale_and_probabilities_are_in_strips_for_imagej(predict, tmp_path):
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/a.tif", with_box(), imagej=True, resolution=(4, 2), metadata={"unit": "um"})
    predict("--probabilities")
    for file in ("out/a.tif", "out/probabilities/a.tif"):
        with tifffile.TiffFile(tmp_path / file) as tiff:
            page = tiff.pages.first
            assert (page.resolution, tiff.imagej_metadata["unit"], page.is_tiled) == ((4, 2), "um", False)


def test_what_a_killed_call_left_is_removed_but_not_what_another_is_writing(predict, tmp_path):
    save(tmp_path / "in/a.png", with_box())
    abandoned, recent = (save(tmp_path / f"out/.{letter * 12}.partial", "half") for letter in "ab")
    os.utime(abandoned, (0, 0))
    predict()
    assert (abandoned.exists(), recent.exists()) == (False, True)


def test_the_light_install_predicts_and_names_the_library_that_a_map_needs(model, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['rasterio', 'cv2', 'nibabel', 'tensorflow', 'tfx', 'onnx']))\n"
        "from maskline.pipeline.cli.main import main; main()"
    )
    save(tmp_path / "photo.png", with_box())
    tifffile.imwrite(tmp_path / "map.tif", with_box(), extratags=GEO_TAGS)
    words = [sys.executable, "-c", script, "predict", "--model", model, "--out", "out", "--regions"]
    subprocess.run([*words, "photo.png"], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(Image.open(tmp_path / "out/photo.png"), with_box()[..., 0])
    done = subprocess.run([*words, "map.tif"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "pip install rasterio" in done.stderr
