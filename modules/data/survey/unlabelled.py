"""Picks the unlabelled images that a teacher may label. None may show the model anything that it is judged on."""

from collections.abc import Sequence
from dataclasses import replace

from maskline.modules.config.data import UNLABELLED
from maskline.modules.data.decoding.images import convertible
from maskline.modules.data.decoding.pair_facts import Facts
from maskline.modules.data.description import Description
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.problems import Problem
from maskline.modules.data.survey.duplicates import has_duplicate, usual_detail
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.data.survey.splits import DataHistory
from maskline.modules.files import digest
from maskline.modules.wording import counted

_FIX = "Nothing needs to be done. To use it, save it as the labelled images are."


def add_unlabelled(survey: Survey, found: Sequence[tuple[Pair, Facts | Problem]], history: DataHistory) -> None:
    data = survey.description
    assert data
    if reason := _why_useless(data):
        finding = f"The unlabelled images are not used, {reason}."
        survey.problems.append(
            Problem("images not used", found[0][0].image, finding, "Leave out --unlabelled.", "warning")
        )
        return
    samples = {}
    for pair, facts in found:
        if isinstance(facts, Problem):
            survey.problems.append(replace(facts, severity="warning", fix="It is left out."))
        elif facts.dtype != data.dtype or not convertible(facts.channels, facts.alpha, data.channels):
            finding = f"{pair.image} has another bit depth or other channels than the labelled images, and is left out."
            survey.problems.append(Problem("image unlike the others", pair.image, finding, _FIX, "warning"))
        else:
            samples[facts.image_digest] = Sample(pair, facts, UNLABELLED)
    survey.unlabelled = _unknown(list(samples.values()), survey, history)
    if known := len(samples) - len(survey.unlabelled):
        survey.inferences.append(
            f"Left out: {counted(known, 'unlabelled image')} with a label already, or like an image that is held out."
        )
    about = [data.digest, *sorted(sample.facts.image_digest.hex() for sample in survey.unlabelled)]
    if survey.unlabelled:
        survey.description = data.model_copy(update={"unlabelled": len(survey.unlabelled), "digest": digest(about)})


def _why_useless(data: Description) -> str | None:
    if data.task != "classes" or data.slicing:
        return "since only a model of classes in single images can learn from them"
    if data.is_sparse:
        return "since the data is sparse: each defect that the teacher missed would be learned as background"
    return None


def _unknown(samples: list[Sample], survey: Survey, history: DataHistory) -> list[Sample]:
    labelled = [*survey.samples, *survey.set_aside]
    held_out = [sample for sample in survey.samples if sample.split != "train"]
    pictures = history.tested.union(sample.facts.image_digest for sample in labelled)
    groups = {sample.pair.group for sample in held_out} - {None}
    samples = [
        sample for sample in samples if sample.facts.image_digest not in pictures and sample.pair.group not in groups
    ]
    thumbnails = [sample.facts.thumbnail for sample in samples]
    guarded = [sample.facts.thumbnail for sample in held_out]
    guarded += [history.sketches[picture].thumbnail for picture in history.tested & history.sketches.keys()]
    alike = has_duplicate(thumbnails, guarded, usual_detail([*thumbnails, *guarded])) if samples and guarded else set()
    return [sample for at, sample in enumerate(samples) if at not in alike]
