"""Gate: turns the Evaluator's counts into a blessing, with reasons."""

import json
import os
from pathlib import Path

from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import HyperParameters, Model, ModelBlessing, ModelEvaluation
from tfx.utils import io_utils, path_utils

from maskline.components.artifacts import live_version_in, read_description
from maskline.modules.config.schema import GateConfig
from maskline.modules.evaluation.confusion import score
from maskline.modules.evaluation.gate import Baseline, refusals, shared_classes
from maskline.modules.evaluation.tfma_counts import BASELINE, BLIND, CANDIDATE, read_confusions
from maskline.modules.serving.card import read_card


@component
def Gate(
    evaluation: InputArtifact[ModelEvaluation],
    description: InputArtifact[HyperParameters],
    model: InputArtifact[Model],
    baseline_model: InputArtifact[Model],
    settings: Parameter[str],
    blessing: OutputArtifact[ModelBlessing],
) -> None:
    data = read_description(description)
    scores = {name: score(matrix, data.class_names) for name, matrix in read_confusions(evaluation.uri).items()}
    version, baseline = live_version_in(baseline_model), None
    if version:
        live = read_card(Path(path_utils.serving_model_dir(baseline_model.uri)))
        baseline = Baseline(version, scores[BASELINE], shared_classes(live, data))
    reasons = refusals(scores[CANDIDATE], scores[BLIND], baseline, GateConfig.model_validate_json(settings))

    verdict = json.dumps(
        {
            "reasons": reasons,
            "metrics": scores[CANDIDATE],
            "baseline": version,
            "baseline_metrics": scores.get(BASELINE),
            "blind_miou": scores[BLIND]["miou"],
            "fingerprint": read_card(Path(path_utils.serving_model_dir(model.uri))).fingerprint,
        }
    )
    # The file's name and the `blessed` property are TFX's own convention.
    io_utils.write_string_file(os.path.join(blessing.uri, "NOT_BLESSED" if reasons else "BLESSED"), verdict)
    blessing.set_int_custom_property("blessed", int(not reasons))
    blessing.set_string_custom_property("verdict", verdict)
