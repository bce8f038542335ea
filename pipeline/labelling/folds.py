"""`audit` and `cross-validate`, which both predict every pair with a model that never saw it."""

import math
import posixpath
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from maskline.modules import events
from maskline.modules.config.schema import Config
from maskline.modules.config.values import format_duration
from maskline.modules.data.labels.objects import classes_of
from maskline.modules.data.records import RecordMaker
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.environment import in_threads, usable_cores
from maskline.modules.errors import InputError
from maskline.modules.evaluation.gate.measures import Ratios, confidence_interval
from maskline.modules.evaluation.labelled_data import survey_for
from maskline.modules.evaluation.metrics import CANDIDATE
from maskline.modules.evaluation.scoring import count_samples
from maskline.modules.events import Listener, Warnings, ignore, warning, with_progress
from maskline.modules.files import digest, require_writable, write_atomically
from maskline.modules.labelling.suspects import FEW_STEPS, Evidence, deepest_waist, evidence_of, is_weak, judged
from maskline.modules.models.pretrained import require_one_of
from maskline.modules.planning.encoders import possible_weights
from maskline.modules.planning.fingerprint import fingerprint
from maskline.modules.planning.plan import Situation
from maskline.modules.planning.planner import require_fit
from maskline.modules.report.galleries import Row, draw_panels, image_scores
from maskline.modules.report.views import render_suspects
from maskline.modules.training.folds.predictions import (
    FOLDS_FOLDER,
    FoldRecord,
    Predictions,
    assign_folds,
    can_judge_parts,
)
from maskline.modules.wording import counted
from maskline.pipeline.local.runner import with_full_paths
from maskline.pipeline.model_data import Location, config_with
from maskline.pipeline.workdir import DEFAULT_WORKDIR, Workdir

MOST_FOLDS = 100
_USUAL_BUDGET = 300.0

_SUSPECT = 0.7  # a score
_SHOWN = (12, 200)  # pairs in the report
_LIST_HEADING = (
    "# Pairs whose labels may be wrong. Delete the lines of those that are right.\n"
    "# To train without the others: maskline run --config THIS-FILE ...\n"
)


@dataclass(frozen=True)
class OutOfFold:
    survey: Survey
    folds: list[list[int]]  # positions in the survey's samples
    predictions: Predictions
    records: list[FoldRecord]
    warnings: list[str]
    budget: float | None

    def more_training(self, steps: int) -> str:
        """Says how to give a fold that had so few steps a good many, and at least twice as many."""
        factor = max(2, 3 * FEW_STEPS / max(steps, 1))
        if not self.budget:
            return f"Run it again with --set train.steps={round(factor * steps)}."
        seconds = max(self.budget, sum(record.seconds for record in self.records))
        return f"Run it again with --time-budget {math.ceil(min(factor, 20) * seconds / 60)}m."


@contextmanager
def out_of_fold(
    config: Config, count: int, workdir: Workdir, listener: Listener, as_parts: bool = False
) -> Iterator[OutOfFold]:
    """Holds the workdir, so that `clean` removes nothing meanwhile.

    With `as_parts`, the models flag parts as a run's would. Without, they only say how well the labels can be learned.
    """
    started, config = time.monotonic(), with_full_paths(config)
    if not config.data.all_sources:
        raise InputError("No data is named.\nGive --data a folder of images and masks.")
    if not 2 <= count <= MOST_FOLDS:
        raise InputError(f"The number of folds is {count}.\nChoose from 2 to {MOST_FOLDS}.")
    if not (config.train.time_budget or config.train.steps or config.train.epochs):
        config = config.with_settings({"train.time_budget": _USUAL_BUDGET})
    listener = Warnings(listener)
    survey, _ = survey_for(None, config.data.model_copy(update={"leave_out": ()}), listener)
    survey.samples += survey.set_aside  # the folds keep copies together, so none has to be left out
    data = survey.require_sound()
    if sum(map(bool, data.pixels)) < 2:
        raise InputError(f"The masks in {config.data.all_sources[0].path} hold only one class.\nLabel more images.")
    require_fit(config, data)
    listener({"kind": "survey", "survey": survey, "with_splits": False})
    folds, reading = assign_folds(survey, count), time.monotonic() - started
    order = [(sample.facts.image_digest + sample.facts.mask_digest).hex() for sample in survey.samples]
    as_parts = as_parts and can_judge_parts(survey, folds)
    stamp = digest([fingerprint(data.digest, config), folds, order, *["parts"] * as_parts])[:16]

    with workdir.create().one_run_at_a_time(listener):
        stored = Predictions(workdir.root / FOLDS_FOLDER / stamp)
        if done := sum(bool(stored.finished(number)) for number in range(count)):
            listener(events.note(f"{done} of the {count} folds are kept from an earlier command."))
        if done < count:
            require_one_of(possible_weights(config, Situation(data, len(order))), listener)
            started = time.monotonic() - reading  # waiting for another run or a download is not part of the budget
            from maskline.modules.training.folds.training import predict_folds  # TensorFlow

            predict_folds(survey, folds, config, stored, started, listener, as_parts)
        records = [record for number in range(count) if (record := stored.finished(number))]
        budget, seconds = config.train.time_budget, sum(record.seconds for record in records)
        if budget and seconds > 1.1 * budget:
            took = format_duration(seconds)
            listener(warning(f"This took {took}, as the budget is too short to read and predict every pair."))
        yield OutOfFold(survey, folds, stored, records, listener.texts, budget)


@dataclass(frozen=True)
class Audit:
    summary: str
    pairs: list[dict[str, Any]]  # likeliest first
    batches: list[dict[str, Any]]  # by source and folder, the worst first
    report: str
    leave_out: str  # a config file that names the suspects
    warnings: list[str]

    def _repr_html_(self) -> str:
        from maskline.modules.report.views import page_view

        return page_view(Path(self.report))


def audit(
    data: Location | Sequence[Location] | None = None,
    folds: int = 5,
    *,
    out: Location | None = None,
    config: Config | None = None,
    workdir: Location | None = None,
    listener: Listener = ignore,
) -> Audit:
    """Ranks the labels by how likely they are wrong, and changes none. `out` is by default `audit` in the workdir."""
    config, place = config_with(config, data), Workdir(workdir or DEFAULT_WORKDIR)
    folder = Path(out).expanduser() if out else place.root / "audit"
    require_writable(folder)
    with out_of_fold(config, folds, place, listener) as done:
        samples, encoder = done.survey.samples, RecordMaker.of(done.survey)

        def weigh(at: int) -> Evidence:
            labels, (mask, _, objects) = encoder.read_labels(samples[at])[1], done.predictions.of(at)
            found = evidence_of(classes_of(labels), done.predictions.probabilities(at), encoder.description.background)
            return found if objects is None else replace(found, waist=deepest_waist(labels, mask, objects))

        weighed = in_threads(weigh, range(len(samples)), min(usable_cores(), 4))
        evidence = list(with_progress(weighed, "Comparing", len(samples), listener))
        folds_and_steps = zip(done.folds, (record.steps for record in done.records), strict=True)
        weak = [(fold, steps) for fold, steps in folds_and_steps if is_weak([evidence[at] for at in fold], steps)]
        not_judged = {at for fold, _ in weak for at in fold}
        verdicts = judged(evidence, not_judged)
        order = sorted(range(len(samples)), key=lambda at: -verdicts[at][0])
        pairs = [_entry(samples[at], *verdicts[at], len(done.survey.labels)) for at in order]
        suspects = [pair["name"] for pair in pairs if pair["suspect"]]

        def row(at: int, pair: dict[str, Any]) -> Row:
            image, labels = encoder.read_labels(samples[at])
            panels = draw_panels(
                image.pixels[..., : encoder.description.own_channels],
                labels,
                [done.predictions.of(at)],
                encoder.description,
            )
            return Row(pair["name"], f"{pair['finding']}; score {pair['score']:.2f}", *panels)

        rows = list(map(row, order[: min(max(len(suspects), _SHOWN[0]), _SHOWN[1])], pairs))

    summary = f"{len(suspects):,} of {counted(len(pairs) - len(not_judged), 'label')} may be wrong."
    if weak:
        advice = done.more_training(min(steps for _, steps in weak))
        summary = (
            f"{len(not_judged):,} of {counted(len(pairs), 'label')} could not be judged, as the model of "
            f"{counted(len(weak), 'fold')} has learned too little. {advice}"
        ) + (f" Of the others, {len(suspects):,} may be wrong." if len(not_judged) < len(pairs) else "")
    batches, report = _batches([samples[at] for at in order], pairs), folder / "report.html"
    text = _LIST_HEADING + yaml.safe_dump({"data": {"leave_out": suspects}}, allow_unicode=True)
    leave_out = _unless_edited(folder / "leave-out.yaml", text)
    write_atomically(leave_out, text)
    page = render_suspects(summary, batches, rows, encoder.description, str(leave_out), done.warnings)
    write_atomically(report, page)
    return Audit(summary, pairs, batches, str(report), str(leave_out), done.warnings)


def _unless_edited(path: Path, text: str) -> Path:
    """Finds a name for the list that overwrites no other, since an earlier one may hold hours of someone's review."""
    names = (path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in range(1, 10**6))
    return next(name for name in names if not name.exists() or name.read_bytes() == text.encode())


def _entry(sample: Sample, score: float, finding: str, sources: int) -> dict[str, Any]:
    pair, name = sample.pair, sample.pair.file_name(sources).encode("utf-8", "backslashreplace").decode()
    files = {"image": pair.image, "mask": pair.mask and pair.mask.path, "name": name}
    return files | {"score": score, "finding": finding, "suspect": score >= _SUSPECT}


def _batches(samples: list[Sample], pairs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    members: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for sample, pair in zip(samples, pairs, strict=True):
        source = sample.pair.slices[0].partition("=")[2]
        members.setdefault((source, posixpath.dirname(sample.pair.name)), []).append(pair)
    batches = []
    for (source, folder), entries in members.items():
        findings = Counter(pair["finding"] for pair in entries if pair["suspect"])
        counts = {"pairs": len(entries), "suspects": findings.total(), "findings": dict(findings.most_common())}
        batches.append({"source": source, "folder": folder, **counts})
    return sorted(batches, key=lambda batch: -batch["suspects"] / batch["pairs"])  # type: ignore[operator]


@dataclass(frozen=True)
class CrossValidation:
    metrics: dict[str, Any]  # as a run's, with the `intervals` of `miou` and of each class's `iou`
    folds: list[dict[str, Any]]
    images: list[dict[str, Any]]
    warnings: list[str]

    def _repr_html_(self) -> str:
        from maskline.modules.report.views import scores_view

        return scores_view(f"Cross-validation in {len(self.folds)} folds", self.metrics, self.warnings)


def cross_validate(
    data: Location | Sequence[Location] | None = None,
    folds: int = 5,
    *,
    config: Config | None = None,
    workdir: Location | None = None,
    listener: Listener = ignore,
) -> CrossValidation:
    """Scores every pair with a model that never saw it. `train.time_budget` is for all folds together."""
    config = config_with(config, data)
    with out_of_fold(config, folds, Workdir(workdir or DEFAULT_WORKDIR), listener, as_parts=True) as done:
        survey, samples = done.survey, done.survey.samples
        places = {id(sample): at for at, sample in enumerate(samples)}
        predictors = {CANDIDATE: lambda sample, _: done.predictions.of(places[id(sample)])}
        metrics, results = count_samples(predictors, survey, samples, listener)

    names = survey.require_sound().class_names
    by_file = {
        samples[at].pair.file_name(len(survey.labels)): (number, at)
        for number, fold in enumerate(done.folds)
        for at in fold
    }
    fold_of, order = np.array([by_file[image["file"]] for image in results.images]).T
    overlaps, confidence = Ratios(*results.overlaps(CANDIDATE)), config.gate.confidence
    of_class = {name: Ratios(*(array[:, [at]] for array in overlaps.arrays)) for at, name in enumerate(names)}

    def scores(images: np.ndarray) -> dict[str, Any]:
        def value(ratios: Ratios) -> float | None:
            return ratios.within(images).value if ratios.support[images].any() else None

        return {"miou": value(overlaps), "iou": {name: value(ratios) for name, ratios in of_class.items()}}

    intervals = {
        "confidence": confidence,
        "miou": confidence_interval(overlaps, results.groups, confidence),
        "iou": {name: confidence_interval(ratios, results.groups, confidence) for name, ratios in of_class.items()},
    }
    if done.budget and (steps := min(record.steps for record in done.records)) < FEW_STEPS:
        finding = f"A fold's model had only {steps} training steps, so these scores are too low."
        done.warnings.append(f"{finding} {done.more_training(steps)}")
    image_mious = image_scores(results, CANDIDATE)
    return CrossValidation(
        metrics=metrics[CANDIDATE] | {"intervals": intervals},
        folds=[
            {"fold": at + 1, "images": len(fold), "steps": record.steps, **scores(fold_of == at)}
            for at, (fold, record) in enumerate(zip(done.folds, done.records, strict=True))
        ],
        images=[
            {"image": (pair := samples[at].pair).image, "mask": pair.mask and pair.mask.path, "group": pair.group}
            | {"fold": fold + 1, "miou": score}
            for at, fold, score in sorted(zip(order.tolist(), fold_of.tolist(), image_mious.tolist(), strict=True))
        ],
        warnings=done.warnings,
    )
