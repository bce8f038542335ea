"""The labelled images that an export is calibrated and checked on: a run's own records, or a data set."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.description import Description
from maskline.modules.data.records import Encoder
from maskline.modules.data.slices import slices_of
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.events import Listener, with_progress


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
    read: Callable[[str, Container[int]], Iterator[Labelled]]  # the pairs at these places in a split

    def spread(self, split: str, task: str, listener: Listener, most: int | None = None) -> Iterator[Labelled]:
        """Evenly over the split, whose files are often sorted by kind."""
        size = self.description.splits.get(split, 0)
        count = min(size, most or size)
        return with_progress(self.read(split, {at * size // count for at in range(count)}), task, count, listener)

    @classmethod
    def of_survey(cls, survey: Survey, chosen: Sequence[Sample]) -> "LabelledData":
        encoder = Encoder.of(survey)
        sizes = {split: sum(sample.split == split for sample in chosen) for split in encoder.description.splits}

        def read(split: str, places: Container[int]) -> Iterator[Labelled]:
            samples = (sample for sample in chosen if sample.split == split)
            for sample in (own for at, own in enumerate(samples) if at in places):
                file = sample.pair.file_name(len(encoder.labels))
                slices = tuple(slices_of(sample.pair, sample.facts))
                yield Labelled(*encoder.read(sample), file, sample.pair.unit(len(encoder.labels)), slices)

        return cls(encoder.description.model_copy(update={"splits": sizes}), read)

    @classmethod
    def of_records(cls, folder: Path, description: Description) -> "LabelledData":
        """`folder` is Ingest's output."""

        def read(split: str, places: Container[int]) -> Iterator[Labelled]:
            import tensorflow as tf

            from maskline.modules.cache import plain_path
            from maskline.modules.evaluation.examples import Example

            files = sorted(str(file) for file in plain_path(folder).glob(f"Split-{split}/*"))
            records = tf.data.TFRecordDataset(files, "GZIP").as_numpy_iterator()
            for record in (own for at, own in enumerate(records) if at in places):
                own = Example.parse(record, description)
                yield Labelled(own.raster(), own.mask, own.file, own.group, own.slices)

        return cls(description, read)
