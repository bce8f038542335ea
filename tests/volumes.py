"""Small stacks and scans."""

import nibabel
import numpy as np
import tifffile
from scipy import ndimage

from tests.samples import random_for


def ball(key, shape=(12, 20, 24)):
    """Gives a textured image, and the mask of a ball that is off its centre along every axis."""
    centre = np.array(shape) * (0.45, 0.35, 0.6) + random_for(key).uniform(-0.5, 0.5, 3)
    mask = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - centre, axis=-1) < 4
    noise = ndimage.gaussian_filter(random_for(key).normal(0, 30, shape), 1)
    return (70 + 120 * mask + noise).astype(np.uint8), mask.astype(np.uint8)


def save_tiff(path, voxels, axes="ZYX", spacing=(2.0, 0.5, 0.5), ome=False, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ome:
        about = {f"PhysicalSize{axis}": side for axis, side in zip("ZYX", spacing, strict=True)}
        tifffile.imwrite(path, voxels, ome=True, photometric="minisblack", metadata={"axes": axes, **about}, **options)
    else:
        about, dots = {"axes": axes, "spacing": spacing[0], "unit": "um"}, (1 / spacing[2], 1 / spacing[1])
        tifffile.imwrite(path, voxels, imagej=True, resolution=dots, metadata=about, **options)
    return path


def scan(voxels, spacing=(1, 1, 1)):
    """Takes [z, y, x], or the same with a fourth axis first."""
    return nibabel.Nifti1Image(voxels.T, nibabel.affines.from_matvec(np.diag(spacing[::-1]), (-30, 12, 7.5)))


def save_scan(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
    return path


def turned(image):
    """Stores the same scan with its axes swapped and flipped."""
    return image.as_reoriented([[2, -1], [0, 1], [1, -1]])


def write_scans(root, count=6, spacing=(1, 1, 1), images="images", masks="masks", ending=""):
    for number in range(count):
        image, mask = ball(number)
        save_scan(root / images / f"case{number}{ending}.nii.gz", scan(image * np.float32(1 + number), spacing))
        save_scan(root / masks / f"case{number}.nii.gz", scan(mask, spacing))


def write_tiffs(root, count=6, change=lambda mask: mask, **options):
    for number in range(count):
        image, mask = ball(number)
        save_tiff(root / f"images/case{number}.tif", image, **options)
        save_tiff(root / f"masks/case{number}.tif", change(mask), **options)
