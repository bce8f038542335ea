"""`tune`: what least scores, or thresholds and smallest regions, trade on images that a model has not learned from."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from maskline.modules.config.gate import GateConfig
from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.environment import in_threads, usable_cores
from maskline.modules.errors import InputError
from maskline.modules.evaluation.labelled_data import Labelled, LabelledData
from maskline.modules.evaluation.operating_points import (
    MIN_REGIONS,
    THRESHOLDS,
    Aim,
    Curve,
    ObjectCurve,
    Point,
    aimed_score,
    least_score,
    point_at,
)
from maskline.modules.events import Listener, Warnings, ignore
from maskline.modules.exports.card import Card, Evidence
from maskline.modules.files import require_reachable, write_atomically
from maskline.modules.inference.model import Model, StoredModel, with_decisions
from maskline.modules.inference.scenes import Scene
from maskline.modules.report.views import draw_trade_off
from maskline.modules.tasks import task_of
from maskline.modules.tasks.counts import translation
from maskline.modules.tasks.decoding import MaskBuilder
from maskline.modules.wording import counted, share_interval
from maskline.pipeline.model_data import Location, config_with, data_and_rules, newest_model
from maskline.pipeline.workdir import find_model, workdir_of

Trial = tuple[list[Point], Point, Point | None]  # all that were tried, the model's own, and the chosen one

_PLOT_FILE = "tune.svg"
_FALSE_ALARMS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3)
_FEW = 20  # regions or clean images


@dataclass(frozen=True)
class TuneResult:
    model: str
    images: int
    aim: dict[str, float | None]
    curve: list[dict[str, Any]]  # a point for each least score, or for each threshold and smallest region
    current: dict[str, Any]  # the point of the model's own settings
    chosen: dict[str, Any] | None
    settings: dict[str, Any] | None  # of that point, for `run`; None if none meets the aim, empty for the current
    plot: str
    warnings: list[str]
    intervals: dict[str, tuple[float, float]]  # 95%, of the chosen point's `recall` and `false_alarm_rate`

    def _repr_html_(self) -> str:
        from maskline.modules.report.views import plot_view

        if self.settings:
            title = "Suggested settings"
        elif self.chosen:
            title = "The model's own settings are best"
        else:
            title = "No settings meet the aim"
        return plot_view(title, self.settings or {}, Path(self.plot), self.warnings)


def tune(
    min_recall: float | None = None,
    max_false_alarms: float | None = None,
    *,
    model: Location | int | None = None,
    data: Location | Sequence[Location] | None = None,
    config: Config | None = None,
    workdir: Location | None = None,
    plot: Location | None = None,
    listener: Listener = ignore,
) -> TuneResult:
    """Finds the settings that meet an aim. Both aims are shares: of defects found, and of clean images flagged.

    With neither, it aims at the gate's floors. With none of those, it chooses as `run` does.
    """
    for name, share in (("min_recall", min_recall), ("max_false_alarms", max_false_alarms)):
        if share is not None and not 0 <= share <= 1:
            raise InputError(f"{name} is {share}, but it is a share.\nGive a number from 0 to 1, such as 0.9 for 90%.")
    config, listener = config_with(config, data), Warnings(listener)
    newest = newest_model(workdir, config) if model is None else None
    stored = StoredModel.read(newest or find_model(None if model is None else str(model), workdir))
    labelled, config = data_and_rules(stored, config, workdir, listener, untrained=True)
    aim, images = Aim(min_recall, max_false_alarms) or Aim.of(config.gate), labelled.description.splits["validation"]
    home = workdir_of(stored.path, workdir).root
    path = Path(plot).expanduser() if plot else (home if home.is_dir() else Path.cwd()) / _PLOT_FILE
    require_reachable(path)
    if evidence := _evidence_to_tune_on(stored.card, labelled.description, aim):
        if images and stored.card.trained_on_validation:  # then all of them are new to it
            evidence = _with_new_parts(evidence, stored, labelled, listener)
        images = len(evidence.good) + len(evidence.defective)
        points, current, chosen = _try_on_parts(evidence, stored.card.min_score or 0.0, aim)
    elif not images:
        raise InputError(
            f"There is no image to tune {stored.path} on: it was trained on its validation images too, as models from "
            "few labels are. Figures from those images would promise too much.\n"
            "Add newly labelled images. Or keep the validation images apart, and tune that model: "
            "`maskline run --set train.validation_until=1`"
        )
    elif stored.card.objects and labelled.description.has_objects and not aim:
        points, current, chosen = _try_on_objects(stored, labelled, listener)
    else:
        points, current, chosen = _try_on_regions(stored, labelled, aim, listener)

    write_atomically(path, draw_trade_off(points, current, chosen))
    return TuneResult(
        model=str(stored.path),
        images=images,
        aim=asdict(aim),
        curve=[asdict(point) for point in points],
        current=asdict(current),
        chosen=asdict(chosen) if chosen else None,
        settings={} if chosen is current else _settings(chosen) if chosen else None,
        plot=os.fspath(path),
        warnings=[*listener.texts, *_warnings(aim, current, config.gate)],
        intervals=_intervals(chosen),
    )


def _evidence_to_tune_on(card: Card, data: Description, aim: Aim) -> Evidence | None:
    """Gives the scores that set the model's least score.

    A model from many labels has good outlines, so thresholds suit it for a recall, as in `run`, and for other data.
    """
    wants_images = not card.trained_on_validation and (aim.min_recall is not None or data.digest != card.data_digest)
    return None if card.min_score is None or (wants_images and data.splits["validation"]) else card.evidence


def _with_new_parts(evidence: Evidence, stored: StoredModel, labelled: LabelledData, listener: Listener) -> Evidence:
    good, defective = [*evidence.good], [*evidence.defective]
    for pair, (builder,) in _drawn(stored, labelled, listener, thresholds=()):
        if classes := np.setdiff1d(pair.mask, [IGNORE]).tolist():
            (good if classes == [labelled.description.background] else defective).append(builder.score.value)
    return Evidence(good=tuple(sorted(good)), defective=tuple(sorted(defective)))


def _try_on_parts(evidence: Evidence, min_score: float, aim: Aim) -> Trial:
    points = [point_at(evidence, least_score(evidence, share)) for share in _FALSE_ALARMS]
    current = point_at(evidence, min_score)
    if aim.min_recall is None:
        chosen: Point | None = point_at(evidence, aimed_score(evidence, aim)[0])
    else:
        chosen = aim.best_of(point_at(evidence, score) for score in evidence.defective)
    return points, current, current if chosen == current else chosen


def _settings(point: Point) -> dict[str, Any]:
    if point.unit == "part":
        return {"model.min_score": point.min_score}
    return {"model.thresholds": point.threshold, "model.min_region": point.min_region}


def _intervals(point: Point | None) -> dict[str, tuple[float, float]]:
    counts = (
        {"recall": (point.found, point.regions), "false_alarm_rate": (point.false_alarms, point.clean_images)}
        if point
        else {}
    )
    return {name: share_interval(part, whole) for name, (part, whole) in counts.items() if whole}


def _drawn(
    stored: StoredModel, data: LabelledData, listener: Listener, thresholds: Sequence[float] = THRESHOLDS
) -> Iterator[tuple[Labelled, list[MaskBuilder]]]:
    """Predicts each validation pair with the model's own settings, and then with each threshold."""
    lanes = min(usable_cores(), 4)
    model = Model(stored, lanes=lanes)
    cards = [stored.card, *(with_decisions(stored.card, threshold, 0) for threshold in thresholds)]

    def predict(pair: Labelled) -> tuple[Labelled, list[MaskBuilder]]:
        builders = [task_of(card).decoder(card) for card in cards]
        for logits in model.logits(Scene.of(pair.image, model.card)):
            for builder in builders:
                builder.add(logits)
        return pair, builders

    return in_threads(predict, data.spread("validation", "Predicting", listener), lanes)


def _try_on_objects(stored: StoredModel, labelled: LabelledData, listener: Listener) -> Trial:
    columns = translation(stored.card.classes, labelled.description.classes)
    current, curve = ObjectCurve([None], [None]), ObjectCurve(THRESHOLDS, MIN_REGIONS)
    for pair, builders in _drawn(stored, labelled, listener):
        predictions = ((columns[builder.mask()], np.concatenate(list(builder.numbers()))) for builder in builders)
        current.add(pair.labels, [next(predictions)])
        curve.add(pair.labels, predictions)
    (now,) = current.points()
    return curve.points(), now, curve.best(now)


def _try_on_regions(stored: StoredModel, labelled: LabelledData, aim: Aim, listener: Listener) -> Trial:
    data = labelled.description
    columns = translation(stored.card.classes, data.classes)
    scored = [*data.is_foreground, True]  # the last stands for classes that the data lacks
    current, curve = Curve(scored, [None], [None]), Curve(scored, THRESHOLDS, MIN_REGIONS)
    for pair, builders in _drawn(stored, labelled, listener):
        truth, masks = pair.mask, (columns[builder.mask()] for builder in builders)
        current.add(truth, [next(masks)])
        curve.add(truth, masks)
    return curve.points(), current.points()[0], curve.best(aim, small_area=data.small_area(data.foreground_names))


def _warnings(aim: Aim, point: Point, rules: GateConfig) -> list[str]:
    warnings = []
    if point.unit == "part":  # its intervals show how few parts there are
        if not point.regions:
            warnings.append(
                "Only false alarms can be promised. To see how many defects are caught, "
                "give --data labelled defects that the model has not learned from."
            )
        elif rules.min_region_recall:
            warnings.append(
                "This recall counts flagged parts. gate.min_region_recall counts regions, of which a tenth must be "
                "marked, so the gate may find a lower one."
            )
    elif aim.max_false_alarms is not None and not point.clean_images:
        warnings.append("No validation image is clean, so false alarms can't be counted. Add images with no region.")
    elif point.unit == "object" and point.regions < _FEW:
        warnings.append(f"The figures rest on only {counted(point.regions, 'object')}, so new images may differ.")
    elif point.regions < _FEW or (aim.max_false_alarms is not None and point.clean_images < _FEW):
        warnings.append(
            f"The figures rest on only {counted(point.regions, 'region')} and "
            f"{counted(point.clean_images, 'clean image')}, so new images may score quite differently."
        )
    return warnings
