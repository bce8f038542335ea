"""The labelled images that an export is calibrated and checked on: a run's own records, or a data set."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskline.modules.data.description import Description
from maskline.modules.data.rasters import Raster
from maskline.modules.data.records import Encoder
from maskline.modules.data.slices import slices_of
from maskline.modules.data.survey import Survey


@dataclass(frozen=True)
class Labelled:
    image: Raster
    mask: np.ndarray
    file: str
    group: str
    slices: tuple[str, ...]


@dataclass(frozen=True)
class LabelledData:
    description: Description
    read: Callable[[str, int], Iterator[Labelled]]  # every nth pair of a split

    def spread(self, split: str, most: int) -> Iterator[Labelled]:
        """Evenly over the split, whose files are often sorted by kind."""
        return self.read(split, max(1, -(-self.description.splits.get(split, 0) // most)))

    @classmethod
    def of_survey(cls, survey: Survey) -> "LabelledData":
        encoder = Encoder.of(survey)

        def read(split: str, step: int) -> Iterator[Labelled]:
            for sample in [own for own in survey.samples if own.split == split][::step]:
                file = sample.pair.file_name(len(encoder.labels))
                slices = tuple(slices_of(sample.pair, sample.facts))
                yield Labelled(*encoder.read(sample), file, sample.pair.group or file, slices)

        return cls(encoder.description, read)

    @classmethod
    def of_records(cls, folder: Path, description: Description) -> "LabelledData":
        """`folder` is Ingest's output."""

        def read(split: str, step: int) -> Iterator[Labelled]:
            import tensorflow as tf

            from maskline.modules.cache import plain_path
            from maskline.modules.evaluation.examples import Example

            files = sorted(str(file) for file in plain_path(folder).glob(f"Split-{split}/*"))
            for record in itertools.islice(tf.data.TFRecordDataset(files, "GZIP").as_numpy_iterator(), 0, None, step):
                own = Example.parse(record, description)
                yield Labelled(own.raster(), own.mask, own.file, own.group, own.slices)

        return cls(description, read)
