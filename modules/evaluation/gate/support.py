"""Says how much a verdict rests on, and what the test images could not show."""

from dataclasses import replace

from maskline.modules.config.gate import GateConfig
from maskline.modules.data.description import Description
from maskline.modules.evaluation.gate.bootstrap import paired_estimate
from maskline.modules.evaluation.gate.measures import Measure, Rival, iou
from maskline.modules.evaluation.image_results import CANDIDATE, ImageResults
from maskline.modules.evaluation.metrics import Metrics
from maskline.modules.wording import counted, listed

_FEW_IMAGES = 10  # with a class, for a first model's scores
_NAMED = 6


def not_judged(
    measures: list[Measure], results: ImageResults, data: Description, rival: Rival, rules: GateConfig
) -> list[str]:
    true = results.overlaps(CANDIDATE)[2]
    absent = [data.class_names[index] for index in rival.shared_classes if not true[:, index].any()]
    few = [own for own in measures if own.earlier is None and own.support < rules.support_needed]
    few.sort(key=lambda own: not own.is_whole)
    return [
        *(f"IoU of {name} (no test image)" for name in absent),
        *(f"{own.name} ({counted(own.support, 'test image')})" for own in few),
    ]


def describe_not_judged(names: list[str]) -> str:
    return (
        f"There are too few test images to judge these, so a drop there may go unseen: {listed(names, _NAMED, '; ')}."
    )


def describe_first_verdict(metrics: Metrics, results: ImageResults, data: Description) -> str:
    images = (results.overlaps(CANDIDATE)[2] > 0).sum(axis=0).tolist()  # of each class
    foreground = sorted((count, at) for at, count in enumerate(images) if at != data.background and data.pixels[at])
    scarce = [
        f"{data.class_names[at]} is in {f'only {count}' if count else 'none'} of them"
        for count, at in foreground
        if count < _FEW_IMAGES
    ]
    text = f"There is no earlier model to compare with, and this verdict rests on {counted(len(results), 'test image')}"
    sentences = [f"{text}: {listed(scarce, _NAMED)}." if scarce else f"{text}."]

    ours = iou(results, list(range(len(data.classes))), CANDIDATE)
    nothing = replace(ours, numerators=0 * ours.numerators)
    if interval := paired_estimate(ours, nothing, results.groups).interval(0.95):
        sentences.append(f"On other images, its mIoU could be from {max(0, interval[0]):.2f} to {interval[1]:.2f}.")
    if metrics["false_alarms"]:
        clean = counted(metrics["clean_images"], "clean image")
        sentences.append(f"It raised a false alarm on {metrics['false_alarms']:,} of {clean}.")
    if scarce or len(results) < _FEW_IMAGES:
        sentences.append("That is very little. Label more before you rely on this model.")
    return " ".join(sentences)
