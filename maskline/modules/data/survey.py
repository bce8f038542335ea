"""From the facts of every pair to the facts of the set: classes, pixel format, splits and problems."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from maskline.modules.config.data import SPLITS, DataConfig, Split
from maskline.modules.data import codes
from maskline.modules.data.class_list import ClassList
from maskline.modules.data.description import Description, SkippedPair
from maskline.modules.data.discovery import FoundSource
from maskline.modules.data.duplicates import near_duplicates
from maskline.modules.data.facts import PIXELS, Facts
from maskline.modules.data.images import DEPTH_NAMES, convertible
from maskline.modules.data.label_rules import Reading, read_labels
from maskline.modules.data.labels import IGNORE, UNKNOWN, Labels
from maskline.modules.data.pairs import ClassTable, Pair
from maskline.modules.data.problems import SKIP_FIX, Problem, set_problem, summarise
from maskline.modules.data.slices import slices_of, telling_keys
from maskline.modules.data.splits import assign_splits
from maskline.modules.errors import InputError

_STRAY_PIXELS = 1e-5  # of all


@dataclass(slots=True)
class Sample:
    pair: Pair
    facts: Facts
    split: Split = "train"


@dataclass
class Survey:
    layouts: list[str]
    samples: list[Sample] = field(default_factory=list)  # the pairs that a run would use
    description: Description | None = None  # None if no pair could be read
    labels: dict[int, Labels] = field(default_factory=dict)  # by source
    class_list: ClassList = field(default_factory=ClassList)
    splits_given: bool = False
    borrowed: list[str] = field(default_factory=list)
    inferences: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    def class_indices(self, sample: Sample) -> np.ndarray:
        """The class of each row of the sample's tally."""
        labels = self.labels[sample.pair.source]
        return self.class_list.lookup(sample.pair.source)[labels.indices_of(sample.facts.codes(labels.by_index))]

    def require_sound(self) -> Description:
        if self.errors or self.description is None:
            raise InputError(summarise(self.errors))
        return self.description


def conclude(
    sources: list[FoundSource],
    findings: list[Facts | Problem],
    config: DataConfig,
    tested: frozenset[bytes] = frozenset(),
    training: bool = True,
) -> Survey:
    """`findings` has one item for each pair of each source. Without `training`, splits may be empty."""
    survey = Survey([source.layout for source in sources])
    for source in sources:
        survey.inferences += source.found.inferences
        survey.problems += source.found.problems
    pairs = (pair for source in sources for pair in source.found.pairs)
    for pair, finding in zip(pairs, findings, strict=True):
        if isinstance(finding, Problem):
            survey.problems.append(finding)
        else:
            survey.samples.append(Sample(pair, finding))
    place = sources[0].settings.path

    if survey.samples:
        channels, dtype = _settle_pixel_format(survey)
        _settle_labels(survey, sources, config)
    skipped = _skip_bad_pairs(survey) if config.on_error == "skip" else []
    if not survey.samples:
        lack = f"{place} has no usable pair."
        survey.problems.append(set_problem("no usable pairs", place, lack, "Mend the other problems."))
        return survey

    _settle_splits(survey, config, tested, training)
    survey.description = _describe(survey, sources, channels, dtype, skipped)
    if training:
        survey.problems += _unfit_for_training(survey.description, place)
    survey.inferences = list(dict.fromkeys(survey.inferences))
    return survey


def _reject(survey: Survey, problems: list[Problem | None]) -> None:
    """Takes a problem or None for each sample, and drops the samples that have one."""
    survey.problems += filter(None, problems)
    survey.samples = [sample for sample, problem in zip(survey.samples, problems, strict=True) if not problem]


def _settle_pixel_format(survey: Survey) -> tuple[int, str]:
    facts = [sample.facts for sample in survey.samples]
    dtype = Counter(item.dtype for item in facts).most_common(1)[0][0]
    usual = Counter(item.needed_channels for item in facts).most_common(1)[0][0]
    channels = usual
    # Transparency in only some files is packaging. In all of them, it may be a band such as infrared.
    if usual in (1, 3) or any(not item.alpha and item.channels == usual - 1 for item in facts if usual in (2, 4)):
        ordinary = [item.channels - item.alpha for item in facts]
        if Counter(ordinary).most_common(1)[0][0] in (1, 3):
            channels = 3 if 3 in ordinary else 1
    if converted := sum(
        item.channels != channels and convertible(item.channels, item.alpha, channels) for item in facts
    ):
        survey.inferences.append(f"{converted} images are converted to {'RGB' if channels == 3 else 'grey'}.")
    if turned := sum(item.turned for item in facts):
        survey.inferences.append(f"{turned} images are turned upright by their EXIF orientation.")

    def problem(sample: Sample) -> Problem | None:
        own, file = sample.facts, sample.pair.image
        if own.dtype != dtype:
            finding = f"{file} is {DEPTH_NAMES[own.dtype]}, but most images are {DEPTH_NAMES[dtype]}."
        elif not convertible(own.channels, own.alpha, channels):
            finding = f"{file} has {own.channels} channels, but most images have {channels}."
        else:
            return None
        return Problem("image unlike the others", file, finding, f"Export it as the others are, {SKIP_FIX}")

    _reject(survey, [problem(sample) for sample in survey.samples])
    return channels, dtype


def _settle_labels(survey: Survey, sources: list[FoundSource], config: DataConfig) -> None:
    # Sources with the same table, or with none, are read together, as one may lack a class.
    alike: dict[tuple | None, list[int]] = {}
    for index, source in enumerate(sources):
        table = source.found.table
        alike.setdefault((table.entries, table.binary) if table else None, []).append(index)
    readings: dict[int, Reading] = {}
    for indices in alike.values():
        first = sources[indices[0]]
        facts = [sample.facts for sample in survey.samples if sample.pair.source in indices]
        if not facts:
            continue
        reading = read_labels(facts, first.found.table, config)
        survey.inferences += [item.note for item in facts if item.note] + reading.inferences
        for finding, fix in reading.questions:
            survey.problems.append(set_problem("masks with two readings", first.settings.path, finding, fix))
        readings |= dict.fromkeys(indices, reading)
    survey.labels = {index: reading.labels for index, reading in readings.items()}
    survey.class_list = ClassList.merging(survey.labels)
    tables = [source.found.table for source in sources]
    _reject(
        survey,
        [_label_problem(s, survey.labels[s.pair.source], tables[s.pair.source]) for s in survey.samples],
    )


def _label_problem(sample: Sample, labels: Labels, table: ClassTable | None) -> Problem | None:
    found = sample.facts.codes(labels.by_index)
    unknown = labels.indices_of(found) == UNKNOWN
    if sample.pair.mask is None or not unknown.any():
        return None
    file, pixels = sample.pair.mask.path, int(sample.facts.tally[unknown, PIXELS].sum())
    if labels.blended:
        return Problem(
            "blended edges",
            file,
            f"{file} has {pixels:,} pixels whose values lie between the classes.",
            "To give each the nearest class, use --set data.blended_edges=nearest\n"
            "To leave those pixels out, use --set data.blended_edges=ignore",
        )
    strangers = [code for code, flagged in zip(found, unknown, strict=True) if flagged]
    return Problem(
        "label outside the classes",
        file,
        f"{file} has the value {codes.show_some(strangers)} on {pixels:,} pixels, which is not one of the "
        f"classes ({codes.show_some([item.codes[0] for item in labels.classes])}).",
        f"Add it to {f'{table.origin} or ' if table else ''}data.classes, ignore it with data.ignore_value, {SKIP_FIX}",
    )


def _skip_bad_pairs(survey: Survey) -> list[SkippedPair]:
    skipped = []
    for index, problem in enumerate(survey.problems):
        if problem.severity == "error" and problem.skippable:
            skipped.append(SkippedPair(file=problem.file, reason=problem.finding))
            survey.problems[index] = replace(problem, severity="warning", fix="Left out, as data.on_error is skip.")
    return skipped


def _settle_splits(survey: Survey, config: DataConfig, tested: frozenset[bytes], training: bool) -> None:
    samples = survey.samples
    assignment = assign_splits([s.pair for s in samples], [s.facts.image_digest for s in samples], config, tested)
    survey.samples = [
        Sample(s.pair, s.facts, split) for s, split in zip(samples, assignment.splits, strict=True) if split
    ]
    survey.splits_given, survey.borrowed = assignment.given, assignment.borrowed
    survey.inferences += assignment.inferences
    if training:
        survey.problems += assignment.problems + _look_alikes(survey.samples)


def _look_alikes(samples: list[Sample]) -> list[Problem]:
    """Only of `test` pictures: it is their scores that a release rests on."""
    tests, others = ([s for s in samples if (s.split == "test") == wanted] for wanted in (True, False))
    fix = (
        "If they show one scene or part, the test scores will flatter. Keep each scene in one split with a\n"
        "manifest's `group` column, or by its name, such as --set 'data.group_pattern=(.+)_frame'"
    )
    problems = []
    for one, other in near_duplicates(*([s.facts.thumbnail for s in side] for side in (tests, others))):
        file, twin = tests[one].pair.image, others[other]
        finding = f"{file} (test) is a near-duplicate of {twin.pair.image} ({twin.split})."
        problems.append(Problem("near-duplicates across splits", file, finding, fix, "warning"))
    return problems


def _describe(
    survey: Survey, sources: list[FoundSource], channels: int, dtype: str, skipped: list[SkippedPair]
) -> Description:
    classes = survey.class_list
    weights = [source.settings.weight for source in sources]
    pixels = {split: np.zeros(IGNORE + 1, np.int64) for split in SPLITS}
    digests = []
    for sample in survey.samples:
        pair, facts, labels = sample.pair, sample.facts, survey.labels[sample.pair.source]
        indices = survey.class_indices(sample)
        np.add.at(pixels[sample.split], indices, facts.tally[:, PIXELS])
        # What a tally leaves out: an absent mask, or the rarest of a noisy mask's values.
        rest = facts.height * facts.width - facts.tally[:, PIXELS].sum()
        pixels[sample.split][IGNORE if labels.others == "ignore" and pair.mask else classes.background] += rest
        # The source's own name is left out, so that moving or renaming the data changes nothing.
        about = ascii((pair.name, pair.source, pair.group, pair.slices[1:], sample.split, labels.others))
        digests.append(
            hashlib.sha256(about.encode() + facts.image_digest + facts.mask_digest + indices.tobytes()).digest()
        )
    settings = ascii((classes.infos, classes.background, channels, dtype, weights)).encode()
    sizes = sorted(((s.facts.height, s.facts.width) for s in survey.samples), key=lambda size: size[0] * size[1])
    height, width = np.median(sizes, axis=0).astype(int).tolist()
    return Description(
        digest=hashlib.sha256(settings + b"".join(sorted(digests))).hexdigest(),
        classes=classes.infos,
        background=classes.background,
        ignored_values=classes.ignored_values,
        class_pixels={split: tuple(pixels[split][: len(classes.infos)].tolist()) for split in SPLITS},
        ignored_pixels=sum(int(counts[IGNORE]) for counts in pixels.values()),
        splits={split: sum(sample.split == split for sample in survey.samples) for split in SPLITS},
        channels=channels,
        dtype=dtype,
        median_size=(height, width),
        smallest_size=sizes[0],
        largest_size=sizes[-1],
        source_weights=tuple(weight or 1.0 for weight in weights) if any(weights) else (),
        skipped=tuple(skipped),
        slice_keys=telling_keys(slices_of(s.pair, s.facts) for s in survey.samples if s.split == "test"),
    )


def _unfit_for_training(description: Description, place: str) -> list[Problem]:
    counts = description.splits
    if empty := [split for split in SPLITS if not counts[split]]:
        finding = (
            f"{place} has {sum(counts.values())} usable pairs, which leave {' and '.join(empty)} empty. "
            "Identical pictures, and the pairs of one group, count as one."
        )
        fix = "Add labelled images: training, validation and the test each need their own."
        return [set_problem("too few pairs", place, finding, fix)]
    pixels = np.array([description.class_pixels[split] for split in SPLITS])  # [split, class]
    present = pixels.sum(axis=0) > 0
    if present.sum() < 2:
        finding = f"The masks in {place} hold only one class, so there is nothing to learn."
        fix = "Check that these are the labels; data.masks names another folder."
        return [set_problem("only one class", place, finding, fix)]
    problems = []
    for item, count in zip(description.classes, description.pixels, strict=True):
        if not item.named and 0 < count < _STRAY_PIXELS * sum(description.pixels):
            finding = (
                f"The value {codes.show_value(item.value)} is on only {count:,} pixels, yet is a class of its own."
            )
            fix = "If it is a slip, merge it with data.classes, or ignore it with data.ignore_value."
            problems.append(Problem("stray value", place, finding, fix, "warning"))
    for row, split, result in ((0, "train", "can't be learned"), (2, "test", "can't be scored")):
        absent = [
            name for name, lacks in zip(description.class_names, present & (pixels[row] == 0), strict=True) if lacks
        ]
        if absent:
            finding = f"No {split} image has {', '.join(absent)}, which therefore {result}."
            problems.append(
                Problem("class absent from a split", place, finding, "Label more images that do.", "warning")
            )
    return problems
