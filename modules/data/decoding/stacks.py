"""Reads stacks: TIFFs of several pages, and NIfTI. Their voxels stay on disk, so memory follows one slice's size."""

import gzip
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from maskline.modules.cache import cached_folder
from maskline.modules.config.data import Pages
from maskline.modules.data.decoding.rasters import (
    TIFF_MARKS,
    TooLargeError,
    UnreadableError,
    channels_last,
    check_size,
    decoding,
    main_series,
    only_series,
)
from maskline.modules.data.decoding.scales import MILLIMETRES, sides_in_tags
from maskline.modules.data.limits import MAX_CHANNELS, MAX_SLICES, MAX_STACK_BYTES

ENDINGS = (".tif", ".tiff", ".nii", ".nii.gz")
UNNAMED = "?"
PAGE_AXES: dict[Pages, str] = {"depth": "Z", "time": "T", "channels": "C"}
_GZIP_MARK, _NIFTI_MARKS = b"\x1f\x8b", {344: b"n+1\0", 4: b"n+2\0"}  # by their places
_NIFTI_UNITS = {"meter": "m", "micron": "um"}  # any other is read as millimetres, as viewers do
_BYTES_AT_ONCE = 2**22
_VOXELS_FILE = "voxels"


@dataclass(frozen=True)
class Stack:
    """A file's array, as it is stored.

    `axes` has a letter for each of its axes: T for time, Z, Y and X for space, and C or S for channels. In a NIfTI
    file, X is the axis that runs most nearly to the subject's right, Y to the back, and Z to the feet.
    """

    path: str
    axes: str
    shape: tuple[int, ...]
    dtype: str  # with its byte order
    reversed_axes: str = ""  # that run the other way in the file
    sides: dict[str, float] = field(default_factory=dict)  # of a voxel, by axis, where the file states them
    unit: str | None = None
    affine: np.ndarray | None = None  # NIfTI's: from a voxel's indices to the scanner's coordinates
    rescale: tuple[float, float] = (1.0, 0.0)  # NIfTI's slope and intercept
    offset: int | None = None  # of the voxels, if the file holds them unpacked and in one piece
    state: tuple[int, int] | None = None  # the file's size and time, when its header was read
    held: np.ndarray | None = None  # an array that is in no file
    unpacked: str | None = None  # a temporary copy
    calls_pages_channels: bool = False  # and data.pages overrules it

    def size_of(self, axis: str) -> int:
        return math.prod(side for name, side in zip(self.axes, self.shape, strict=True) if name == axis)

    @property
    def channels(self) -> int:
        return self.size_of("C") * self.size_of("S")

    @property
    def is_nifti(self) -> bool:
        return self.affine is not None

    def named(self, axis: str) -> "Stack":
        """Gives the axis that the file doesn't name a letter."""
        stack = replace(self, axes=self.axes.replace(UNNAMED, axis))
        if len(set(stack.axes)) < len(stack.axes):
            raise UnreadableError(f"has the axes {self.axes}, so its unnamed axis can't be {axis} too")
        if stack.channels > MAX_CHANNELS:
            raise UnreadableError(f"has {stack.channels:,} channels, past the limit of {MAX_CHANNELS}")
        return stack

    def spacing(self, order: str) -> tuple[float, ...] | None:
        """Gives a voxel's sides along these axes, in millimetres."""
        if not (self.unit and set(order) <= self.sides.keys()):
            return None
        return tuple(self.sides[axis] * MILLIMETRES[self.unit] for axis in order)

    def corners(self) -> np.ndarray:  # -> [4, 3]
        """Gives the scanner's coordinates of the first voxel, and of the last one along each of X, Y and Z."""
        assert self.affine is not None
        indices = [
            [(self.size_of(axis) - 1) * ((axis == far) != (axis in self.reversed_axes)) for axis in self.axes[:-4:-1]]
            for far in "-XYZ"
        ]
        return (np.array(indices) @ self.affine[:3, :3].T + self.affine[:3, 3]) * MILLIMETRES[self.unit or "mm"]

    def arranged(self, stored: np.ndarray, order: str) -> np.ndarray:  # -> [T, *order, C, S]
        """Gives a view of an array that has this file's axes. `order` is Z, Y and X, with the depth first."""
        stored = np.flip(stored, [self.axes.index(axis) for axis in self.reversed_axes])
        lacking = "".join(axis for axis in "TZYXCS" if axis not in self.axes)
        whole = stored.reshape(*stored.shape, *[1] * len(lacking))
        return whole.transpose([(self.axes + lacking).index(axis) for axis in f"T{order}CS"])

    def voxels(self) -> np.ndarray:
        """Maps the stored array. Call it anew for each slice, or the pages that were read would stay in memory."""
        if self.held is not None:
            return self.held
        with decoding():
            return np.memmap(self._raw_file(), self.dtype, "r", self.offset or 0, self.shape)

    def digest(self) -> bytes:
        digest = xxhash.xxh3_128(repr((self.shape, self.dtype, self.rescale)).encode())
        with decoding(), open(self._raw_file(), "rb") as file:
            file.seek(self.offset or 0)
            for block in _blocks(file, self):
                digest.update(block)
        return digest.digest()

    def _raw_file(self) -> str | Path:
        if self.state != _state_of(self.path):
            raise UnreadableError("has changed since it was opened")
        if self.offset is not None:
            return self.path
        key = repr((os.path.realpath(self.path), self.state))
        return Path(self.unpacked or cached_folder("stacks", key, self._unpack), _VOXELS_FILE)

    def unpacked_in(self, folder: Path) -> "Stack":
        """Keeps a file that is read only once out of the cache."""
        if self.offset is None and self.held is None:
            folder.mkdir()
            self._unpack(folder)
        return replace(self, unpacked=str(folder))

    def _unpack(self, folder: Path) -> None:
        with (folder / _VOXELS_FILE).open("wb") as copy:
            for block in self._unpacked_blocks():
                copy.write(block)

    def _unpacked_blocks(self) -> Iterator[bytes]:
        import tifffile

        with decoding():
            if self.is_nifti:
                with gzip.open(self.path) as packed:
                    packed.seek(nifti_header(self.path).get_data_offset())
                    yield from _blocks(packed, self)  # type: ignore[arg-type]
                return
            with tifffile.TiffFile(self.path) as file:
                yield from (page.asarray().astype(self.dtype).tobytes() for page in _pages_of(file)[2])


def _blocks(file: BinaryIO, stack: Stack) -> Iterator[bytes]:
    for left in range(math.prod(stack.shape) * np.dtype(stack.dtype).itemsize, 0, -_BYTES_AT_ONCE):
        if len(block := file.read(wanted := min(left, _BYTES_AT_ONCE))) < wanted:
            raise UnreadableError("is damaged or cut short (some of its voxels are missing)")
        yield block


def _state_of(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def may_be_stack(start: bytes) -> bool:
    """Goes by a file's first bytes."""
    return start.startswith((*TIFF_MARKS, _GZIP_MARK)) or _is_nifti(start)


def _is_nifti(start: bytes) -> bool:
    return any(start[place : place + 4] == mark for place, mark in _NIFTI_MARKS.items())


def open_stack(path: str, pages: Pages | None = None) -> Stack | None:
    """Reads a file's header. Gives None for an ordinary image. `pages` is data.pages."""
    try:
        with open(path, "rb") as file:
            start = file.read(348)
    except OSError:  # which is reported when the image is read
        return None
    if not may_be_stack(start):
        return None
    with decoding():
        stack = _tiff_stack(path, pages) if start.startswith(TIFF_MARKS) else _nifti_stack(path)
    if stack is None:
        return None
    if np.dtype(stack.dtype).kind not in "uif":
        raise UnreadableError(f"holds {np.dtype(stack.dtype)} values, which are not pixels; save it as plain numbers")
    check_size(stack.size_of("Y"), stack.size_of("X"))
    slices = math.prod(stack.size_of(axis) for axis in ("T", "Z", UNNAMED))
    if not 0 < slices <= MAX_SLICES or math.prod(stack.shape) * np.dtype(stack.dtype).itemsize > MAX_STACK_BYTES:
        raise TooLargeError(
            f"has the shape {stack.shape}, but a stack may have 1 to {MAX_SLICES:,} slices and "
            f"{MAX_STACK_BYTES >> 30} GiB; cut it into parts"
        )
    return replace(stack.named(PAGE_AXES[pages] if pages and not stack.is_nifti else UNNAMED), state=_state_of(path))


def _pages_of(file: Any) -> tuple[str, tuple[int, ...], list[Any]]:
    """Gives a TIFF's axes, shape and pages. Where pages were written one by one, tifffile sees a series in each."""
    first, *others = file.series
    if others and all(len(series.pages) == 1 and series.keyframe.hash == first.keyframe.hash for series in file.series):
        return UNNAMED + first.axes, (len(file.series), *first.shape), [series.keyframe for series in file.series]
    series = only_series(file)
    if any(page.parent is not file for page in series.pages):
        raise UnreadableError("is one of several files that make up a stack; save the stack as one file")
    return series.axes, series.shape, list(series.pages)


def _tiff_stack(path: str, pages: Pages | None) -> Stack | None:
    import tifffile

    with tifffile.TiffFile(path) as file:
        series = main_series(file)
        # Unless it is told otherwise, tifffile calls the first of three axes channels, if it is short.
        is_overruled = pages in ("depth", "time") and series.axes in ("CYX", "SYX")
        if _is_picture(series) and len(file.series) == 1 and not is_overruled:
            return None
        axes, shape, _ = _pages_of(file)
        if axes == series.axes and _is_picture(series) and not is_overruled:  # beside a preview
            return None
        axes = "?YX" if is_overruled else "".join(axis if axis in "TZYXCS" else UNNAMED for axis in axes)
        if len(set(axes)) < len(axes) or not {"X", "Y"} <= set(axes):
            raise UnreadableError(
                f"has the shape {shape}, and does not say what its axes are; "
                "save it as an ImageJ hyperstack or as OME-TIFF"
            )
        offset = series.dataoffset if shape == series.shape and series.dtype != bool else None
        dtype = np.dtype(np.uint8 if series.dtype == bool else series.dtype).newbyteorder(file.byteorder)
        sides, unit = sides_in_tags(file)
        return Stack(
            path, axes, shape, dtype.str, sides=sides, unit=unit, offset=offset, calls_pages_channels=is_overruled
        )


def _is_picture(series: Any) -> bool:
    try:
        channels_last(np.broadcast_to(0, series.shape), series.axes)
    except UnreadableError:
        return False
    return True


def is_packed(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == _GZIP_MARK


def nifti_header(path: str) -> Any:
    """Reads the header alone. nibabel's own loader goes by the file's name, which an upload doesn't have."""
    import nibabel

    with gzip.open(path) if is_packed(path) else open(path, "rb") as file:
        start = file.read(540)
    if not _is_nifti(start):
        raise UnreadableError("is compressed, but is not a NIfTI volume")
    kind = nibabel.Nifti2Header if start[4:8] == _NIFTI_MARKS[4] else nibabel.Nifti1Header
    header = kind(start[: kind.sizeof_hdr], check=False)
    header.set_data_offset(max(header.get_data_offset(), kind.single_vox_offset))
    return header


def _nifti_stack(path: str) -> Stack:
    import nibabel

    header = nifti_header(path)
    affine, (*space, fourth, fifth) = header.get_best_affine(), (*header.get_data_shape(), 1, 1, 1, 1)[:5]
    turns = nibabel.io_orientation(affine) if np.isfinite(affine).all() else np.full((3, 2), np.nan)
    if np.isnan(turns).any() or math.prod(header.get_data_shape()[5:]) > 1:
        raise UnreadableError("has a header whose axes can't be placed in space; export it again")
    axes = "".join("XYZ"[int(axis)] for axis in turns[:, 0])
    # NIfTI counts to the right, the front and the head. Pictures are drawn from the front or the head down.
    reversed_axes = "".join(axis for axis, way in zip(axes, turns[:, 1], strict=True) if (way < 0) == (axis == "X"))
    # The fourth axis is meant for time, but the Medical Decathlon keeps channels there.
    others = [(name, side) for name, side in (("C", fifth), ("T" if fifth > 1 else UNNAMED, fourth)) if side > 1]
    slope, intercept = header.get_slope_inter()
    return Stack(
        path,
        "".join(name for name, _ in others) + axes[::-1],  # its first index changes fastest
        tuple(map(int, (*(side for _, side in others), *space[::-1]))),
        header.get_data_dtype().str,
        reversed_axes,
        dict(zip(axes, nibabel.affines.voxel_sizes(affine).tolist(), strict=True)),
        _NIFTI_UNITS.get(header.get_xyzt_units()[0], "mm"),
        affine,
        (slope or 1.0, intercept or 0.0),
        None if is_packed(path) else header.get_data_offset(),
    )


def why_not_aligned(stack: Stack, other: Stack) -> str | None:
    """Says how a mask, or another channel, differs from an image. Axes that are only flipped or swapped do line up."""

    def shown(values: Any) -> str:
        return "x".join(f"{value:.4g}" for value in values)

    sizes, theirs = ([side.size_of(axis) for axis in "XYZT"] for side in (stack, other))
    if stack.is_nifti != other.is_nifti:
        return "only one of them is NIfTI, which states an orientation"
    if sizes != theirs:
        axes = 3 + (max(sizes[3], theirs[3]) > 1)
        return f"it has {shown(theirs[:axes])} voxels, and the image {shown(sizes[:axes])}"
    spacing, their_spacing = stack.spacing("XYZ"), other.spacing("XYZ")
    if spacing and their_spacing and not np.allclose(spacing, their_spacing, 0.01, 0):
        return f"its voxels are {shown(their_spacing)} mm, and the image's {shown(spacing)} mm"
    if stack.is_nifti and spacing and (gap := np.abs(stack.corners() - other.corners()).max()) > min(spacing) / 2:
        return f"it is shifted or turned against the image, by up to {gap:.3g} mm"
    return None
