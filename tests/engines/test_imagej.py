"""ImageJ itself opens what `predict` writes, and Maskline reads the ROIs that ImageJ saves."""

import subprocess

import numpy as np
import pytest

from maskline.modules.data.decoding.scales import Scale
from maskline.modules.data.layouts.imagej_rois import Rois
from maskline.modules.inference.batch.image_writers import of_numbers, write_tiff
from maskline.modules.inference.batch.outline_writers import write_rois
from maskline.modules.tasks.regions import patches_in
from tests.exports import TILES, exported
from tests.objects import awkward_regions
from tests.samples import command_json, save
from tests.volumes import ball, save_tiff

pytestmark = pytest.mark.engines

PROGRAM = """
import ij.*; import ij.gui.*; import ij.io.*; import java.util.zip.*;
public class Open {
    public static void main(String[] arguments) throws Exception {
        ImagePlus image = new Opener().openImage(new java.io.File("objects.tif").getAbsolutePath());
        var scale = image.getCalibration();
        System.out.println(scale.pixelWidth + " " + scale.pixelHeight + " " + scale.getUnit().replace('\\u00B5', 'u'));
        ZipFile zip = new ZipFile("rois.zip");
        for (ZipEntry entry : java.util.Collections.list(zip.entries())) {
            image.setRoi(new RoiDecoder(zip.getInputStream(entry).readAllBytes(), entry.getName()).getRoi());
            var found = image.getStatistics();
            System.out.println(found.pixelCount + " " + (int) found.min + " " + (int) found.max);
        }
        Roi[] drawn = {
            new OvalRoi(5, 8, 30, 21),
            new PolygonRoi(new float[] {3.4f, 44.2f, 20.7f}, new float[] {5.1f, 12.6f, 60.3f}, Roi.POLYGON),
            new ShapeRoi(new Roi(2, 2, 40, 40)).not(new ShapeRoi(new Roi(10, 10, 9, 9))),
        };
        for (int at = 0; at < drawn.length; at++) {
            RoiEncoder.save(drawn[at], at + ".roi");
            image.setRoi(drawn[at]);
            System.out.println(image.getStatistics().pixelCount);
        }
    }
}
"""


def test_imagej_finds_each_object_under_its_roi(tmp_path):
    numbers = awkward_regions()
    write_tiff(tmp_path / "objects.tif", of_numbers(numbers.shape, [numbers], 3), "a:b", (), Scale(0.25, 0.5, "um"))
    write_rois(tmp_path / "rois.zip", patches_in(numbers, np.sign(numbers)), ["background", "cell"], "a:b")
    java = ["java", "-Djava.awt.headless=true", "-cp", "/usr/share/java/ij.jar", save(tmp_path / "Open.java", PROGRAM)]
    lines = subprocess.run(java, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert lines[:4] == ["0.25 0.5 um", "800 1 1", "200 2 2", "1 3 3"]
    areas = [Rois(str(tmp_path / f"{at}.roi")).read(*numbers.shape).values.sum() for at in range(3)]
    assert areas == pytest.approx(list(map(int, lines[4:])), rel=0.02)


HYPERSTACK = """
import ij.*; import ij.io.*;
public class Open {
    public static void main(String[] arguments) {
        ImagePlus image = new Opener().openImage(new java.io.File("out/movie.tif").getAbsolutePath());
        var scale = image.getCalibration();
        System.out.print(java.util.Arrays.toString(image.getDimensions()) + " ");
        System.out.println(scale.getUnit().replace('\\u00B5', 'u'));
        System.out.println(scale.pixelWidth + " " + scale.pixelHeight + " " + scale.pixelDepth);
        for (int at = 1; at <= image.getStackSize(); at++) {
            System.out.println(image.getStack().getProcessor(at).getHistogram()[255]);
        }
    }
}
"""


def test_imagej_opens_a_predicted_hyperstack(tmp_path):
    images, masks = map(np.stack, zip(ball(0), ball(1), strict=True))
    save_tiff(tmp_path / "movie.tif", images, "TZYX", spacing=(2.0, 0.5, 0.25))
    model = exported(tmp_path / "model", channels=1, geometry=TILES).path
    command_json("predict", "movie.tif", "--out", "out", "--model", model, cwd=tmp_path)
    java = [
        "java",
        "-Djava.awt.headless=true",
        "-cp",
        "/usr/share/java/ij.jar",
        save(tmp_path / "Open.java", HYPERSTACK),
    ]
    lines = subprocess.run(java, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert lines[:2] == ["[24, 20, 1, 12, 2] um", "0.25 0.5 2.0"]
    assert list(map(int, lines[2:])) == masks.sum((2, 3)).ravel().tolist()
