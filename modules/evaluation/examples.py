"""One of Ingest's records, as evaluation reads it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tensorflow as tf

from maskline.modules.data.decoding.images import as_image
from maskline.modules.data.decoding.rasters import Raster, decode_raster
from maskline.modules.data.description import Description
from maskline.modules.data.labels.objects import classes_of
from maskline.modules.data.records import decode_mask, decode_raw_image
from maskline.modules.data.survey.samples import key_of


@dataclass(frozen=True)
class Example:
    content: bytes
    is_file: bool
    dtype: str
    mask_png: bytes
    file: str = ""
    group: str = ""
    picture: str = ""  # the digest of its pixels
    slices: tuple[str, ...] = ()

    @classmethod
    def parse(cls, record: bytes, data: Description) -> "Example":
        features = tf.train.Example.FromString(record).features.feature
        image, mask, file, group, digests = (
            features[name].bytes_list.value[0] for name in ("image", "mask", "file", "group", "digest")
        )
        slices = (name.decode() for name in features["slices"].bytes_list.value)
        telling = tuple(dict.fromkeys(name for name in slices if key_of(name) in data.slice_keys))
        is_file = bool(features["is_file"].int64_list.value[0])
        return cls(image, is_file, data.dtype, mask, file.decode(), group.decode(), digests[:32].decode(), telling)

    @cached_property
    def labels(self) -> np.ndarray:
        return decode_mask(self.mask_png)

    @cached_property
    def mask(self) -> np.ndarray:
        return classes_of(self.labels)

    def raster(self) -> Raster:
        if self.is_file:
            return as_image(decode_raster(self.content))
        return Raster(decode_raw_image(self.content, self.mask.shape[0], self.mask.shape[1], self.dtype))
