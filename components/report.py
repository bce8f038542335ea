"""Report: one HTML page. It follows the Pusher, so that it tells what happened and not what was meant to."""

import json
import os
from pathlib import Path

import tensorflow as tf
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types import artifact_utils
from tfx.types.experimental.simple_artifacts import File
from tfx.types.standard_artifacts import (
    Examples,
    HyperParameters,
    Model,
    ModelBlessing,
    ModelEvaluation,
    ModelRun,
    PushedModel,
)
from tfx.utils import io_utils

from maskline.components.artifacts import model_folder, read_description, read_image_results, read_verdict
from maskline.modules import events
from maskline.modules.config.schema import Config
from maskline.modules.errors import InputError
from maskline.modules.evaluation.examples import Example
from maskline.modules.evaluation.gate.verdict import VERDICT_FILE, Verdict
from maskline.modules.evaluation.metrics import BASELINE, headline
from maskline.modules.evaluation.tfma.extractor import PredictedMasks
from maskline.modules.exports.card import read_card
from maskline.modules.report import REPORT_FILE
from maskline.modules.report.galleries import draw_galleries
from maskline.modules.report.page import Outcome, describe_decisions, render
from maskline.modules.training.job import JOB_FILE, LOG_FILE, Job
from maskline.modules.training.tracking import MlflowRun


@component
def Report(
    examples: InputArtifact[Examples],
    description: InputArtifact[HyperParameters],
    model: InputArtifact[Model],
    model_run: InputArtifact[ModelRun],
    baseline_model: InputArtifact[Model],
    evaluation: InputArtifact[ModelEvaluation],
    blessing: InputArtifact[ModelBlessing],
    pushed_model: InputArtifact[PushedModel],
    masks_folder: Parameter[str],
    report: OutputArtifact[File],
) -> None:
    data, verdict = read_description(description), read_verdict(blessing)
    results = read_image_results(evaluation, data)
    shards = sorted(map(str, Path(artifact_utils.get_split_uri([examples], "test")).iterdir()))
    records = (Example.parse(record, data) for record in tf.data.TFRecordDataset(shards, "GZIP").as_numpy_iterator())
    models = [model, baseline_model] if results.has(BASELINE) else [model]
    masks = [PredictedMasks(model_folder(model), masks_folder, data) for model in models]

    refusal = pushed_model.get_string_custom_property("refusal")
    job = json.loads(Path(model_run.uri, JOB_FILE).read_bytes())
    outcome = Outcome(
        run_id=pushed_model.get_string_custom_property("run_id"),
        version=int(pushed_model.get_string_custom_property("pushed_version") or 0) or None,
        reasons=[*verdict.reasons, *([refusal] if refusal else [])],
        about_model=describe_decisions(read_card(model_folder(model)), bool(job.get("reused_model"))),
    )
    log = [json.loads(line) for line in Path(model_run.uri, LOG_FILE).read_bytes().splitlines()]
    page = render(outcome, verdict, data, job["reasons"], log, draw_galleries(results, records, masks, data))
    io_utils.write_string_file(os.path.join(report.uri, REPORT_FILE), page)
    files = [Path(report.uri, REPORT_FILE), Path(blessing.uri, VERDICT_FILE)]
    _tell_mlflow(Path(model_run.uri, JOB_FILE), outcome, verdict, files, model_folder(model))


def _tell_mlflow(job_file: Path, outcome: Outcome, verdict: Verdict, files: list[Path], model: Path) -> None:
    runtime = Config.model_validate(verdict.provenance.get("config", {})).runtime  # the Trainer may have been cached
    if not runtime.mlflow:
        return
    job = Job.model_validate_json(job_file.read_bytes())
    status = "pushed" if outcome.version else "unchanged" if verdict.unchanged else "rejected"
    tags = {"status": status, "decision": verdict.decision, "version": outcome.version or "", "run_id": outcome.run_id}
    try:
        run = MlflowRun(job.model_copy(update={"plan": job.plan.with_settings({"runtime": runtime})}))
    except InputError as error:  # the release has happened, and stands
        events.relay(events.warning(str(error)))
        return
    run.record_release({key: str(value) for key, value in tags.items()}, headline(verdict.metrics) or {}, files, model)
