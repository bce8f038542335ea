"""The verdict on a run's model: the gate's decision, with all that earlier releases add to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from maskline.modules.config.gate import GateConfig
from maskline.modules.data.description import ClassInfo, Description
from maskline.modules.data.labels.mapping import match_classes
from maskline.modules.evaluation.gate.decision import decide
from maskline.modules.evaluation.gate.measures import Rival, iou
from maskline.modules.evaluation.gate.verdict import Verdict, shared_classes
from maskline.modules.evaluation.metrics import BASELINE, CANDIDATE, ImageResults, Metrics
from maskline.modules.exports.card import Card, read_card
from maskline.modules.releases.publishing import objection_to
from maskline.modules.releases.serving_folder import Release, read_release, read_seen
from maskline.modules.releases.training_record import TrainingRecord, read_training_record
from maskline.modules.wording import counted

_ONLY_DECISIONS = (
    "The network is the live one, and only its operating point has changed, so more training would not help. "
    "`maskline tune` shows what other settings give. If you want this trade, release it with `maskline promote`."
)


@dataclass(frozen=True)
class Candidate:
    fingerprint: str
    record: TrainingRecord
    files: list[str]  # of the record's pairs
    weights: str | None = None  # their checksum
    card: Card | None = None


@dataclass(frozen=True)
class Released:
    card: Card
    release: Release
    seen: frozenset[str] = frozenset()  # digests of the pictures that it learned from
    record: TrainingRecord | None = None

    @classmethod
    def read(cls, model: Path, version: int) -> "Released":
        return cls(read_card(model), read_release(model, version), read_seen(model), read_training_record(model))

    def classes_lost_in(self, data: Description) -> tuple[str, ...]:
        """Names the classes that it has learned, and of which the data has no label."""
        learned, matches = learned_classes(self.card, self.record), match_classes(self.card.classes, data.classes)
        return tuple(
            info.name
            for info, match in zip(self.card.classes, matches, strict=True)
            if info in learned and (match is None or not data.pixels[match])
        )


def learned_classes(card: Card, record: TrainingRecord | None) -> list[ClassInfo]:
    """Leaves out the classes that a model's data only listed, where its record tells."""
    pairs = record.pairs if record else ()
    if not pairs or any(pair.classes is None for pair in pairs):
        return list(card.classes)
    labelled = {index for pair in pairs for index in pair.classes or ()}
    return [info for index, info in enumerate(card.classes) if index in labelled]


def judge(
    candidate: Candidate,
    metrics: dict[str, Metrics],
    results: ImageResults,
    data: Description,
    earlier: dict[str, Released],
    rules: GateConfig,
) -> Verdict:
    """Gives the verdict. `metrics` and `earlier` are by role. An earlier model with no metrics could not be
    compared."""
    live, rivals = earlier.get(BASELINE), []
    warnings: list[str] = []
    newest_first = sorted(earlier.items(), key=lambda item: -item[1].release.version)
    for role, model in (item for item in newest_first if item[0] in metrics and BASELINE in metrics):
        judged, relabelled = candidate.record.tested_alike(model.record) if model.record else (frozenset(), 0)
        name = "the live model" if role == BASELINE else "an earlier release"
        shared, lost = shared_classes(model.card, data), model.classes_lost_in(data)
        only_parts = "anomalies" in (model.card.task, data.task)
        rivals.append(Rival(role, name, shared, model.release.version, judged, lost, only_parts))
        warnings += _warnings(role, model, relabelled, results)
    card = candidate.card
    verdict = decide(metrics, results, data, rivals, rules, card)

    anew = rules.start_anew if live and not rivals else None
    if live and anew:
        warnings.append(f"It was not compared with version {live.release.version}, as this run starts anew: {anew}")
    if live and rules.reference == "best":
        lacking = set(live.release.references or ()) - {model.release.version for model in earlier.values()}
        warnings += [
            f"It was not compared with version {version}, which is missing or damaged." for version in sorted(lacking)
        ]
    fields: dict[str, object] = {
        "fingerprint": candidate.fingerprint,
        "warnings": [*warnings, *verdict.warnings],
        "baseline": live.release.version if live else None,
        "started_anew": anew,
    }
    has_live_weights = live and card and card.weights_fingerprint == (live.card.weights_fingerprint or "")
    if has_live_weights and verdict.decision in ("worse", "undecided"):
        fields["advice"] = [_ONLY_DECISIONS]
    fields |= _reference_fields(rivals, metrics, results, rules)
    if live and live.release.fingerprint == candidate.fingerprint:
        fields |= {"unchanged": True, "decision": "passed", "reasons": [], "advice": []}
    elif live:
        fields |= withdrawn_fields(candidate, live.release, live.record, verdict.reasons)
    return verdict.model_copy(update=fields)


def withdrawn_fields(
    candidate: Candidate, live: Release, live_record: TrainingRecord | None, reasons: Sequence[str] = ()
) -> dict[str, object]:
    """Gives a verdict's fields, if a rollback withdrew this very model or its change. `reasons` are the gate's."""
    itself = live.withdrawal_of(candidate.fingerprint, candidate.weights)
    objection = objection_to(candidate.record, candidate.files, live, live_record)
    if not (itself or objection):
        return {}
    objections = filter(None, [itself and itself.explanation, objection and objection.reason])
    return {
        "decision": "withdrawn",
        "reasons": [*objections, *reasons],
        "advice": [objection.advice if objection else "Change the data or the settings, and run again."],
        "withdrawn_files": objection.files if objection else [],
    }


def _reference_fields(
    rivals: list[Rival], metrics: dict[str, Metrics], results: ImageResults, rules: GateConfig
) -> dict[str, object]:
    """Gives a verdict's references. `reference` is the pinned version, or else the one with the best mIoU."""

    def rank(rival: Rival) -> tuple[bool, float]:
        theirs, ours = (iou(results, rival.shared_classes, role).value for role in (rival.role, CANDIDATE))
        return rival.version == rules.reference, theirs - ours

    best, other = max(rivals, key=rank, default=None), max(rivals[1:], key=rank, default=None)
    return {
        "reference": other and other.version,
        "reference_metrics": other and metrics[other.role],
        "next_reference": best.version if best and rank(best) > (False, 0) else None,
    }


def _warnings(role: str, model: Released, relabelled: int, results: ImageResults) -> Iterator[str]:
    name = f"{'The live model' if role == BASELINE else 'An earlier release'}, version {model.release.version},"
    if seen := [image["file"] for image in results.images if image["picture"] in model.seen]:
        yield (
            f"{name} was trained on {len(seen):,} of today's {counted(len(results), 'test image')}, such as "
            f"{seen[0]}. That flatters its scores; if that stops a good model, `maskline promote` overrules the gate."
        )
    if role == BASELINE and relabelled:
        yield (
            f"{name} was tested on {counted(relabelled, 'image')} whose labels have changed since. "
            "Both models are scored on the new labels, so make sure that those are right."
        )
