"""Finds the slices of a stack that nobody has labelled. Usually only a few are."""

from collections import defaultdict
from dataclasses import replace

from maskline.modules.config.data import DataConfig
from maskline.modules.data.decoding import codes
from maskline.modules.data.labels.ignored_values import ignores_nothing
from maskline.modules.data.problems import Question
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.wording import counted

_ANSWERS = {
    "If nobody has labelled them": "data.empty_slices=unlabelled",
    "If they really show only background": "data.empty_slices=background",
}


def _is_plain(sample: Sample) -> bool:
    """Says whether a slice's mask has one value all over."""
    return bool(sample.pair.in_volume) and len(sample.facts.tally) == 1


def _drop(survey: Survey, unlabelled: list[bool], reason: str) -> None:
    if any(unlabelled):
        survey.samples = [sample for sample, is_gone in zip(survey.samples, unlabelled, strict=True) if not is_gone]
        survey.inferences.append(f"Not labelled: {counted(sum(unlabelled), 'slice')} {reason}.")


def drop_filled_slices(survey: Survey, config: DataConfig) -> None:
    """Goes by the masks' values alone, so that a filling can't be taken for a class or for the background."""
    if not any(map(_is_plain, survey.samples)):
        return
    if config.empty_slices == "unlabelled":
        _drop(survey, list(map(_is_plain, survey.samples)), "with nothing drawn, as data.empty_slices says")
    drawn = {code for sample in survey.samples if not _is_plain(sample) for code in sample.facts.codes(True)}
    if drawn and not ignores_nothing(config):
        fillings = {sample.facts.codes(True)[0] for sample in filter(_is_plain, survey.samples)} - drawn
        filled = [_is_plain(sample) and sample.facts.codes(True)[0] in fillings for sample in survey.samples]
        _drop(survey, filled, f"filled with {codes.show_some(sorted(fillings))}, which no other slice has")


def settle_empty_slices(survey: Survey, config: DataConfig, count: int) -> Question | None:
    """Drops the slices that are all ignored. Gives a question if empty ones may not be labelled either.

    `count` is the number of samples before any slice was dropped.
    """
    ignored = [bool(sample.pair.in_volume) and not survey.classes_in(sample) for sample in survey.samples]
    _drop(survey, ignored, "in which every pixel is ignored")
    by_stack = _by_stack(survey.samples)
    for at, samples in by_stack.items():
        # The search for near-duplicates looks at one slice of a stack. Among all, some two are always alike.
        for sample in samples[: len(samples) // 2] + samples[len(samples) // 2 + 1 :]:
            sample.facts = replace(sample.facts, thumbnail=bytes(len(sample.facts.thumbnail)))
        by_stack[at] = [sample for sample in samples if sample.pair.mask]
    if config.empty_slices or len(survey.samples) < count:  # who marks the unlabelled slices means the empty ones
        return None
    for samples in by_stack.values():
        marked = [at for at, sample in enumerate(samples) if not _is_plain(sample)]
        between = samples[marked[0] : marked[-1]] if len(marked) > 1 else samples if marked and len(samples) > 2 else []
        if empty := list(filter(_is_plain, between)):
            assert empty[0].pair.mask
            where = "between labelled ones" if len(marked) > 1 else "around its only labelled one"
            finding = (
                f"{empty[0].pair.mask.path} has {counted(len(empty), 'slice')} with nothing drawn {where}, "
                f"such as {empty[0].pair.name}."
            )
            return Question(finding, _ANSWERS)
    return None


def _by_stack(samples: list[Sample]) -> dict[tuple, list[Sample]]:
    """Groups the slices of each volume, or the time points of each series of flat images, in their order."""
    found = defaultdict(list)
    for sample in samples:
        if cut := sample.pair.in_volume:
            found[sample.pair.source, cut.stack_name, cut.volume.time * (cut.volume.shape[0] > 1)].append(sample)
    return found
