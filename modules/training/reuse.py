"""A run that changes only thresholds or smallest regions takes its weights from an earlier one."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskline.modules.config.user_code import import_functions
from maskline.modules.data.description import Description
from maskline.modules.errors import InputError
from maskline.modules.events import Listener
from maskline.modules.exports.card import Card, read_card
from maskline.modules.exports.saved_model import stored_weights
from maskline.modules.planning.fingerprint import fingerprint, weights_fingerprint
from maskline.modules.releases.integrity import damage_of
from maskline.modules.releases.serving_folder import read_release, versions
from maskline.modules.training.checkpoints import write_whole
from maskline.modules.training.export import export_tuned
from maskline.modules.training.input.records import Records, list_files
from maskline.modules.training.job import FINISHED_FILE, JOB_FILE, LOG_FILE, Job, training_folder
from maskline.modules.training.setup.job_planner import config_of
from maskline.modules.training.validation.validator import Validator


def job_with_earlier_weights(arguments: Any) -> Job | None:
    """`arguments` are those of TFX's run_fn. None if no stored model has the weights that they ask for."""
    settings, description = arguments.custom_config, Description.model_validate(arguments.hyperparameters)
    config = config_of(arguments)
    stamp, wanted = fingerprint(description.digest, config), weights_fingerprint(description.digest, config)
    for model, card in _models_with(wanted, Path(settings["serving"]), Path(settings["training"])):
        if card.fingerprint == stamp:  # which resumes from its own checkpoints
            continue
        with suppress(OSError, ValueError):
            folder = training_folder(settings["training"], card.fingerprint)
            earlier = Job.model_validate_json((folder / JOB_FILE).read_bytes())
            decisions = config.model.model_dump(include={"thresholds", "min_region"})
            stated = {
                "model": earlier.plan.model.model_copy(update=decisions),
                "gate": config.gate,
                "runtime": earlier.plan.runtime.model_copy(update={"code_folders": config.runtime.code_folders}),
            }
            changes = {
                "plan": earlier.plan.model_copy(update=stated),
                "card": card.model_copy(update={"fingerprint": stamp, "thresholds": {}, "min_region": {}}),
                "train_files": list_files(arguments.train_files),
                "validation_files": list_files(arguments.eval_files),
                "folder": str(training_folder(settings["training"], stamp)),
                "export_folder": arguments.serving_model_dir,
                "reused_model": str(model),
            }
            return earlier.model_copy(update=changes)
    return None


def _models_with(weights: str, serving: Path, training: Path) -> Iterator[tuple[Path, Card]]:
    """The versions, newest first, and then the models that were never released."""
    models = [serving / str(version) for version in reversed(versions(serving))]
    for finished in sorted(training.glob(f"*/{FINISHED_FILE}")):
        with suppress(OSError, ValueError, KeyError):
            models.append(Path(json.loads(finished.with_name(JOB_FILE).read_bytes())["export_folder"]))
    for model in models:
        with suppress(InputError):  # it is damaged, or `clean` has removed it
            if (card := read_card(model)).weights_fingerprint == weights and not damage_of(
                model, read_release(model, 0)
            ):
                yield model, card


def export_again(job: Job, listener: Listener) -> None:
    assert job.reused_model
    text = "  Only thresholds or smallest regions have changed, so the weights of an earlier run are used again."
    listener({"kind": "note", "text": text})
    import_functions(job.plan)
    validator = Validator(job, None, Records(job, job.validation_files, training=False))
    metrics = validator(stored_weights(Path(job.reused_model)))
    export_tuned(job, validator.network, job.card, validator.seen_with(validator.weights()), listener)
    write_whole(
        job.path(LOG_FILE), json.dumps({"kind": "reuse", "step": 0, "model": job.reused_model}).encode() + b"\n"
    )
    times = dict.fromkeys(("steps", "seconds", "encoding_seconds", "input_wait", "recoveries"), 0)
    write_whole(job.path(FINISHED_FILE), json.dumps(times | {"metrics": metrics}).encode())
