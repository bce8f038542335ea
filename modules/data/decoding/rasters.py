"""Decodes an image file by its content: upright, at its full depth, and within the limits on size."""

import io
import logging
import os
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import numpy as np
from PIL import Image, UnidentifiedImageError

from maskline.modules.data.limits import MAX_CHANNELS, MAX_IMAGE_BYTES, MAX_IMAGE_FILE_BYTES, MAX_PIXELS

_CODESTREAM = b"\xff\x4f\xff\x51"  # its start, and then the segment that states the size

_NPY_MARKS = (b"\x93NUMPY",)

# Often a copy or a cache of another image in the same data, so they are used only where they add something.
SECOND_CHOICES = ("avif", "jp2", "j2k", "jpx", "npy")
_USUAL = (
    "png",
    "jpg",
    "jpeg",
    "jpe",
    "jfif",
    "bmp",
    "gif",
    "webp",
    "tif",
    "tiff",
    "ppm",
    "pgm",
    "pbm",
    "nii",
    "nii.gz",
)
EXTENSIONS = (*_USUAL, *SECOND_CHOICES)
FORMAT_NAMES = "PNG, JPEG, BMP, GIF, WebP, AVIF, JPEG 2000, TIFF or .npy"
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")
TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
ORIENTATION_TAG, NODATA_TAG = 274, 42113
_CONVERSIONS = {  # by ending
    "dcm|dicom|ima": ("DICOM", "convert each series to NIfTI, such as with dcm2niix"),
    "svs|ndpi|mrxs|scn|vsi|bif|qptiff": (
        "a whole slide",
        "export the regions that you need as TIFF, such as in QuPath",
    ),
    "zarr|n5": ("Zarr or N5", "open it in Fiji or napari, and save it as TIFF"),
    "nrrd|mh[ad]": ("NRRD or MetaImage", "save it as NIfTI, such as in 3D Slicer"),
    "czi|nd2|lif|lsm|oib|ims": ("in a microscope's own format", "convert it to OME-TIFF, such as with bfconvert"),
}
_SMALL_FILE = 2**24  # bytes; reading such a file whole costs less than parsing its header twice
Image.MAX_IMAGE_PIXELS = None  # check_size applies our own limit, with a clear message


class _ArrayFormat(NamedTuple):
    """A format that Pillow doesn't read in full."""

    marks: tuple[bytes, ...]  # how a file starts
    header: Callable[[BinaryIO], tuple[tuple[int, ...], np.dtype]]
    decode: Callable[[bytes], np.ndarray]


def _jpeg2000_header(stream: BinaryIO) -> tuple[tuple[int, ...], np.dtype]:
    if stream.read(4) != _CODESTREAM:
        stream.seek(0)
        while (box := struct.unpack(">I4s", stream.read(8)))[1] != b"jp2c":
            if box[0] < 8:
                raise ValueError("it holds no picture")
            stream.seek(box[0] - 8, 1)
        stream.seek(12 if box[0] == 1 else 4, 1)  # a length of 1 means that a longer one follows
    right, bottom, left, top, bands, depth = struct.unpack(">4x4I16xHB", stream.read(39))
    bits = (depth & 0x7F) + 1
    return (bottom - top, right - left, bands), np.dtype("uint8" if bits <= 8 else "uint16" if bits <= 16 else "uint32")


# Pillow would keep only 8 bits of at most four bands.
_JPEG2000 = _ArrayFormat(
    (b"\0\0\0\x0cjP  ", _CODESTREAM), _jpeg2000_header, lambda data: imagecodecs.jpeg2k_decode(data, planar=False)
)


def _npy_header(stream: BinaryIO) -> tuple[tuple[int, ...], np.dtype]:
    first = np.lib.format.read_magic(stream) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(stream)
    return shape, dtype


_NPY = _ArrayFormat(_NPY_MARKS, _npy_header, lambda data: np.load(io.BytesIO(data), allow_pickle=False))


_ARRAY_FORMATS = (_JPEG2000, _NPY)


# Pillow warns of odd metadata, which doesn't affect pixels. A filter for each call would not be safe in threads.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


for _library in ("imagecodecs", "tifffile"):  # their remarks on odd metadata name no file
    logging.getLogger(_library).addHandler(logging.NullHandler())


class UnreadableError(Exception):
    """Says what is wrong with a file, in words that follow its name."""


class TooLargeError(UnreadableError):
    pass


@dataclass(frozen=True, slots=True)
class Raster:
    pixels: np.ndarray  # [height, width, channels]; indices where there is a palette
    palette: np.ndarray | None = None  # [256, 4] RGBA
    alpha: bool = False  # the file calls its last channel transparency
    lossy: bool = False
    turned: bool = False  # an orientation tag was applied
    plain: bool = False  # a JPEG or PNG that TensorFlow decodes to these same pixels
    content: bytes = field(default=b"", repr=False)  # the file's bytes, where it is plain
    rgb: bool = True  # the file calls its first three channels red, green and blue
    white: int = 0  # if the file is shown inverted: the pixels are this, less the stored values
    has_lut: bool = False  # the palette or the inversion is only how ImageJ showed it
    nodata: float | None = None  # the value with which the file says that nothing was measured
    missing: np.ndarray | None = None  # [height, width] bool: where an image has it, if anywhere


def how_to_convert(name: str) -> str | None:
    """Names a scanner's format that is not read, and a way out of it, in words that follow the file's name."""
    for pattern, (kind, way) in _CONVERSIONS.items():
        if re.search(rf"\.({pattern})(/|$)", name, re.IGNORECASE):
            return f"is {kind}, which Maskline doesn't read; {way}"
    return None


def read_raster(path: Path) -> Raster:
    if path.name.lower().endswith((".nii", ".nii.gz")):
        raise UnreadableError("is a volume, where one 2D image is needed")
    try:
        return decode_raster(read_image_file(path))
    except UnreadableError as error:
        raise (UnreadableError(finding) if (finding := how_to_convert(path.name)) else error) from None


def read_image_file(path: Path) -> bytes:
    """Reads the file's bytes. A large file that is past a limit is refused from its header."""
    try:
        with path.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            if size > _SMALL_FILE:
                with decoding():
                    _check_header(stream)
                stream.seek(0)
            if size > MAX_IMAGE_FILE_BYTES:
                raise UnreadableError(f"is past the limit of {MAX_IMAGE_FILE_BYTES >> 30} GiB for one image file")
            return stream.read()
    except OSError as error:
        raise UnreadableError(f"can't be read: {error.strerror}") from error


def pixels_in_header(data: bytes) -> int:
    with decoding():
        return _check_header(io.BytesIO(data))


def _check_header(stream: BinaryIO) -> int:
    """Gives the number of pixels. Where they are wider than 8-bit RGBA, it is as many of those as fill their bytes."""
    start = stream.read(30)
    stream.seek(0)
    if start.startswith(TIFF_MARKS):
        import tifffile

        with tifffile.TiffFile(stream) as file:
            return _check_tiff(file)
    if array_format := next(
        (array_format for array_format in _ARRAY_FORMATS if start.startswith(array_format.marks)), None
    ):
        return _check_array(array_format, stream)
    if start[8:16] == b"WEBPVP8X":  # Pillow reads a WebP whole to open it, and only this kind can be too large
        return check_size(int.from_bytes(start[27:30], "little") + 1, int.from_bytes(start[24:27], "little") + 1)
    image = Image.open(stream, formats=_FORMATS)
    return check_size(image.height, image.width)


def decode_raster(data: bytes) -> Raster:
    if not data:
        raise UnreadableError("is an empty file")
    if data[128:132] == b"DICM":
        raise UnreadableError(how_to_convert(".dcm"))
    with decoding():
        if array_format := next(
            (array_format for array_format in _ARRAY_FORMATS if data.startswith(array_format.marks)), None
        ):
            _check_array(array_format, io.BytesIO(data))
            pixels = _array_channels_last(array_format, array_format.decode(data))
            return Raster(
                np.ascontiguousarray(pixels, np.uint8 if pixels.dtype == bool else None), rgb=array_format is not _NPY
            )
        return _decode_tiff(data) if data.startswith(TIFF_MARKS) else _decode_with_pillow(data)


def _check_array(array_format: _ArrayFormat, stream: BinaryIO) -> int:
    shape, dtype = array_format.header(stream)
    if dtype.kind not in "buif":
        raise UnreadableError("holds Python objects or text, which are never loaded; save a plain array of numbers")
    height, width, channels = _array_channels_last(array_format, np.broadcast_to(0, shape)).shape
    return check_size(height, width, channels * dtype.itemsize)


def _array_channels_last(array_format: _ArrayFormat, pixels: np.ndarray) -> np.ndarray:
    if array_format is not _NPY:
        return channels_last(pixels, "YXS"[: pixels.ndim])
    # An array has no pages. Its channels are the shorter outer axis, which PyTorch puts first.
    axes = "CYX" if pixels.ndim >= 3 and pixels.shape[-3] < pixels.shape[-1] else "YXC"
    return channels_last(pixels, axes.rjust(pixels.ndim, "Q") if pixels.ndim >= 3 else "YX")


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except (UnreadableError, ModuleNotFoundError):
        raise
    except UnidentifiedImageError as error:
        raise UnreadableError(f"is not a {FORMAT_NAMES} image") from error
    except Exception as error:  # decoders raise every kind of exception on damaged bytes
        raise UnreadableError(f"is damaged or cut short ({str(error).rstrip('.')})") from error


def check_size(height: int, width: int, pixel_bytes: int = 1) -> int:
    if height * width <= 0:
        raise UnreadableError(f"is {width}x{height}, so it has no pixels")
    if height * width > MAX_PIXELS or height * width * pixel_bytes > MAX_IMAGE_BYTES:
        raise TooLargeError(
            f"is {width}x{height}, which is past the limit for one image ({MAX_PIXELS:,} pixels, "
            f"or {MAX_IMAGE_BYTES >> 30} GiB in memory); cut it into tiles"
        )
    return height * width * max(4, pixel_bytes) // 4


def _decode_with_pillow(data: bytes) -> Raster:
    image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    check_size(image.height, image.width)
    # A JPEG's further pictures (MPO) are a camera's previews and depth maps. A TIFF's pages are checked already.
    if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
        raise UnreadableError("is an animation of several frames; save each frame as a file of its own")
    jpeg, png = image.format in ("JPEG", "MPO"), image.format == "PNG"
    lossy = jpeg or image.format == "AVIF" or (image.format == "WEBP" and b"VP8L" not in data[:64])
    # Pillow forgives a JPEG's missing end marker, but TensorFlow doesn't.
    whole = png or (jpeg and data.endswith(b"\xff\xd9"))
    plain = whole and image.mode in ("L", "RGB", "I;16") and "transparency" not in image.info
    if png and b"eXIf" in data:
        image.load()  # that chunk may follow the pixels

    if png and data[24] == 16 and data[25] != 0:  # Pillow would keep only the high bytes of 16-bit colour
        pixels = imagecodecs.png_decode(data)
        raster = Raster(pixels, alpha=pixels.shape[2] in (2, 4))
    elif plain and jpeg:  # the same pixels as Pillow's, in half the time
        raster = Raster(np.atleast_3d(imagecodecs.jpeg8_decode(data)))
    elif plain and data[24:26] == b"\x08\0":  # likewise for 8-bit grey, which most masks are
        raster = Raster(np.atleast_3d(imagecodecs.png_decode(data)))
    else:
        raster = from_pillow(image)
    return upright_pillow(image, replace(raster, lossy=lossy, plain=plain, content=data if plain else b""))


def upright_pillow(image: Image.Image, raster: Raster) -> Raster:
    return _upright(raster, _exif_orientation(image.info.get("exif")))


def from_pillow(image: Image.Image) -> Raster:
    palette = None
    if image.mode == "P":
        strip = image.crop((0, 0, 256, 1))  # keeps the palette and its transparency
        strip.putdata(range(256))
        palette = np.asarray(strip.convert("RGBA"))[0]
    elif image.mode == "1":
        image = image.convert("L")
    elif image.mode not in ("L", "LA", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        image = image.convert("RGB")
    return Raster(np.atleast_3d(np.asarray(image)), palette, alpha=image.mode in ("LA", "RGBA"))


def _exif_orientation(block: bytes | None) -> Any:
    """Reads the orientation from the EXIF block alone, as in the served model; Pillow's own helper also believes
    XMP."""
    if not block:
        return 1
    try:
        exif = Image.Exif()
        exif.load(block)
        return exif.get(ORIENTATION_TAG, 1)
    except Exception:  # damaged metadata is no reason to refuse sound pixels
        return 1


def _upright(raster: Raster, orientation: Any) -> Raster:
    if orientation not in range(2, 9):
        return raster

    def turn(pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
        pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
        return np.ascontiguousarray(pixels[::-1] if orientation in (3, 4, 7, 8) else pixels)

    missing = None if raster.missing is None else turn(raster.missing)
    return replace(raster, pixels=turn(raster.pixels), missing=missing, turned=True, plain=False, content=b"")


def main_series(file: Any) -> Any:
    """Finds the TIFF's main image. A preview may come before it."""
    return min(file.series, key=lambda series: bool(series.keyframe.is_reduced))


def _check_tiff(file: Any) -> int:
    """Refuses all that the tags alone can show."""
    series = main_series(file)
    page = series.keyframe
    pixels = check_size(page.imagelength, page.imagewidth, series.nbytes // (page.imagelength * page.imagewidth))
    check_size(*channels_last(np.broadcast_to(0, series.shape), series.axes).shape[:2])
    only_series(file)
    return pixels


def _decode_tiff(data: bytes) -> Raster:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        series = main_series(file)
        page = series.keyframe
        _check_tiff(file)
        if needs_pillow(page):
            return _decode_with_pillow(data)  # which converts CMYK, and turns TIFFs upright itself
        pixels = np.ascontiguousarray(channels_last(series.asarray(), series.axes))
        raster = from_tiff(file, pixels)
        if (band := mask_band(file)) is not None and not (measured := band.asarray()).all():
            raster = replace(raster, missing=measured == 0)
        return _upright(raster, page.tags.valueof(ORIENTATION_TAG, 1))


def mask_band(file: Any) -> Any:
    """Gives the page with which GDAL marks nodata where no value can, as in JPEG tiles."""
    main = main_series(file).keyframe
    masks = (page for page in file.pages if getattr(page, "is_mask", False))
    return next((page for page in masks if page.shape == (main.imagelength, main.imagewidth)), None)


def needs_pillow(page: Any) -> bool:
    photometric = getattr(page.photometric, "name", "")
    return photometric == "SEPARATED" or (photometric == "YCBCR" and page.compression == 1)


def _is_another_image(other: Any, main: Any) -> bool:
    """Says whether a series is an image too, and not a mask band, a thumbnail or a scanner's photo of the slide."""
    page = other.keyframe
    if other is main or page.is_mask or page.is_reduced or other.name.lower() in ("thumbnail", "label", "macro"):
        return False
    return 16 * page.imagelength * page.imagewidth > main.keyframe.imagelength * main.keyframe.imagewidth


def only_series(file: Any) -> Any:
    series = main_series(file)
    if any(_is_another_image(other, series) for other in file.series):
        raise UnreadableError("holds several images; save each as a file of its own")
    # tifffile fills what is missing with zeros.
    ends = (max(np.add(page.dataoffsets, page.databytecounts)) if page is not None else np.inf for page in series.pages)
    if max(ends) > file.filehandle.size:
        raise UnreadableError("is damaged or cut short (some of its pixels are missing)")
    return series


def from_tiff(file: Any, pixels: np.ndarray) -> Raster:
    """Reads the stored values, or some rows of them, as the file's tags say."""
    page, palette, white = main_series(file).keyframe, None, 0
    photometric = getattr(page.photometric, "name", "")
    if photometric == "PALETTE" and pixels.dtype.itemsize == 1 and page.colormap is not None:
        colours = page.colormap.T[:256]
        palette = np.full((256, 4), 255, np.uint8)
        palette[: len(colours), :3] = colours >> 8 if colours.max() > 255 else colours
        pixels = pixels.astype(np.uint8)
    elif pixels.dtype == bool:
        # tifffile itself writes booleans as "0 is white", and means them as they are stored.
        inverted = photometric == "MINISWHITE" and not file.is_shaped
        pixels = (pixels ^ inverted).astype(np.uint8) * 255
    elif photometric == "MINISWHITE" and pixels.dtype.kind == "u":
        white = 2**page.bitspersample - 1
        pixels = white - pixels
    if pixels.dtype.kind not in "uif":
        raise UnreadableError(f"holds {pixels.dtype} values, which are not pixels; save it as 8-bit, 16-bit or float")
    alpha = pixels.shape[2] in (2, 4) and any(kind in (1, 2) for kind in page.extrasamples)
    lossy, rgb = page.compression in (6, 7), photometric in ("RGB", "YCBCR")
    # A lookup table is a ramp. The palette of a photo that was reduced to 256 colours is not.
    is_ramp = palette is None or np.median(np.abs(np.diff(palette.astype(int), axis=0)).max(axis=1)) <= 8
    has_lut = bool(file.is_imagej and is_ramp)
    return Raster(pixels, palette, alpha, lossy, rgb=rgb, white=white, has_lut=has_lut, nodata=nodata_of(page))


def as_stored(raster: Raster) -> Raster:
    return replace(raster, pixels=raster.white - raster.pixels, white=0) if raster.white else raster


def nodata_of(page: Any) -> float | None:
    text = str(page.tags.valueof(NODATA_TAG, "")).strip().replace(",", ".")
    return float(text) if re.fullmatch(r"[-+]?(nan|inf|[\d.]+(e[-+]?\d+)?)", text, re.IGNORECASE) else None


def channels_last(pixels: np.ndarray, axes: str) -> np.ndarray:
    """Gives a view of [height, width, channels], so that the pixels may stay on disk. Refuses a stack.

    `axes` has tifffile's letters: S, C and E are channels, I is pages, and Q is an axis that the file doesn't name.
    """
    while pixels.ndim > 2 and pixels.shape[0] == 1 and (pixels.ndim > 3 or axes[2] not in "SCE"):
        pixels, axes = pixels[0], axes[1:]
    if pixels.ndim == 2:
        return pixels[..., None]
    if pixels.ndim == 3:
        # An array that was saved as it is, [height, width, channels], has far fewer channels than rows or columns.
        saved_as_it_is = axes[0] == "Q" and pixels.shape[2] < min(pixels.shape[:2])
        if axes[0] in "SCE" and pixels.shape[0] <= MAX_CHANNELS:
            return np.moveaxis(pixels, 0, 2)
        if (saved_as_it_is or axes[:2] == "YX") and pixels.shape[2] <= MAX_CHANNELS:
            return pixels
    raise UnreadableError(
        f"is a stack of shape {pixels.shape}, where one 2D image of at most {MAX_CHANNELS} channels is needed"
    )
