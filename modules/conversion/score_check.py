"""Whether an int8 model keeps the score. Its masks may differ from the float model's, so it is held to the labels."""

from collections.abc import Iterable
from dataclasses import dataclass

from maskline.modules.config.gate import GateConfig
from maskline.modules.conversion.labelled_images import Labelled
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.description import Description
from maskline.modules.evaluation.confusion import score, translation
from maskline.modules.evaluation.counts import Predicted, Truth
from maskline.modules.evaluation.gate.comparability import shared_classes
from maskline.modules.evaluation.gate.drops import check_drops
from maskline.modules.evaluation.gate.measures import Rival, measures_for
from maskline.modules.evaluation.image_results import BASELINE, CANDIDATE, ImageResults, result_line
from maskline.modules.evaluation.scoring import predict_for_scoring
from maskline.modules.exports.export_file import ExportError
from maskline.modules.inference.prediction import Segmenter
from maskline.modules.wording import counted, figure

_MOST_LOST = 0.01  # of the float model's mIoU
_RULES = ("gate.max_class_drop", "gate.max_region_drop")


@dataclass(frozen=True)
class Scores:
    images: int
    differing: float  # of the pixels
    miou: float
    float_miou: float


def require_score(
    original: Segmenter, copy: Segmenter, pairs: Iterable[Labelled], data: Description, rules: GateConfig
) -> Scores:
    models, columns = {BASELINE: original, CANDIDATE: copy}, translation(original.card.classes, data.classes)
    lines, confusions, differing, pixels = [], dict.fromkeys(models, 0), 0, 0
    for pair in pairs:
        try:
            masks = {role: columns[predict_for_scoring(model, pair.image).mask] for role, model in models.items()}
        except UnreadableError as error:
            raise ExportError(f"{pair.file} {error}") from error
        truth = Truth(pair.mask, data)
        counts = {role: truth.count(Predicted(mask)) for role, mask in masks.items()}
        lines.append(
            result_line({"file": pair.file, "group": pair.group, "slices": pair.slices, "picture": ""}, counts)
        )
        confusions = {role: total + counts[role]["confusion"] for role, total in confusions.items()}
        differing, pixels = differing + int((masks[BASELINE] != masks[CANDIDATE]).sum()), pixels + pair.mask.size
    if not lines:
        raise ExportError("there is no image to score it on")

    before, after = (score(confusions[role], data.class_names)["miou"] for role in models)  # type: ignore[arg-type]
    reasons = []
    if before is None or after is None or not after >= (1 - _MOST_LOST) * before:
        reasons.append(f"mIoU falls from {figure(before, 4)} to {figure(after, 4)}, by more than {_MOST_LOST:.0%}")
    rival = Rival(BASELINE, "the float model", shared_classes(original.card, data))
    results = ImageResults(lines, len(data.classes))
    reasons += [
        f"the {check.measure} falls from {figure(check.their_value, 4)} to {figure(check.value, 4)} "
        f"({check.rule} is {check.limit:g})"
        for check in check_drops(results, measures_for(results, data, rival), rival, rules)
        if check.outcome == "failed" and check.rule in _RULES
    ]
    if reasons:
        raise ExportError(f"on {counted(len(lines), 'validation image')}, {'; '.join(reasons)}")
    return Scores(len(lines), differing / pixels, after, before)
