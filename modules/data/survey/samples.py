"""What a check has found in a data set: its usable pairs, classes, splits, slices and problems."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from maskline.modules.config.data import Split
from maskline.modules.data.decoding.pair_facts import PIXELS, Facts
from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE, ClassList, Labels
from maskline.modules.data.pairing.pairs import Discovery, Pair
from maskline.modules.data.problems import Problem, describe_kinds, summarise
from maskline.modules.data.survey.duplicates import Sketch
from maskline.modules.data.survey.splits import families_of
from maskline.modules.errors import InputError

_MOST_VALUES = 100  # a column with more is an id or a time, and its slices would be single images


@dataclass(slots=True)
class Sample:
    pair: Pair
    facts: Facts
    split: Split | Literal["unlabelled"] = "train"

    @property
    def sketch(self) -> Sketch:
        return Sketch(self.facts.thumbnail, self.facts.outline)


@dataclass
class Survey:
    layouts: list[str]
    samples: list[Sample] = field(default_factory=list)  # the pairs that a run would use
    set_aside: list[Sample] = field(default_factory=list)  # sound pairs that no split takes
    unlabelled: list[Sample] = field(default_factory=list)  # that a teacher may label
    earlier_pictures: dict[bytes, frozenset[bytes]] = field(default_factory=dict)  # of earlier runs, by near-duplicate
    description: Description | None = None  # None if no pair could be read
    labels: dict[int, Labels] = field(default_factory=dict)  # by source
    class_list: ClassList = field(default_factory=ClassList)
    splits_given: bool = False
    borrowed: list[str] = field(default_factory=list)
    model_labelled: list[str] = field(default_factory=list)  # pairs whose masks are still as a model suggested them
    inferences: list[str] = field(default_factory=list)
    split_inferences: list[str] = field(default_factory=list)  # those of them that are about the splits
    problems: list[Problem] = field(default_factory=list)
    # For the ledger, by source. Only `check` fills them.
    roots: list[Path] = field(default_factory=list)
    discoveries: list[Discovery] = field(default_factory=list)

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    @property
    def warnings(self) -> list[str]:
        return describe_kinds([problem for problem in self.problems if problem.severity == "warning"], most=3)

    def class_indices(self, sample: Sample) -> np.ndarray:
        """Gives the class of each row of the sample's tally."""
        labels = self.labels[sample.pair.source]
        return self.class_list.lookup(sample.pair.source)[labels.indices_of(sample.facts.codes(labels.by_index))]

    def class_pixels(self, sample: Sample) -> np.ndarray:  # -> [classes]
        facts = sample.facts
        pixels = np.bincount(self.class_indices(sample), facts.tally[:, PIXELS], IGNORE + 1).astype(np.int64)
        pixels[self.class_list.background] += 0 if sample.pair.mask else facts.height * facts.width - facts.missing
        return pixels[: len(self.class_list.infos)]

    def classes_in(self, sample: Sample) -> frozenset[int]:
        found = frozenset(self.class_indices(sample).tolist()) - {IGNORE}
        return found if sample.pair.mask else frozenset([self.class_list.background])

    def is_clean(self, sample: Sample) -> bool:
        return self.classes_in(sample) == {self.class_list.background}

    @property
    def scorable(self) -> list[Sample]:
        """The samples, and the slices beside a stack's test block, which no split takes."""
        cuts = ((sample, sample.pair.in_volume) for sample in self.set_aside)
        return [*self.samples, *(sample for sample, cut in cuts if cut and cut.block is not None)]

    def unseen(self, seen: frozenset[str]) -> list[Sample]:
        """Gives the samples that share no picture, near-duplicate or group with these pictures, given in hex."""
        samples = [*self.samples, *self.set_aside]
        pictures = [sample.facts.image_digest for sample in samples]
        is_seen = [any(known.hex() in seen for known in self.earlier_pictures.get(p, (p,))) for p in pictures]
        families = families_of([sample.pair for sample in samples], pictures)
        places = sorted(at for family in families if not any(is_seen[at] for at in family) for at in family)
        scorable = set(map(id, self.scorable))
        return [samples[at] for at in places if id(samples[at]) in scorable]

    def require_sound(self) -> Description:
        if self.errors or self.description is None:
            raise InputError(summarise(self.errors))
        return self.description


def slices_of(pair: Pair, facts: Facts) -> list[str]:
    longest = max(256, 1 << (max(facts.height, facts.width) - 1).bit_length())
    size = f"{longest // 2 + 1 if longest > 256 else 1}-{longest}"
    return [item.encode("utf-8", "backslashreplace").decode() for item in (*pair.slices, f"image_size={size}")]


def key_of(name: str) -> str:
    return name.partition("=")[0]


def telling_keys(slices: Iterable[list[str]]) -> tuple[str, ...]:
    """Finds the keys that divide these images into parts. It takes each image's slices."""
    by_image = list(slices)
    values: dict[str, dict[str, int]] = {}
    for name in (name for names in by_image for name in set(names)):
        counts = values.setdefault(key_of(name), {})
        counts[name] = counts.get(name, 0) + 1
    dividing = {key: counts for key, counts in values.items() if min(counts.values()) < len(by_image)}
    return tuple(sorted(key for key, counts in dividing.items() if len(counts) <= _MOST_VALUES))
