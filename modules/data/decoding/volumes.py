"""A volume's slices as a model takes them: each with its neighbours as channels, at one spacing and in one range."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xxhash
from PIL import Image

from maskline.modules.data.decoding.images import as_image
from maskline.modules.data.decoding.masks import Annotation, RawMask, as_mask
from maskline.modules.data.decoding.rasters import Raster, UnreadableError
from maskline.modules.data.decoding.stacks import Stack
from maskline.modules.data.description import Slicing

LEVELS_A_DEVIATION = 1000  # normalised values are kept in 16 bits, which halves the records
_SAMPLED_SLICES, _SAMPLED_SIDE = 32, 256
_SAME_SPACING, _MOST_RESAMPLED = 1.1, 4  # ratios


@dataclass(frozen=True)
class Volume:
    """One time point of a stack."""

    stacks: tuple[Stack, ...]  # several if each channel has a file of its own
    time: int = 0
    axis: str = "Z"  # across which it is cut

    @property
    def order(self) -> str:
        return self.axis + "ZYX".replace(self.axis, "")

    @property
    def shape(self) -> tuple[int, ...]:  # depth, height, width
        return tuple(map(self.stacks[0].size_of, self.order))

    @property
    def channels(self) -> int:
        return sum(stack.channels for stack in self.stacks)

    @property
    def spacing(self) -> tuple[float, ...] | None:
        return self.stacks[0].spacing(self.order)

    def stored(self, indices: list[int]) -> np.ndarray:  # -> [slices, height, width, channels]
        """Reads slices, with the values that the file means."""
        parts = []
        for stack in self.stacks:
            values = stack.arranged(stack.voxels(), self.order)[self.time][indices]
            values = np.array(values.reshape(*values.shape[:3], -1), values.dtype.newbyteorder("="))
            slope, intercept = stack.rescale
            parts.append(values if stack.rescale == (1, 0) else (values * slope + intercept).astype(np.float32))
        return np.concatenate(parts, axis=3)

    def sample(self) -> np.ndarray:  # -> [voxels, channels]
        depth, *size = self.shape
        step = -(-max(size) // _SAMPLED_SIDE)
        indices = np.unique(np.linspace(0, depth - 1, _SAMPLED_SLICES).round().astype(int)).tolist()
        parts = [self.stored([at])[0, ::step, ::step].reshape(-1, self.channels).astype(np.float32) for at in indices]
        return as_image(Raster(np.concatenate(parts)[None])).pixels[0]

    @cached_property
    def moments(self) -> np.ndarray:  # [3, channels]
        """Each channel's mean, deviation and least value. The first two leave out zeros, which pad many scans."""
        planes = [(plane[plane != 0] if plane.any() else plane, plane.min()) for plane in self.sample().T]
        return np.array([(kept.mean(dtype=float), kept.std(dtype=float) or 1, least) for kept, least in planes]).T

    def zoom(self, slicing: Slicing) -> np.ndarray:  # -> [3]
        """Gives by how much each axis is enlarged, to reach the spacing that the model works at."""
        if not (self.spacing and slicing.spacing):
            return np.ones(3)
        zoom = np.divide(self.spacing, slicing.spacing)
        if np.abs(np.log(zoom[1:])).max() > np.log(_MOST_RESAMPLED):
            ours, usual = ("x".join(f"{side:.3g}" for side in sides) for sides in (self.spacing, slicing.spacing))
            raise UnreadableError(
                f"has voxels of {ours} mm, which is too far from the usual {usual} mm; check the unit in its header"
            )
        return np.where(np.abs(np.log(zoom)) > np.log(_SAME_SPACING), zoom, 1)

    def image(self, index: int, slicing: Slicing) -> Raster:
        """Gives a slice's own channels, and then those of each neighbour. The first and last slices are repeated."""
        zoom, (depth, *size) = self.zoom(slicing), self.shape
        places = np.clip(index + np.array(slicing.offsets) / zoom[0], 0, depth - 1)
        slices = self.stored(np.floor(places).astype(int).tolist())
        dtype = slices.dtype if slicing.values == "stored" else np.dtype(np.int16)
        if (shares := (places % 1).astype(np.float32)[:, None, None, None]).any():
            slices = (1 - shares) * slices + shares * self.stored(np.ceil(places).astype(int).tolist())
        if slicing.values == "normalised":
            mean, deviation, _ = self.moments.astype(np.float32)
            slices = (slices - mean) * (LEVELS_A_DEVIATION / deviation)
        has_alpha = slicing.is_plain and self.stacks[0].size_of("S") in (2, 4)
        pixels = as_image(Raster(np.concatenate(list(slices), axis=2))).pixels
        if (zoom[1:] != 1).any():
            height, width = np.maximum(np.rint(size * zoom[1:]), 1).astype(int).tolist()
            planes = (Image.fromarray(plane) for plane in pixels.astype(np.float32).transpose(2, 0, 1))
            pixels = np.dstack(
                [np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR)) for plane in planes]
            )
        if pixels.dtype != dtype and dtype.kind != "f":
            pixels = np.clip(np.rint(pixels.astype(np.float32)), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        return as_image(Raster(pixels, alpha=has_alpha))

    def number_of(self, index: int) -> int:
        """Gives a slice's number in its file, from 1."""
        return self.shape[0] - index if self.axis in self.stacks[0].reversed_axes else index + 1


@dataclass(frozen=True, slots=True)
class VolumeSlice:
    """The image of a pair that is cut from a volume."""

    volume: Volume
    index: int
    slicing: Slicing
    stack_name: str  # the file's path inside its source
    stack_digest: bytes
    block: int | None = None  # where there are too few stacks to split by, they are cut into blocks

    @property
    def place(self) -> int:
        """Where it lies along the depth, or else in time."""
        return self.index if self.volume.shape[0] > 1 else self.volume.time

    @property
    def digest(self) -> bytes:
        """Stands for the picture. Its pixels can't: blank slices of different volumes are not copies."""
        return xxhash.xxh3_128_digest(
            self.stack_digest + repr((self.volume.time, self.volume.axis, self.index)).encode()
        )

    def read(self) -> Raster:
        return self.volume.image(self.index, self.slicing)


@dataclass(frozen=True, slots=True)
class MaskSlice(Annotation):
    path: str
    volume: Volume
    index: int
    stack_digest: bytes = b""

    def read(self, height: int, width: int) -> RawMask:
        mask = as_mask(Raster(self.volume.stored([self.index])[0], rgb="S" in self.volume.stacks[0].axes))
        rows, columns = (
            ((np.arange(wanted) + 0.5) * have / wanted).astype(int)
            for have, wanted in zip(mask.values.shape, (height, width), strict=True)
        )
        return mask if mask.values.shape == (height, width) else replace(mask, values=mask.values[rows][:, columns])

    def count(self) -> int:
        return int(self.index == self.volume.time == 0)
