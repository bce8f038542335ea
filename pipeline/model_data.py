"""Finds the data and the gate's rules that belong to a model."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from maskline.modules.config.loading import load_config
from maskline.modules.config.schema import Config
from maskline.modules.data.description import DESCRIPTION_FILE, Description
from maskline.modules.errors import InputError
from maskline.modules.evaluation.labelled_data import LabelledData, survey_for
from maskline.modules.events import Listener
from maskline.modules.inference.model import StoredModel
from maskline.modules.releases.data_history import data_history, pictures_trained_on
from maskline.modules.releases.serving_folder import live_version
from maskline.pipeline.metadata.history import History, RunRecord
from maskline.pipeline.workdir import Workdir, workdir_of

Location = str | os.PathLike[str]


def config_with(config: Config | None, data: Location | Sequence[Location] | None) -> Config:
    """Puts a `data` argument into the config, for the functions of `import maskline`."""
    config = config or load_config()
    if not data:
        return config
    paths = [data] if isinstance(data, str | os.PathLike) else data
    sources = load_config(overrides={"data.sources": list(map(str, paths))}).data.sources
    return config.with_settings({"data.sources": sources})


def newest_model(workdir: Location | None, config: Config) -> Path | None:
    """Finds the live model, or else the latest rejected one, which may need only other settings or more labels."""
    try:
        place = Workdir.existing(workdir)
    except InputError:
        return None
    if live_version(place.serving):
        return place.model_path()
    runs = [] if not any(place.runs.glob("*")) else History(place, config.runtime.metadata_store).runs()
    return next((run.candidate for run in reversed(runs) if run.candidate and run.candidate.is_dir()), None)


def training_config(model: StoredModel, workdir: Workdir, config: Config) -> Config:
    """Gives the config of the run which made the model, or else an empty one."""
    return _config_of(_run_of(model, workdir, config))


def _config_of(run: RunRecord | None) -> Config:
    return Config.model_validate(run.verdict.get("provenance", {}).get("config", {}) if run else {})


def data_and_rules(
    model: StoredModel, config: Config, workdir: Location | None, listener: Listener, untrained: bool = False
) -> tuple[LabelledData, Config]:
    """Finds a model's data and gate rules: from the config, or else its run's records, or the files that the run read.

    With `untrained`, the validation split is every image outside `test` that the model was not trained on, and that
    is no near-duplicate of one. Masks that are still as a model drew them are left out, as they would flatter it.
    """
    place = workdir_of(model.path, workdir)
    run = _run_of(model, place, config)
    trained = _config_of(run)
    stated = {key: getattr(config.gate, key) for key in config.gate.model_fields_set}
    config = config.model_copy(update={"gate": trained.gate.model_copy(update=stated)})

    if run and not config.data.all_sources and not (untrained and model.card.trained_on_validation):
        records, about = (run.outputs.get(("Ingest", name)) for name in ("records", "description"))
        if records and about and records.is_dir():
            description = Description.model_validate_json((about / DESCRIPTION_FILE).read_bytes())
            return LabelledData.of_records(records, description), config
    data = config.data if config.data.all_sources else trained.data
    if not data.all_sources:
        raise InputError(f"{model.path} needs labelled images to be checked on.\nName its data with --data.")
    try:
        survey, _ = survey_for(model.card, data, listener, data_history(place.root, model))
    except InputError as error:
        raise InputError(f"{error}\nThis needs the model's own data; --data says where that is.") from error
    samples = survey.samples
    if untrained:
        unseen = {id(sample) for sample in survey.unseen(pictures_trained_on(model, place.root))}
        drawn, sources = set(survey.model_labelled), len(data.all_sources)
        samples = [
            replace(sample, split="validation")
            for sample in samples
            if id(sample) in unseen and sample.split != "test" and sample.pair.file_name(sources) not in drawn
        ]
    return LabelledData.of_survey(survey, samples), config


def _run_of(model: StoredModel, workdir: Workdir, config: Config) -> RunRecord | None:
    with suppress(InputError):
        for run in reversed(History(Workdir.existing(workdir.root), config.runtime.metadata_store).runs()):
            if run.candidate and (run.fingerprint == model.card.fingerprint or run.candidate == model.path.absolute()):
                return run
    return None
