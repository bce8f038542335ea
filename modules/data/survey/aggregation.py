"""From the facts of every pair to the facts of the set: classes, pixel format, splits and problems."""

import hashlib
from collections import Counter
from dataclasses import replace

import numpy as np

from maskline.modules.config.data import GOOD_LAYOUT, SPLITS, UNLABELLED, DataConfig
from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.images import DEPTH_NAMES, convertible
from maskline.modules.data.decoding.pair_facts import PIXELS, Facts
from maskline.modules.data.description import Description, SkippedPair
from maskline.modules.data.labels.mapping import IGNORE, UNKNOWN, ClassList, Labels, Reading
from maskline.modules.data.labels.rules import read_labels
from maskline.modules.data.pairing.pairs import ClassTable, Pair
from maskline.modules.data.problems import SKIP_FIX, TWO_READINGS, Decisions, Problem, offer, set_problem
from maskline.modules.data.survey.discovery import FoundSource
from maskline.modules.data.survey.objects import about_mixed_masks, is_inside_out
from maskline.modules.data.survey.readiness import training_problems
from maskline.modules.data.survey.samples import Sample, Survey, slices_of, telling_keys
from maskline.modules.data.survey.slice_labels import drop_filled_slices, settle_empty_slices
from maskline.modules.data.survey.splits import (
    NO_HISTORY,
    Assignment,
    DataHistory,
    areas_of,
    assign_splits,
    find_scenes,
)
from maskline.modules.data.survey.unlabelled import add_unlabelled
from maskline.modules.files import digest
from maskline.modules.wording import counted, listed


def aggregate(
    sources: list[FoundSource],
    findings: list[Facts | Problem],
    config: DataConfig,
    history: DataHistory = NO_HISTORY,
    training: bool = True,
) -> Survey:
    """Makes the survey from `findings`, one for each pair of each source. Without `training`, splits may be empty."""
    found = list(zip((pair for source in sources for pair in source.found.pairs), findings, strict=True))
    sources = [source for source in sources if source.layout != UNLABELLED]
    survey = Survey([source.layout for source in sources])
    for source in sources:
        _report(survey, source.found, source.settings.path)
        survey.problems += source.found.problems
    for pair, finding in (item for item in found if item[0].source < len(sources)):
        if isinstance(finding, Problem):
            survey.problems.append(finding)
        else:
            survey.samples.append(Sample(pair, finding))
    place = sources[0].settings.path

    count = len(survey.samples)
    drop_filled_slices(survey, config)
    if survey.samples:
        channels, dtype = _settle_pixel_format(survey)
        _require_like_planes(survey)
        _settle_labels(survey, sources, config)
        _follow_live_classes(survey, history, config)
        if question := settle_empty_slices(survey, config, count):
            _report(survey, Decisions(questions=[question]), place)
    skipped = _skip_bad_pairs(survey) if config.on_error == "skip" else []
    if not survey.samples:
        lack = f"{place} has no usable pair."
        survey.problems.append(set_problem("no usable pairs", place, lack, "Correct the other errors first."))
        return survey

    _settle_splits(survey, config, history, training)
    is_numbered = any(labels.numbered for labels in survey.labels.values())
    has_objects = is_numbered if config.objects is None else config.objects
    survey.description = describe(survey, sources, channels, dtype, skipped, has_objects)
    if has_objects and config.objects is None and not survey.errors and (question := about_mixed_masks(survey)):
        _report(survey, Decisions(questions=[question]), place)
    if survey.description.is_scribbled("train"):
        survey.inferences.append(
            f"The training masks are scribbles: {survey.description.labelled_share['train']:.1%} of their pixels are "
            "labelled. The model learns from those alone, and still predicts every pixel."
        )
    if training and not any(problem.kind == TWO_READINGS for problem in survey.problems):  # the classes may change
        survey.problems += training_problems(survey.description, place)
    if unlabelled := [item for item in found if item[0].source >= len(sources)]:
        add_unlabelled(survey, unlabelled, history)
    survey.inferences = list(dict.fromkeys(survey.inferences))
    return survey


def _report(survey: Survey, decisions: Decisions, place: str) -> None:
    survey.inferences += decisions.inferences
    survey.problems += [
        set_problem(question.kind, place, question.finding, question.fix) for question in decisions.questions
    ]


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
    is_plain = all(sample.pair.in_volume.slicing.is_plain for sample in survey.samples if sample.pair.in_volume)
    if is_plain and (
        usual in (1, 3) or any(not item.alpha and item.channels == usual - 1 for item in facts if usual in (2, 4))
    ):
        ordinary = [item.channels - item.alpha for item in facts]
        if Counter(ordinary).most_common(1)[0][0] in (1, 3):
            channels = 3 if 3 in ordinary else 1
    if converted := sum(
        item.channels != channels and convertible(item.channels, item.alpha, channels) for item in facts
    ):
        survey.inferences.append(f"Converted to {'RGB' if channels == 3 else 'grey'}: {counted(converted, 'image')}.")
    if turned := sum(item.turned for item in facts):
        survey.inferences.append(f"Turned upright by EXIF orientation: {counted(turned, 'image')}.")
    if gaps := [item.missing for item in facts if item.missing]:
        survey.inferences.append(
            f"Nodata or transparent: {counted(sum(gaps), 'pixel')} in {counted(len(gaps), 'image')}. "
            "They count nowhere."
        )

    def problem(sample: Sample) -> Problem | None:
        found, file = sample.facts, sample.pair.image
        if found.dtype != dtype:
            finding = f"{file} is {DEPTH_NAMES[found.dtype]}, but most images are {DEPTH_NAMES[dtype]}."
        elif found.channels != channels and not (is_plain and convertible(found.channels, found.alpha, channels)):
            finding = f"{file} has {found.channels} channels, but most images have {channels}."
        else:
            return None
        return Problem("image unlike the others", file, finding, f"Export it as the others are, {SKIP_FIX}")

    _reject(survey, [problem(sample) for sample in survey.samples])
    return channels, dtype


def _require_like_planes(survey: Survey) -> None:
    """Refuses a plain mask where most have a channel for each class, since its values would mean something else."""
    if not any(sample.facts.planes for sample in survey.samples):
        return
    drawn = [sample for sample in survey.samples if any(sample.facts.codes(by_index=True))]
    counts = Counter((sample.pair.source, sample.facts.planes) for sample in drawn)
    usual = dict(sorted(counts, key=counts.__getitem__))  # by source

    def problem(sample: Sample) -> Problem | None:
        mask, found = sample.pair.mask, sample.facts
        if not mask or not any(found.codes(by_index=True)) or found.planes == usual[sample.pair.source]:
            return None
        kinds = [
            f"{count} classes in channels" if count else "values" for count in (found.planes, usual[sample.pair.source])
        ]
        finding = "{} is read as {}, but most masks as {}.".format(mask.path, *kinds)
        fix = f"Save all masks alike, best with one value for each class, {SKIP_FIX}"
        return Problem("mask unlike the others", mask.path, finding, fix)

    _reject(survey, list(map(problem, survey.samples)))


def _settle_labels(survey: Survey, sources: list[FoundSource], config: DataConfig) -> None:
    # Sources with the same table, or with none, are read together, as one may lack a class.
    # But drawn shapes get values of our own, which say nothing of those in mask files.
    alike: dict[tuple | None, list[int]] = {}
    labelled = next((source for source in sources if source.layout != GOOD_LAYOUT), sources[0])
    for index, source in enumerate(sources):
        table = (labelled if source.layout == GOOD_LAYOUT else source).found.table  # good parts bring no classes
        alike.setdefault((table.entries, table.binary, table.shapes) if table else None, []).append(index)
    readings: dict[int, Reading] = {}
    for indices in alike.values():
        first = next((sources[at] for at in indices if sources[at].layout != GOOD_LAYOUT), labelled)
        samples = [sample for sample in survey.samples if sample.pair.source in indices]
        if not (facts := [sample.facts for sample in samples]):
            continue
        reading = read_labels(facts, first.found.table, config)
        if config.objects and config.background is None and is_inside_out(samples, reading.labels):
            value = codes.show(reading.labels.classes[1 - reading.labels.background].codes[0])
            reading = read_labels(facts, first.found.table, config.model_copy(update={"background": value}))
            reading.inferences.append(
                f"The background is {value}, since it parts the rest into objects. "
                "To choose another, set data.background."
            )
        if labelled.layout == GOOD_LAYOUT and not config.classes:  # so that later labels may give the names
            unnamed = tuple(replace(item, named=False) for item in reading.labels.classes)
            reading.labels, reading.inferences = replace(reading.labels, classes=unnamed), []
        survey.inferences += [item.note for item in facts if item.note]
        if covered := [item.covered for item in facts if item.covered]:
            survey.inferences.append(
                f"Classes overlap on {counted(sum(covered), 'pixel')} of {counted(len(covered), 'mask')}. "
                "Each pixel gets the class on top: the later shape if the format has an order, or else the smaller."
            )
        _report(survey, reading, first.settings.path)
        readings |= dict.fromkeys(indices, reading)
    survey.labels = {index: reading.labels for index, reading in readings.items()}
    survey.class_list = ClassList.merging(survey.labels)
    tables = [source.found.table for source in sources]
    _reject(
        survey,
        [_label_problem(s, survey.labels[s.pair.source], tables[s.pair.source]) for s in survey.samples],
    )


def _follow_live_classes(survey: Survey, history: DataHistory, config: DataConfig) -> None:
    before = {info.name: info.value for info in survey.class_list.infos}
    survey.class_list = survey.class_list.following(history.classes, reorder=not config.classes)
    changed = [info for info in survey.class_list.infos if info.value != before[info.name]]
    if values := [f"{info.name} is {codes.show_value(info.value)}" for info in changed]:
        survey.inferences.append(f"Predicted masks keep the values of the live model, so {listed(values, 6)}.")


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
        f"Add it to {f'{table.origin} or ' if table else ''}data.classes, ignore it with data.ignore_value, {SKIP_FIX}"
        f"\n{offer('To read all such values as the background', 'data.other_values=background')}",
    )


def _skip_bad_pairs(survey: Survey) -> list[SkippedPair]:
    skipped = []
    for index, problem in enumerate(survey.problems):
        if problem.severity == "error" and problem.skippable:
            skipped.append(SkippedPair(file=problem.file, reason=problem.finding))
            survey.problems[index] = replace(problem, severity="warning", fix="Left out, as data.on_error is skip.")
    return skipped


def _settle_splits(survey: Survey, config: DataConfig, history: DataHistory, training: bool) -> None:
    samples = survey.samples
    pairs, pictures = [s.pair for s in samples], [s.facts.image_digest for s in samples]
    earlier: list[frozenset[bytes]] = []
    if config.near_duplicates == "group":
        scenes = find_scenes(pairs, pictures, [sample.sketch for sample in samples], history)
        pairs, earlier = scenes.pairs, scenes.earlier
        survey.inferences += scenes.inferences
    survey.earlier_pictures = {
        picture: known for picture, known in zip(pictures, earlier, strict=False) if len(known) > 1
    }
    classes = [survey.classes_in(sample) - {survey.class_list.background} for sample in samples]
    drawn_by_model = frozenset(
        at
        for at, sample in enumerate(samples)
        if _is_model_labelled(sample, survey, history)
        and sample.pair.spellings(len(config.all_sources)).isdisjoint(config.checked)
    )
    assignment = assign_splits(pairs, pictures, config, history, classes, drawn_by_model, earlier)
    assignment.inferences += _leave_out(pairs, assignment, config)
    survey.model_labelled = [pairs[at].file_name(len(config.all_sources)) for at in sorted(drawn_by_model)]
    if drawn_by_model:
        unused = sum(not assignment.splits[at] for at in drawn_by_model)
        assignment.inferences.append(
            f"Still model-labelled: {counted(len(drawn_by_model), 'mask')} came back just as suggested. They never "
            "count in `test`, where a model would be judged by its own answers."
            + (f" {unused:,} of them are not trained on either." if unused else "")
        )
    assigned = list(zip(pairs, samples, assignment.splits, strict=True))
    survey.samples = [Sample(pair, sample.facts, split) for pair, sample, split in assigned if split]
    survey.set_aside = [Sample(pair, sample.facts) for pair, sample, split in assigned if not split]
    survey.splits_given, survey.borrowed = assignment.given, assignment.borrowed
    survey.inferences += assignment.inferences
    survey.split_inferences = assignment.inferences
    if training:
        survey.problems += assignment.problems


def _is_model_labelled(sample: Sample, survey: Survey, history: DataHistory) -> bool:
    if not (suggested := history.suggested.get(sample.facts.image_digest)):
        return False
    return areas_of(survey.class_pixels(sample)) in suggested


def _leave_out(pairs: list[Pair], assignment: Assignment, config: DataConfig) -> list[str]:
    """Applies data.leave_out, but never to `test`: leaving out the images that models get wrong would flatter them."""
    if not config.leave_out:
        return []
    stated, names = set(config.leave_out), [pair.spellings(len(config.all_sources)) for pair in pairs]
    named = [at for at, spellings in enumerate(names) if spellings & stated]
    tested = [pairs[at].name for at in named if assignment.splits[at] == "test"]
    for at in (at for at in named if assignment.splits[at] != "test"):
        assignment.splits[at] = None
    if unknown := sorted(stated.difference(*names)):
        finding = f"data.leave_out names {listed(unknown, 3)}, which the data doesn't have."
        fix = f"Give each image's path inside its source, such as {pairs[0].name}"
        assignment.problems.append(Problem("unknown pair", unknown[0], finding, fix, "warning"))
    text = f"Left out by data.leave_out: {counted(len(named) - len(tested), 'pair')}."
    if tested:
        text += f" These stay, as they are in `test`, so correct them: {listed(tested, 3)}."
    return [text] if named else []


def describe(
    survey: Survey, sources: list[FoundSource], channels: int, dtype: str, skipped: list[SkippedPair], has_objects: bool
) -> Description:
    classes = survey.class_list
    weights = [source.settings.weight for source in sources]
    pixels: dict[str, np.ndarray] = {split: np.zeros(IGNORE + 1, np.int64) for split in SPLITS}
    images: dict[str, np.ndarray] = {split: np.zeros(len(classes.infos), np.int64) for split in SPLITS}
    digests, measured, clean = [], Counter[str](), Counter[str]()
    for sample in survey.samples:
        pair, facts, labels = sample.pair, sample.facts, survey.labels[sample.pair.source]
        indices = survey.class_indices(sample)
        np.add.at(pixels[sample.split], indices, facts.tally[:, PIXELS])
        images[sample.split][list(survey.classes_in(sample))] += 1
        clean[sample.split] += survey.is_clean(sample)
        # What a tally leaves out: an absent mask, or the rarest of a noisy mask's values.
        rest = facts.height * facts.width - facts.missing - facts.tally[:, PIXELS].sum()
        pixels[sample.split][IGNORE] += facts.missing
        measured[sample.split] += facts.height * facts.width - facts.missing
        owners = (
            {"ignore": IGNORE, "foreground": classes.lookup(pair.source)[1 - labels.background]} if pair.mask else {}
        )
        pixels[sample.split][owners.get(labels.others, classes.background)] += rest
        # The source's own name is left out, so that moving or renaming the data changes nothing.
        about = ascii((pair.name, pair.source, pair.group, pair.slices[1:], sample.split, labels.others))
        about += f"{facts.missing or ''}{ascii(pair.scene) if pair.scene else ''}"
        about += ascii(pair.in_volume.volume.spacing) if pair.in_volume else ""
        about += f"objects {labels.numbered} {facts.shapes_digest.hex()}" * has_objects
        digests.append(
            hashlib.sha256(about.encode() + facts.image_digest + facts.mask_digest + indices.tobytes()).digest()
        )
    cuts = [(sample.split, cut) for sample in survey.samples if (cut := sample.pair.in_volume)]
    slicing = cuts[0][1].slicing if cuts else None
    settings = ascii((classes.infos, classes.background, channels, dtype, weights, *filter(None, [slicing]))).encode()
    sizes = sorted(((s.facts.height, s.facts.width) for s in survey.samples), key=lambda size: size[0] * size[1])
    height, width = np.median(sizes, axis=0).astype(int).tolist()
    portrait, landscape = sum(rows > columns for rows, columns in sizes), sum(rows < columns for rows, columns in sizes)
    # Where every mask is empty, they are more likely the wrong files than good parts.
    has_good_parts = any(source.layout == GOOD_LAYOUT for source in sources)
    has_defects = any(np.delete(images[split], classes.background).any() for split in ("train", "validation"))
    description = Description(
        digest=hashlib.sha256(settings + b"".join(sorted(digests))).hexdigest(),
        task="anomalies" if has_good_parts and not has_defects else "objects" if has_objects else "classes",
        clean_images={split: clean[split] for split in SPLITS},
        classes=classes.infos,
        background=classes.background,
        ignored_values=classes.ignored_values,
        class_pixels={split: tuple(pixels[split][: len(classes.infos)].tolist()) for split in SPLITS},
        class_images={split: tuple(counts.tolist()) for split, counts in images.items()},
        ignored_pixels=sum(int(counts[IGNORE]) for counts in pixels.values()),
        labelled_share={
            split: round(float(pixels[split][:IGNORE].sum()) / area, 4) for split, area in measured.items()
        },
        splits={split: sum(sample.split == split for sample in survey.samples) for split in SPLITS},
        channels=channels,
        dtype=dtype,
        median_size=(height, width),
        smallest_size=sizes[0],
        largest_size=sizes[-1],
        mixed_orientation=min(portrait, landscape) >= len(sizes) / 5,
        source_weights=tuple(weight or 1.0 for weight in weights) if any(weights) else (),
        skipped=tuple(skipped),
        slicing=slicing,
        stacks=Counter(split for split, _ in {(split, cut.stack_digest) for split, cut in cuts}),
        slice_keys=telling_keys(slices_of(s.pair, s.facts) for s in survey.samples if s.split == "test"),
    )
    return _as_inspection(description) if any(_is_named_good(s.pair, sources) for s in survey.samples) else description


def _is_named_good(pair: Pair, sources: list[FoundSource]) -> bool:
    """An empty mask is not enough: a tile of a scene may have one too."""
    return sources[pair.source].layout == GOOD_LAYOUT or pair.is_in_good_folder


def _as_inspection(data: Description) -> Description:
    """Takes the foreground for defects however much it fills, if there are enough good parts to set a limit by."""
    parts = data.model_copy(update={"has_large_defects": True, "digest": digest([data.digest, "large defects"])})
    return parts if parts.is_inspection and not (data.is_sparse or data.has_objects) else data
