"""Decodes one pair in full, and keeps only the few facts that the survey of the whole set needs."""

import filecmp
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash
from PIL import Image

from maskline.modules.data.decoding import nodata
from maskline.modules.data.decoding.images import needed_channels, read_image
from maskline.modules.data.decoding.maps import require_same_place
from maskline.modules.data.decoding.masks import Annotation, MaskFile, RawMask
from maskline.modules.data.decoding.rasters import Raster, UnreadableError
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.problems import SKIP_FIX, Problem
from maskline.modules.errors import InputError

THUMBNAIL_SIDE, OUTLINE_SIDE = 32, 16
MOST_VALUES = 1024  # kept for one mask; only noise and photographs have more
_REPLACE_FIX = f"Correct or replace the file, {SKIP_FIX}"
_MISSING = np.iinfo(np.int32).min  # below every code

# Columns of a tally. FLAT: like its four neighbours. BETWEEN: on a slope between two other values.
VALUE, COLOUR, PIXELS, FLAT, BETWEEN, BORDER = range(6)


@dataclass(frozen=True, slots=True)
class Facts:
    height: int
    width: int
    channels: int
    needed_channels: int
    alpha: bool
    dtype: str
    turned: bool
    image_digest: bytes
    mask_digest: bytes
    thumbnail: bytes
    packed_tally: bytes = b""  # bytes, as an array for each of a million pairs would cost far more
    palette: bool = False
    lossy: bool = False
    objects: int = 0  # N, if the mask's values are 0..N and each of 1..N is one blob
    note: str = ""
    blobs: bool = False  # the mask has 0 and two or more other values, each of which is one blob
    covered: int = 0
    nodata: int | None = None  # of the mask
    planes: int = 0
    missing: int = 0  # pixels that are nodata in the image, and so in no row of the tally
    outline: bytes = b""  # a bit for each cell of a coarse grid: whether the mask's value changes in it
    shapes_digest: bytes = b""  # where other shapes could make the same mask
    is_slice: bool = False  # of a volume

    @property
    def tally(self) -> np.ndarray:  # [values, 6]
        return np.frombuffer(self.packed_tally, np.int32).reshape(-1, 6)

    def codes(self, by_index: bool) -> list[int]:
        return self.tally[:, VALUE if by_index else COLOUR].tolist()


def read_pair(pair: Pair) -> tuple[Raster, RawMask | None] | Problem:
    file = pair.image
    try:
        cut = pair.in_volume
        image = cut.read() if cut else read_image(Path(pair.image), [Path(path) for path in pair.more_channels])
        if pair.mask is None:
            return image, None
        file = pair.mask.path
        height, width = image.pixels.shape[:2]
        mask = pair.mask.read(height, width)
    except UnreadableError as error:
        return Problem("unreadable file", file, f"{file} {error}.", _REPLACE_FIX)
    except InputError as error:  # from a text file of shapes
        return Problem("unreadable file", file, str(error).partition("\n")[0], _REPLACE_FIX)
    if mask.values.shape != (height, width):
        turned = " after it is turned upright, as its EXIF tag asks" if image.turned else ""
        return Problem(
            "mask and image differ in size",
            file,
            f"{file} is {mask.values.shape[1]}x{mask.values.shape[0]}, but {pair.image} is {width}x{height}{turned}.",
            f"Export the mask again at the image's size, {SKIP_FIX}",
        )
    return image, mask


def inspect(pair: Pair) -> Facts | Problem:
    read = read_pair(pair)
    if isinstance(read, Problem):
        return read
    image, mask = read
    height, width, channels = image.pixels.shape
    needed, cut = needed_channels(image), pair.in_volume
    missing = 0 if image.missing is None else int(np.count_nonzero(image.missing))
    if missing == height * width:
        finding = f"{pair.image} is all nodata, and is left out."
        return Problem("image of nodata", pair.image, finding, "Nothing needs to be done.", "warning")
    of_mask: dict = {"mask_digest": b""}
    if pair.mask and mask is not None:
        starts = _run_starts(mask.values)
        if problem := _contradiction(pair.image, pair.mask, is_blank=len(starts) == 1):
            return problem
        digest = _mask_digest(mask, starts)
        if image.missing is not None:
            mask = replace(mask, values=np.where(image.missing, _MISSING, mask.values.astype(np.int32)))
            starts = _run_starts(mask.values)
        tally = _tally(mask, starts)
        found = tally[:, VALUE]
        blobs = _are_blobs(mask.values, found)
        numbered = found[0] == 0 and found[-1] == len(found) - 1 and (blobs or len(found) == 2)
        of_mask = {name: getattr(mask, name) for name in ("lossy", "note", "covered", "nodata", "planes")} | {
            "mask_digest": digest,
            "packed_tally": tally.tobytes(),
            "palette": mask.palette is not None,
            "objects": int(found[-1]) if numbered else 0,
            "blobs": blobs,
            "shapes_digest": mask.shapes.digest if mask.shapes else b"",
            "outline": _outline(starts, height, width),
        }
    return Facts(
        height,
        width,
        channels,
        needed,
        image.alpha,
        image.pixels.dtype.name,
        image.turned,
        image_digest=cut.digest if cut else picture_digest(image, needed),
        thumbnail=thumbnail_of(image, min(cut.volume.channels, needed) if cut else needed),
        is_slice=bool(cut and cut.slicing.has_depth),
        missing=missing,
        **of_mask,
    )


def _contradiction(image: str, mask: Annotation, is_blank: bool) -> Problem | None:
    """Looks for what the two files hold against being a pair."""
    if isinstance(mask, MaskFile) and not is_blank and filecmp.cmp(image, mask.path, shallow=False):
        finding = f"{mask.path} is taken for the mask of {image}, but is a copy of it."
        fix = "Name the real masks with data.masks, or leave the copies out with data.exclude."
        return Problem("image paired with its copy", mask.path, finding, fix)
    for file in mask.files():
        try:
            require_same_place(file, image)
        except UnreadableError as error:
            return Problem("mask and image differ in place", file, f"{file} {error}.", _REPLACE_FIX)
    return None


def changed_file(pair: Pair, facts: Facts, image: Raster, mask: RawMask | None) -> str | None:
    """Gives the file, if any, that no longer holds what the facts were taken from."""
    pixels = image.pixels
    digest = pair.in_volume.digest if pair.in_volume else picture_digest(image)  # a stack checks its own file
    if pixels.shape[2] != facts.channels or digest != facts.image_digest:
        return " or ".join((pair.image, *pair.more_channels))
    if pair.mask is None or mask is None:
        return None
    if _mask_digest(mask, _run_starts(mask.values)) != facts.mask_digest:
        return pair.mask.path
    if mask.shapes and mask.shapes.digest != facts.shapes_digest:
        return pair.mask.path
    # The digest is of a palette's indices, but the classes may be its colours.
    values = facts.tally[:, VALUE]
    colours = values if mask.palette is None else mask.palette[values]
    return None if np.array_equal(colours, facts.tally[:, COLOUR]) else pair.mask.path


def _mask_digest(mask: RawMask, starts: np.ndarray) -> bytes:
    return _digest(np.stack([starts, mask.values.ravel()[starts]]).astype(np.int64))


def _digest(array: np.ndarray) -> bytes:
    digest = xxhash.xxh3_128(f"{array.shape}{array.dtype.str}".encode())  # ten times as fast as SHA-256
    digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def picture_digest(image: Raster, needed: int | None = None) -> bytes:
    """Digests an image's pixels. `needed` saves finding the needed channels again."""
    return _digest(image.pixels[..., : needed or needed_channels(image)])


def thumbnail_of(image: Raster, needed: int | None = None) -> bytes:
    pixels = nodata.filled(image)[..., : needed or needed_channels(image)]
    stride = max(1, min(pixels.shape[:2]) // (4 * THUMBNAIL_SIDE))
    grey = np.zeros(pixels[::stride, ::stride, 0].shape, np.float32)
    for channel in range(pixels.shape[2]):
        # Scaled down, as a sum of the huge floats that mark missing data would overflow.
        grey += pixels[::stride, ::stride, channel] / np.float32(2 * pixels.shape[2])
    small = np.asarray(Image.fromarray(grey).resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX), np.float64)
    low, high = small.min(), small.max()
    return ((small - low) * (255 / ((high - low) or 1))).astype(np.uint8).tobytes()


def _run_starts(values: np.ndarray) -> np.ndarray:
    """Finds where each run of equal pixels starts. Working on runs is much quicker than working on pixels."""
    line = values.ravel()
    return np.concatenate([[0], np.flatnonzero(line[1:] != line[:-1]) + 1])


def _outline(starts: np.ndarray, height: int, width: int) -> bytes:
    rows, columns = np.divmod(starts[starts % width > 0], width)
    cells = np.zeros((OUTLINE_SIDE, OUTLINE_SIDE), bool)
    cells[rows * OUTLINE_SIDE // height, columns * OUTLINE_SIDE // width] = True
    return np.packbits(cells).tobytes()


def _tally(mask: RawMask, starts: np.ndarray) -> np.ndarray:
    values, line = mask.values, mask.values.ravel()
    width = values.shape[1]
    found, which = np.unique(line[starts], return_inverse=True)
    pixels = np.bincount(which, np.diff(starts, append=line.size)).astype(np.int64)

    def count(selected: np.ndarray) -> np.ndarray:
        return np.bincount(np.searchsorted(found, selected), minlength=len(found))

    steps = np.flatnonzero(line[width:] != line[:-width])
    on_edge = np.zeros(line.size, bool)
    for places in (starts[1:], starts[1:] - 1, steps, steps + width):
        on_edge[places] = True
    edge = np.flatnonzero(on_edge)
    centre, left, right, above, below = (line.take(edge + step, mode="clip") for step in (0, -1, 1, -width, width))
    between = np.zeros(len(edge), bool)
    for before, after in ((left, right), (above, below)):
        between |= (before != centre) & (centre != after) & (before != after)
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    colours = found if mask.palette is None else mask.palette.take(found, mode="clip")
    tally = np.stack([found, colours, pixels, pixels - count(centre), count(centre[between]), count(border)], axis=1)
    tally = tally[found != _MISSING]
    if len(tally) > MOST_VALUES:
        tally = tally[np.sort(np.argsort(-pixels, kind="stable")[:MOST_VALUES])]
    return tally.astype(np.int32)


def _are_blobs(values: np.ndarray, found: np.ndarray) -> bool:
    last = len(found) - 1
    if found[0] != 0 or last < 2:
        return False
    from scipy import ndimage

    ranks = values
    if found[-1] != last:  # a tally leaves out the rarest of very many values
        ranks = np.searchsorted(found, values).clip(0, last)
        ranks *= found[ranks] == values
    split_allowed = last // 5  # an object that another covers in part is in two pieces
    for rank, box in enumerate(ndimage.find_objects(ranks, last), start=1):
        split_allowed -= ndimage.label(ranks[box] == rank, np.ones((3, 3)))[1] > 1
        if split_allowed < 0:
            return False
    return True
