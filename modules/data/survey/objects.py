"""What a set holds in objects: how many, how large, and whether all its masks tell them apart."""

from dataclasses import dataclass

import numpy as np

from maskline.modules.data.decoding.masks import MaskFile
from maskline.modules.data.decoding.pair_facts import read_pair
from maskline.modules.data.labels.mapping import Labels
from maskline.modules.data.labels.objects import owners_of
from maskline.modules.data.problems import Problem, Question
from maskline.modules.data.records import RecordMaker
from maskline.modules.data.statistics import diameters_of
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.environment import in_threads, usable_cores
from maskline.modules.wording import counted, listed

_OPENED, _COUNTED = 50, 8  # masks: to see whether they are of classes, and which class is the objects


@dataclass(frozen=True)
class ObjectCensus:
    count: int
    by_class: dict[str, int]
    in_an_image: tuple[int, int, int]  # the fewest, the median and the most
    diameters: tuple[float, float, float]  # in pixels: the smallest, the median and the largest
    covered: int  # that lie partly under another

    def __str__(self) -> str:
        classes = f" ({', '.join(f'{name} {count:,}' for name, count in self.by_class.items())})"
        lines = [
            f"Objects: {self.count:,}{classes * (len(self.by_class) > 1)}. "
            + "An image has from {0:,} to {2:,}, and typically {1:,}.".format(*self.in_an_image),
            "They are from {0:g} to {2:g} pixels across, and typically {1:g}.".format(*self.diameters),
        ]
        if self.covered:
            lines.append(f"Partly covered by another: {counted(self.covered, 'object')}. Each keeps what can be seen.")
        return "\n".join(lines)


def census_of(survey: Survey) -> ObjectCensus:
    """Reads every pair again, since only now is it known what the masks' values mean."""
    maker = RecordMaker.of(survey)

    def measured(sample: Sample) -> tuple[np.ndarray, np.ndarray, int]:
        _, mask, objects = maker.read_objects(sample)
        return objects.areas, owners_of(objects.numbers, mask)[1:], objects.covered

    areas, classes, covered = zip(*in_threads(measured, survey.samples, min(usable_cores(), 4)), strict=True)
    data, diameters = maker.description, diameters_of(np.concatenate(areas))
    by_class = np.bincount(np.concatenate(classes), minlength=len(data.classes)).tolist()
    fewest, typical, most = np.quantile(list(map(len, areas)), (0, 0.5, 1)).round().astype(int).tolist()
    smallest, median, largest = np.quantile(diameters if len(diameters) else [0], (0, 0.5, 1)).round().tolist()
    named = {name: count for name, count in zip(data.class_names, by_class, strict=True) if count}
    return ObjectCensus(len(diameters), named, (fewest, typical, most), (smallest, median, largest), sum(covered))


def is_inside_out(samples: list[Sample], labels: Labels) -> bool:
    """Says whether the background of two-class masks falls into far more regions than their foreground does.

    Then it is the objects, however much of the image it fills, as cells between their membranes do.
    """
    from skimage import measure

    if len(labels.classes) != 2 or labels.numbered or labels.classes[labels.background].named:
        return False
    regions = np.zeros(2)
    for sample in [sample for sample in samples if len(sample.facts.tally) > 1][:_COUNTED]:
        read = read_pair(sample.pair)
        if not isinstance(read, Problem) and read[1]:
            indices = labels.apply(read[1])
            regions += [measure.label(indices == index).max() for index in range(2)]
    return bool(regions[labels.background] > 3 * regions[1 - labels.background])


def about_mixed_masks(survey: Survey) -> Question | None:
    """Gives a question, if some masks of a set that numbers its objects show only classes."""
    maker = RecordMaker.of(survey)
    doubtful = [
        sample
        for sample in survey.samples
        if isinstance(sample.pair.mask, MaskFile) and len(sample.facts.tally) > 1 and not sample.facts.blobs
    ]
    doubtful.sort(key=lambda sample: bool(sample.facts.objects))  # 0 and 1 may well be one object
    files = [sample.pair.name for sample in doubtful[:_OPENED] if maker.read_objects(sample)[2].are_regions]
    if not files:
        return None
    return Question(
        f"Some masks number their objects, but others give one value to several regions: those of {listed(files, 3)}. "
        "Objects that touch are one there, and would teach the model to join them. It is best to number those too.",
        {
            "If no objects touch in those masks": "data.objects=true",
            "To learn only where objects are, and not keep them apart": "data.objects=false",
        },
    )
