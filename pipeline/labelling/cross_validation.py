"""`cross-validate`: a score from every pair, for a set that is too small to spare many for testing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from maskline.modules.config.schema import Config
from maskline.modules.evaluation.counts import Predicted
from maskline.modules.evaluation.gate.bootstrap import Ratios, own_interval
from maskline.modules.evaluation.image_results import CANDIDATE
from maskline.modules.evaluation.scoring import count_samples
from maskline.modules.events import Listener, ignore
from maskline.modules.labelling.findings import FEW_STEPS
from maskline.modules.report.galleries import image_scores
from maskline.pipeline.labelling.out_of_fold import out_of_fold
from maskline.pipeline.model_data import Location, config_with
from maskline.pipeline.workdir import DEFAULT_WORKDIR, Workdir


@dataclass(frozen=True)
class CrossValidation:
    metrics: dict[str, Any]  # as a run's, with the `intervals` of `miou` and of each class's `iou`
    folds: list[dict[str, Any]]
    images: list[dict[str, Any]]
    warnings: list[str]

    def _repr_html_(self) -> str:
        from maskline.modules.report.notebook import scores_view

        return scores_view(f"Cross-validation in {len(self.folds)} folds", self.metrics, self.warnings)


def cross_validate(
    data: Location | Sequence[Location] | None = None,
    folds: int = 5,
    *,
    config: Config | None = None,
    workdir: Location | None = None,
    listener: Listener = ignore,
) -> CrossValidation:
    """`train.time_budget` is for all folds together."""
    config = config_with(config, data)
    with out_of_fold(config, folds, Workdir(workdir or DEFAULT_WORKDIR), listener) as done:
        survey, samples = done.survey, done.survey.samples
        places = {id(sample): at for at, sample in enumerate(samples)}
        predictors = {CANDIDATE: lambda sample, _: Predicted(done.predictions.mask(places[id(sample)]))}
        metrics, results = count_samples(predictors, survey, samples, listener)

    names = survey.require_sound().class_names
    by_file = {
        samples[at].pair.file_name(len(survey.labels)): (own, at) for own, fold in enumerate(done.folds) for at in fold
    }
    fold_of, order = np.array([by_file[image["file"]] for image in results.images]).T
    overlaps, confidence = Ratios(*results.overlaps(CANDIDATE)), config.gate.confidence
    of_class = {name: Ratios(*(own[:, [at]] for own in overlaps.arrays)) for at, name in enumerate(names)}

    def scores(images: np.ndarray) -> dict[str, Any]:
        def value(ratios: Ratios) -> float | None:
            return ratios.within(images).value if ratios.support[images].any() else None

        return {"miou": value(overlaps), "iou": {name: value(own) for name, own in of_class.items()}}

    intervals = {
        "confidence": confidence,
        "miou": own_interval(overlaps, results.groups, confidence),
        "iou": {name: own_interval(own, results.groups, confidence) for name, own in of_class.items()},
    }
    if done.budget and (steps := min(record.steps for record in done.records)) < FEW_STEPS:
        finding = f"A fold's model had only {steps} training steps, so these scores are too low."
        done.warnings.append(f"{finding} {done.more_training(steps)}")
    own_scores = image_scores(results, CANDIDATE)
    return CrossValidation(
        metrics=metrics[CANDIDATE] | {"intervals": intervals},
        folds=[
            {"fold": at + 1, "images": len(fold), "steps": record.steps, **scores(fold_of == at)}
            for at, (fold, record) in enumerate(zip(done.folds, done.records, strict=True))
        ],
        images=[
            {"image": (pair := samples[at].pair).image, "mask": pair.mask and pair.mask.path, "group": pair.group}
            | {"fold": fold + 1, "miou": score}
            for at, fold, score in sorted(zip(order.tolist(), fold_of.tolist(), own_scores.tolist(), strict=True))
        ],
        warnings=done.warnings,
    )
