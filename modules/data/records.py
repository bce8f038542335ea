"""The canonical record of a pair: all that steps after Ingest know of it."""

import io
import zlib
from dataclasses import dataclass, replace

import imagecodecs
import numpy as np
from PIL import Image

from maskline.modules.config.data import UNLABELLED
from maskline.modules.data.decoding import nodata
from maskline.modules.data.decoding.images import conform
from maskline.modules.data.decoding.masks import RawMask
from maskline.modules.data.decoding.pair_facts import changed_file, read_pair
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE, UNKNOWN, ClassList, Labels
from maskline.modules.data.labels.objects import LabelledObjects, classes_of, objects_in, packed
from maskline.modules.data.limits import MAX_OBJECTS, MAX_RECORD_BYTES
from maskline.modules.data.problems import Problem
from maskline.modules.data.survey.samples import Sample, Survey, slices_of
from maskline.modules.errors import InputError

Record = dict[str, list[bytes] | list[int] | list[float]]

# `image` is a JPEG or PNG file where `is_file` is 1, and otherwise zlib over little-endian [H, W, C] values.
# `mask` is a PNG of labels, as in labels/objects.py, with a channel for each byte.
# `moments` is each channel's mean, and then each one's variance.
# The single numbers are all that StatisticsGen reads.
BYTES_FEATURES = ("image", "mask", "name", "file", "group", "digest")
INTEGER_FEATURES = ("height", "width", "is_file", "source")
FLOAT_FEATURES = ("foreground_share", "ignored_share", "brightness", "contrast")
KEPT_FEATURES = ("name", "file", "group", "digest", "source", "height", "width", "foreground_share")  # by Transform
_MEASURED_SIDE = 128  # of a larger image, every nth pixel gives the moments
_CHANGED_FIX = "Wait until nothing is writing to the data, and then run the command again."


@dataclass(frozen=True)
class RecordMaker:
    """What a worker needs of the survey to read any one pair."""

    description: Description
    labels: dict[int, Labels]
    class_list: ClassList

    @classmethod
    def of(cls, survey: Survey) -> "RecordMaker":
        assert survey.description is not None
        return cls(survey.description, survey.labels, survey.class_list)

    def read(self, sample: Sample) -> tuple[Raster, np.ndarray]:
        """Reads the image, and its [height, width] class indices. Refuses files that have changed since the survey."""
        return self._read(sample)[:2]

    def read_objects(self, sample: Sample) -> tuple[Raster, np.ndarray, LabelledObjects]:
        image, mask, raw = self._read(sample)
        objects = objects_in(raw, mask, self.description.background, self.labels[sample.pair.source].numbered)
        if (count := objects.numbers.max()) > MAX_OBJECTS:
            raise InputError(
                f"The mask of {sample.pair.image} has {count:,} objects, past the limit of {MAX_OBJECTS:,}.\n"
                "Cut the image and its mask into smaller tiles."
            )
        return image, mask, objects

    def read_labels(self, sample: Sample) -> tuple[Raster, np.ndarray]:
        """As `read`, but where objects are learned, they are packed with the classes."""
        if not self.description.has_objects:
            return self.read(sample)
        image, mask, objects = self.read_objects(sample)
        return image, packed(mask, objects.numbers)

    def _read(self, sample: Sample) -> tuple[Raster, np.ndarray, RawMask | None]:
        pair = sample.pair
        read = read_pair(pair)
        if isinstance(read, Problem):
            raise InputError(f"{read.file} changed while Maskline was reading the data. {read.finding}\n{_CHANGED_FIX}")
        image, mask = read
        if file := changed_file(pair, sample.facts, image, mask):
            raise InputError(f"{file} changed while Maskline was reading the data.\n{_CHANGED_FIX}")
        if mask is None:
            indices = np.full(
                image.pixels.shape[:2], IGNORE if sample.split == UNLABELLED else self.description.background, np.uint8
            )
        else:
            indices = self.labels[pair.source].apply(mask)
        if image.missing is not None:
            image, indices[image.missing] = replace(image, pixels=nodata.filled(image)), IGNORE
        if mask is None:
            return image, indices, None
        if indices.min() == UNKNOWN:
            raise InputError(
                f"The mask of {pair.image} has values that belong to no class.\n"
                "Export it again with one value for each class, or use --set data.blended_edges=nearest"
            )
        return image, self.class_list.lookup(pair.source).take(indices), mask

    def record_of(self, sample: Sample, image: Raster, labels: np.ndarray) -> Record:
        pair, description, mask = sample.pair, self.description, classes_of(labels)
        is_file = image.plain and image.pixels.shape[2] <= description.channels
        if is_file:
            content = image.content  # a second read of the file might give other bytes than those checked
        else:
            pixels = conform(image, description.channels, description.dtype)
            content = zlib.compress(pixels.astype(pixels.dtype.newbyteorder("<")).tobytes(), 1)
        if len(content) > MAX_RECORD_BYTES:
            raise InputError(
                f"{pair.image} is too large to train on: even compressed, it is past the limit of 2 GiB.\n"
                "Cut it and its mask into smaller tiles."
            )
        ignored = float(np.count_nonzero(mask == IGNORE) / mask.size)
        moments = _moments(image, description)  # each channel's mean, and then each one's variance
        return {
            "image": [content],
            "is_file": [int(is_file)],
            "mask": [encode_mask(labels)],
            "moments": moments,
            "brightness": [float(np.mean(moments[: description.channels]))],
            "contrast": [float(np.mean(moments[description.channels :]) ** 0.5)],
            "height": [mask.shape[0]],
            "width": [mask.shape[1]],
            "name": [_text(pair.name)],
            "file": [_text(pair.file_name(len(self.labels)))],
            "group": [_text(pair.unit(len(self.labels)))],
            "digest": [_text((sample.facts.image_digest + sample.facts.mask_digest).hex())],
            "source": [pair.source],
            "slices": [_text(item) for item in slices_of(pair, sample.facts)],
            "foreground_share": [float(np.count_nonzero(mask != description.background) / mask.size - ignored)],
            "ignored_share": [ignored],
        }


def _moments(image: Raster, description: Description) -> list[float]:
    rows, columns = (-(-side // _MEASURED_SIDE) for side in image.pixels.shape[:2])
    pixels = image.pixels[::rows, ::columns]
    if image.missing is not None:
        pixels = image.pixels[~image.missing][None]
        pixels = pixels[:, :: -(-pixels.shape[1] // _MEASURED_SIDE**2)]
    sample = conform(replace(image, pixels=pixels, missing=None), description.channels, description.dtype)
    planes = np.array(sample.reshape(-1, description.channels).T, np.float64, order="C")
    return [*planes.mean(axis=1).tolist(), *planes.var(axis=1).tolist()]


def _text(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def encode_mask(mask: np.ndarray) -> bytes:
    """Writes a mask as a PNG. Masks are long runs, so PNG's filters and zlib's search would only cost time."""
    if mask.dtype == np.int32:
        mask = np.ascontiguousarray(mask, "<i4")[..., None].view(np.uint8)
    options = {"strategy": imagecodecs.PNG.STRATEGY.RLE, "filter": imagecodecs.PNG.FILTER.NONE}
    return imagecodecs.png_encode(np.ascontiguousarray(mask), 1, **options)


def decode_mask(png: bytes) -> np.ndarray:
    mask = np.asarray(Image.open(io.BytesIO(png)))
    return mask if mask.ndim == 2 else mask.view("<i4")[..., 0]


def decode_raw_image(content: bytes, height: int, width: int, dtype: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(content), np.dtype(dtype).newbyteorder("<")).reshape(height, width, -1)
