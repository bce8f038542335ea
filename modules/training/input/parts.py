"""Lists the records as parts, picks the good ones that training must not see, and loads chosen ones."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from maskline.modules.files import digest
from maskline.modules.preprocessing.geometry import Size
from maskline.modules.training.input.records import Records, key_of
from maskline.modules.training.job import Job

_PIXELS_AT_ONCE = 1e8


class Part(NamedTuple):
    """What a record says of its image, apart from the pixels."""

    key: str  # its source and its name
    file: str
    group: str
    size: Size  # of the original
    is_clean: bool
    picture: str = ""  # the digest of its pixels


def parts_in(files: Sequence[str]) -> list[Part]:
    """Lists the records, in an order that mixes the groups and depends only on their names."""
    parts = []
    for record in tf.data.TFRecordDataset(tf.constant(files, tf.string), "GZIP").as_numpy_iterator():
        fields = tf.train.Example.FromString(record).features.feature
        name, file, group, digests = (fields[key].bytes_list.value[0] for key in ("name", "file", "group", "digest"))
        source, height, width = (fields[key].int64_list.value[0] for key in ("source", "height", "width"))
        is_clean, picture = fields["foreground_share"].float_list.value[0] < 1e-12, digests[:32].decode()
        parts.append(Part(key_of(source, name), file.decode(), group.decode(), (height, width), is_clean, picture))
    # Without its source's name, so that renaming a folder changes nothing.
    firsts = {part.group: part.key for part in sorted(parts, reverse=True)}
    return sorted(parts, key=lambda part: (digest(firsts[part.group]), part))


def parts_to_hold_back(parts: Sequence[Part], count: int, learned: Container[str] = ()) -> list[Part]:
    """Picks about `count` good parts, the first ones first: whole groups, and then any that share one with a defect.

    `learned` are pictures that the starting weights know. No part of their groups can show what new parts will score.
    """
    known = {part.group for part in parts if part.picture in learned}
    mixed = {part.group for part in parts if not part.is_clean}
    good = [part for part in parts if part.is_clean and part.group not in known]
    groups = set([part.group for part in good if part.group not in mixed][:count])
    whole = [part for part in good if part.group in groups]
    return whole + [part for part in good if part.group in mixed][: max(0, count - len(whole))]


def pairs_of(job: Job, parts: Sequence[Part]) -> Iterator[tuple[Part, np.ndarray, np.ndarray]]:
    """Gives each part's image and mask at the working size, in this order. Only some are in memory at a time."""
    step = max(1, int(_PIXELS_AT_ONCE / math.prod(job.description.median_size)))
    for some in (parts[start : start + step] for start in range(0, len(parts), step)):
        records = Records(job, job.train_files + job.validation_files, False, only=[part.key for part in some])
        for part in some:
            image, mask = records.load({"index": tf.constant(records.keys.index(part.key))})
            yield part, image.numpy(), mask.numpy()
