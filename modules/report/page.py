"""Renders the report: one HTML file with no script, which loads nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import yaml

from maskline.modules import wording
from maskline.modules.data.decoding.images import DEPTH_NAMES
from maskline.modules.data.description import Description
from maskline.modules.evaluation.gate.verdict import Verdict
from maskline.modules.evaluation.metrics import leading_classes
from maskline.modules.planning.plan import SEPARATOR
from maskline.modules.report.curves import charts_of
from maskline.modules.report.findings import region_bars, slices_by_key
from maskline.modules.report.galleries import Row, legend_of
from maskline.modules.report.rendering import rendered


@dataclass(frozen=True)
class Outcome:
    run_id: str
    version: int | None  # None if the model was not published
    reasons: list[str]
    trained_in: str | None = None  # the earlier run, if this one trained nothing


def render(
    outcome: Outcome,
    verdict: Verdict,
    data: Description,
    plan: Sequence[Sequence[str]] = (),
    log: list[dict[str, Any]] | None = None,
    galleries: Mapping[str, list[Row]] | None = None,
) -> str:
    metrics, live, config = verdict.metrics or {}, verdict.baseline_metrics, verdict.provenance.get("config")
    return rendered(
        "report.html",
        outcome=outcome,
        verdict=verdict,
        metrics=metrics,
        live=live,
        data=data,
        written=f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
        difference=verdict.difference
        and wording.describe_difference(verdict.difference.model_dump(), verdict.baseline or 0),
        latency=verdict.latency and wording.describe_latency(verdict.latency.model_dump()),
        leading=leading_classes(metrics) if metrics else [],
        bars=region_bars(metrics, live),
        slices=slices_by_key(metrics),
        charts=charts_of(log or []),
        depth=DEPTH_NAMES[data.dtype],
        legend=legend_of(data),
        plan=[(choice.split(SEPARATOR), reason) for choice, reason in plan],
        config=config and yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
        galleries=galleries or {},
    )
