"""Judges one model against another by the gate's rules, and changes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from maskline.modules.config.schema import Config
from maskline.modules.data.labels.mapping import match_classes
from maskline.modules.data.survey.inventory import inventory
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.environment import tensorflow_silenced
from maskline.modules.errors import InputError
from maskline.modules.evaluation.gate.decision import decide
from maskline.modules.evaluation.gate.measures import Rival
from maskline.modules.evaluation.gate.verdict import shared_classes
from maskline.modules.evaluation.labelled_data import describe_seen, require_comparable, samples_to_score, survey_for
from maskline.modules.evaluation.metrics import BASELINE, CANDIDATE
from maskline.modules.evaluation.scoring import MaskFolder, Predictor, count_samples, predictor_of
from maskline.modules.events import Listener, Warnings, ignore
from maskline.modules.exports.card import CARD_FILE
from maskline.modules.exports.export_file import GRAPH_FILE
from maskline.modules.inference.model import Model, StoredModel
from maskline.modules.mounts import is_remote, mounted
from maskline.modules.releases.data_history import data_history, pictures_seen_by
from maskline.modules.releases.serving_folder import releases_in
from maskline.modules.releases.training_record import TrainingRecord
from maskline.modules.releases.upgrades import training_record
from maskline.modules.releases.verdicts import learned_classes
from maskline.pipeline.metadata.history import History
from maskline.pipeline.model_data import Location, config_with
from maskline.pipeline.workdir import DEFAULT_WORKDIR, Workdir, find_model, workdir_of

Side = StoredModel | Path  # a model, or a folder of masks


@dataclass(frozen=True)
class Comparison:
    decision: str  # passed, worse, undecided or below_floor
    split: str  # the pairs that were scored: a split, `all`, or `unseen` by either model
    pairs: int
    metrics: dict[str, Any]
    baseline_metrics: dict[str, Any]
    difference: dict[str, Any] | None = None
    reasons: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    not_judged: list[str] = field(default_factory=list)
    checks: list[dict[str, Any]] = field(default_factory=list)

    def _repr_html_(self) -> str:
        from maskline.modules.report.views import scores_view

        notes = [*self.reasons, *self.advice, *self.warnings]
        return scores_view(f"The decision: {self.decision}", self.metrics, notes, self.baseline_metrics)


def compare(
    a: Location | int,
    b: Location | int,
    data: Location | Sequence[Location] | None = None,
    config: Config | None = None,
    workdir: Location | None = None,
    split: str | None = None,
    listener: Listener = ignore,
) -> Comparison:
    """Says whether `a` may replace `b`. Each is a version, a run's id, a model, or a folder of masks.

    >>> compare("their-masks", 3, data="my-parts").decision
    'undecided'
    """
    config, listener = config_with(config, data), Warnings(listener)
    if not config.data.all_sources:
        raise InputError("No labelled data is named, to compare the two on.\nGive --data a folder of images and masks.")
    names = {CANDIDATE: str(a), BASELINE: str(b)}
    sides = {role: _find(name, workdir, config) for role, name in names.items()}
    models = {role: side for role, side in sides.items() if isinstance(side, StoredModel)}
    homes = {role: workdir_of(model.path, workdir).root for role, model in models.items()}
    if lead := next((role for role in (BASELINE, CANDIDATE) if role in models), None):
        card, history = models[lead].card, data_history(homes[lead], models[lead])
    else:
        card, history = None, data_history(Workdir(workdir or DEFAULT_WORKDIR).root)
    survey, trained_on = survey_for(card, config.data, listener, history)
    description = survey.require_sound()
    for model in models.values():
        require_comparable(model.card, survey, config.data)

    seen = {role: pictures_seen_by(model, homes[role]) for role, model in models.items()}
    split, samples = samples_to_score(survey, split, trained_on, frozenset().union(*seen.values()))
    with tensorflow_silenced():
        predictors = {role: _predictor(side, survey, samples) for role, side in sides.items()}
        metrics, results = count_samples(predictors, survey, samples, listener, with_blind=True)

    rival = Rival(BASELINE, names[BASELINE], list(range(len(description.classes))))
    if other := models.get(BASELINE):
        before = training_record(homes[BASELINE], other.path, other.card.fingerprint)
        today = TrainingRecord.of(list(inventory(survey)), description, config)
        judged = today.tested_alike(before)[0] if before else frozenset[str]()
        version = int(names[BASELINE]) if names[BASELINE] == other.path.name and other.path.name.isdigit() else None
        name = f"version {version}" if version else names[BASELINE]
        rival = Rival(BASELINE, name, shared_classes(other.card, description), version, judged)
        if ours := models.get(CANDIDATE):  # the images that are scored may lack a class, so the models are asked
            matches = zip(other.card.classes, match_classes(other.card.classes, ours.card.classes), strict=True)
            learned = learned_classes(other.card, before)
            rival = replace(
                rival, lost_classes=tuple(info.name for info, at in matches if at is None and info in learned)
            )
    rival = replace(rival, only_parts=any(model.card.task == "anomalies" for model in models.values()))
    card = models[CANDIDATE].card if CANDIDATE in models else None
    verdict = decide(metrics, results, description, [rival], config.gate, card)
    flattered = [describe_seen(f"The model {names[role]}", pictures, samples) for role, pictures in seen.items()]
    fields = verdict.model_dump(mode="json", include=set(Comparison.__annotations__))
    fields["warnings"] = [*listener.texts, *filter(None, flattered), *verdict.warnings]
    return Comparison(split=split, pairs=len(samples), **fields)


def _find(name: str, workdir: Location | None, config: Config) -> Side:
    given = Path(mounted(name)).expanduser()
    if name.isdigit() or given.exists() or is_remote(name):
        path = find_model(name, workdir)
        is_model = name.isdigit() or path.is_file() or any((path / file).exists() for file in (CARD_FILE, GRAPH_FILE))
        return StoredModel.read(path) if is_model else given
    try:
        place = Workdir.existing(workdir)
        run = History(place, config.runtime.metadata_store).run(name)
    except InputError as error:
        raise InputError(f"{name} is not a file or a folder, and no run of that name was found.\n{error}") from error
    if run.candidate and run.candidate.is_dir():
        return StoredModel.read(run.candidate)
    served = [release.version for release in releases_in(place.serving) if release.fingerprint == run.fingerprint]
    if not served:
        raise InputError(
            f"Run {run.run_id} has no model on the disk: it did not finish training, or `maskline clean` removed it.\n"
            "`maskline runs` lists the other runs."
        )
    return StoredModel.read(place.model_path(served[-1]))


def _predictor(side: Side, survey: Survey, samples: list[Sample]) -> Predictor:
    if isinstance(side, Path):
        return MaskFolder(side, survey, samples)
    return predictor_of(Model(side), survey)
