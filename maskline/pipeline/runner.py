"""One run, from checking the data to the verdict."""

import os
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from maskline.modules.config.data import Source
from maskline.modules.config.loading import load_config
from maskline.modules.config.schema import Config
from maskline.modules.data.checking import check
from maskline.modules.data.demo import write_demo
from maskline.modules.data.sources.fetching import absolute
from maskline.modules.evaluation.gate import require_comparable
from maskline.modules.events import Listener, ignore
from maskline.modules.fingerprint import fingerprint
from maskline.modules.serving.card import read_card
from maskline.modules.serving.releases import live_version, read_release
from maskline.pipeline.held_out import remember, with_held_out
from maskline.pipeline.lineage import Lineage
from maskline.pipeline.supervisor import supervise
from maskline.pipeline.workdir import DEFAULT_WORKDIR, DEMO_WORKDIR, Workdir


@dataclass(frozen=True)
class RunResult:
    run_id: str
    status: str  # pushed, rejected or unchanged
    version: int | None  # None if rejected
    model: str | None  # the served version, or a rejected candidate among the artifacts
    report: str | None
    reasons: list[str]
    metrics: dict[str, Any] | None
    baseline: int | None  # the version that was live, and that the candidate was compared with
    baseline_metrics: dict[str, Any] | None
    cached_steps: list[str]
    seconds: dict[str, float]
    workdir: str


def run(
    config: Config | None = None, workdir: str | os.PathLike[str] | None = None, listener: Listener = ignore
) -> RunResult:
    """Runs the whole pipeline; with no data, on the demo. A rejection is a result, not an exception."""
    started = time.monotonic()
    config = config or load_config()
    place = Workdir(workdir or (DEFAULT_WORKDIR if config.data.sources else DEMO_WORKDIR))
    if not config.data.sources:
        config = _with_demo(config, place)
    config = with_held_out(config, place)
    survey = check(config.data, listener)
    description = survey.require_sound()
    listener({"kind": "survey", "survey": survey})
    seconds = {"Check": round(time.monotonic() - started, 2)}

    with place.create().one_run_at_a_time(listener):
        remember(survey.borrowed, place)
        run_id = f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        live = live_version(place.serving)
        card = read_card(place.model_path()) if live else None
        if live and card and card.fingerprint == fingerprint(description.digest, config):
            Lineage(place).record_unchanged(run_id, live, read_release(place.model_path()).get("metrics"))
        else:
            if live and card:
                require_comparable(card, live, description)
            folder = place.runs / run_id
            folder.mkdir()
            listener({"kind": "launch", "log": str(folder / "pipeline.log")})
            request = {
                "run_id": run_id,
                "workdir": str(place.root),
                "config": _with_sources(config, map(absolute, config.data.sources)).model_dump(
                    mode="json", exclude_defaults=True
                ),
                "data_digest": description.digest,
            }
            seconds |= supervise(request, folder, listener)
        record = Lineage(place).run(run_id)

    return RunResult(
        run_id=run_id,
        status=record.status,
        version=record.version,
        model=str(place.model_path(record.version)) if record.version else record.candidate,
        report=None,
        reasons=record.reasons,
        metrics=record.metrics,
        baseline=record.baseline,
        baseline_metrics=record.baseline_metrics,
        cached_steps=record.cached_steps,
        seconds=seconds | {"total": round(time.monotonic() - started, 2)},
        workdir=str(place.root),
    )


def _with_sources(config: Config, sources: Iterable[Source]) -> Config:
    return config.model_copy(update={"data": config.data.model_copy(update={"sources": tuple(sources)})})


def _with_demo(config: Config, place: Workdir) -> Config:
    folder = place.create().root / "demo-data"
    with place.one_run_at_a_time(ignore):
        write_demo(folder)
    train = config.train
    if not (train.steps or train.epochs or train.time_budget):
        train = train.model_copy(update=load_config("demo").train.model_dump(exclude_defaults=True))
    return _with_sources(config, [Source(path=str(folder))]).model_copy(update={"train": train})
