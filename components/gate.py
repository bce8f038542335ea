"""Gate: turns the Evaluator's counts into a blessing, with reasons."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path

from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.experimental.simple_artifacts import Dataset
from tfx.types.standard_artifacts import (
    ExampleAnomalies,
    ExampleStatistics,
    HyperParameters,
    Model,
    ModelBlessing,
    ModelEvaluation,
)
from tfx.utils import io_utils

from maskline.components.artifacts import model_folder, read_description, read_image_results, references_in, version_in
from maskline.components.statistics_gen import ranges_in, shifts_in
from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.data.survey.inventory import UNLABELLED_FILE, Findings, read_inventory
from maskline.modules.evaluation.gate.verdict import VERDICT_FILE, Latency
from maskline.modules.evaluation.metrics import BASELINE, reference_role, volume_scores
from maskline.modules.evaluation.tfma.metric import read_metrics
from maskline.modules.exports.card import read_card
from maskline.modules.exports.export_file import WEIGHTS_FILE, checksums_of
from maskline.modules.files import code_version
from maskline.modules.inference.latency import milliseconds_of_stored
from maskline.modules.releases.serving_folder import SEEN_FILE, read_seen
from maskline.modules.releases.training_record import TRAINING_FILE, TrainingRecord
from maskline.modules.releases.verdicts import Candidate, Released, judge
from maskline.modules.training.job import training_warnings
from maskline.modules.wording import format_milliseconds


def _latency(model: Path, live: Path | None, data: Description) -> Latency:
    ours = milliseconds_of_stored(model, data.median_size)
    theirs = milliseconds_of_stored(live, data.median_size) if live else None
    return Latency(size=data.median_size, milliseconds=ours, baseline_milliseconds=theirs)


def _over_the_limit(latency: Latency, config: Config) -> Iterator[str]:
    """Warns if the model was too slow. That rejects nothing: the plan met the limit, and the machine may be busy."""
    if latency.milliseconds > (config.model.max_milliseconds or math.inf):
        yield (
            f"The model took {format_milliseconds(latency.milliseconds)} for an image just now, and model.max_latency "
            f"is {config.model.max_latency}. Check it on an idle machine with `maskline benchmark --model`."
        )


@component
def Gate(
    evaluation: InputArtifact[ModelEvaluation],
    description: InputArtifact[HyperParameters],
    inventory: InputArtifact[Dataset],
    model: InputArtifact[Model],
    baseline_model: InputArtifact[Model],
    reference_model: InputArtifact[Model],
    statistics: InputArtifact[ExampleStatistics],
    anomalies: InputArtifact[ExampleAnomalies],
    settings: Parameter[str],
    earlier_warnings: Parameter[str],
    blessing: OutputArtifact[ModelBlessing],
) -> None:
    data, config = read_description(description), Config.model_validate_json(settings)
    earlier = {
        reference_role(number): Released.read(folder, number)
        for number, folder in references_in(reference_model).items()
    }
    if version := version_in(baseline_model):
        earlier[BASELINE] = Released.read(model_folder(baseline_model), version)
    entries, folder = read_inventory(Path(inventory.uri)), model_folder(model)
    record = TrainingRecord.of(entries, data, config).model_copy(update={"ranges": ranges_in(statistics)})
    live_record, files = earlier[BASELINE].record if version else None, [entry["file"] for entry in entries]
    card = read_card(folder)
    candidate = Candidate(card.fingerprint, record, files, checksums_of(folder).get(WEIGHTS_FILE), card)
    metrics, results = read_metrics(evaluation.uri, data), read_image_results(evaluation, data)
    for role in filter(results.has, metrics):
        metrics[role] |= volume_scores(results, role, data)
    verdict = judge(candidate, metrics, results, data, earlier, config.gate)
    provenance = {"data_digest": data.digest, "config": json.loads(settings), "code": code_version()}
    latency = _latency(folder, model_folder(baseline_model) if BASELINE in metrics else None, data)
    earlier_texts = json.loads(earlier_warnings)
    if earlier_texts is None:  # no launcher has listened, and then Ingest was not cached
        earlier_texts = Findings.read(Path(inventory.uri)).warnings
    texts = [*earlier_texts, *training_warnings(folder), *verdict.warnings, *_over_the_limit(latency, config)]
    warnings = [*dict.fromkeys(texts), *shifts_in(anomalies, record.ranges, live_record.ranges if live_record else {})]
    verdict = verdict.model_copy(update={"provenance": provenance, "latency": latency, "warnings": warnings})

    seen = {entry["image"] for entry in entries if entry["split"] != "test"}
    if card.is_taught:
        seen.update(Path(inventory.uri, UNLABELLED_FILE).read_text().split())
    if start := config.train.initial_weights:  # it has also learned from all that its parent did
        seen |= read_seen(model_folder(baseline_model) if start == "live" else Path(start))
    blessed = not (verdict.reasons or verdict.unchanged)
    contents = {
        VERDICT_FILE: verdict.model_dump_json(),
        SEEN_FILE: "".join(f"{picture}\n" for picture in sorted(seen)),
        TRAINING_FILE: record.model_dump_json(),
        "BLESSED" if blessed else "NOT_BLESSED": "",  # TFX's own convention, as is the property
    }
    for name, content in contents.items():
        io_utils.write_string_file(os.path.join(blessing.uri, name), content)
    blessing.set_int_custom_property("blessed", int(blessed))
    blessing.set_string_custom_property("verdict", verdict.brief().model_dump_json())
