"""Where a version came from: its data, config, plan, code and evaluation, and what changed since the one before."""

import json
from typing import Any

from maskline.modules.data.survey.inventory import INVENTORY_FILE, Entry, changes, read_inventory
from maskline.modules.errors import InputError
from maskline.modules.releases.serving_folder import Release, live_release, live_version, versions
from maskline.pipeline.metadata.history import History, RunRecord

_SHOWN = {
    "version",
    "action",
    "time",
    "run_id",
    "fingerprint",
    "baseline",
    "restores",
    "reason",
    "overruled",
    "reference",
    "references",
}


def lineage_of(history: History, version: int | None = None) -> dict[str, Any]:
    """By default, of the live version."""
    serving, releases = history.workdir.serving, history.releases.all()
    by_version, live, kept = {own.version: own for own in releases}, live_version(serving), versions(serving)
    if not releases:
        history.workdir.model_path()  # says that there is none
    release = by_version.get(version or live or 0)
    if release is None:
        raise InputError(
            f"There has been no version {version or live}.\nChoose from: {', '.join(map(str, by_version))}."
        )

    serves = live_release(serving)

    def entry(own: Release) -> dict[str, Any]:
        out = bool(serves and serves.withdrawal_of(own.fingerprint))
        state = {"live": own.version == live, "withdrawn": out, "removed": own.version not in kept}
        return own.model_dump(include=_SHOWN) | state | {"miou": (own.metrics or {}).get("miou")}

    run = _run_of(history, release)
    verdict = run.verdict if run else {}
    before, now = _inventory(_run_of(history, by_version.get(release.baseline or 0))), _inventory(run)
    job = run and run.outputs.get(("Trainer", "model_run"))
    planned = json.loads((job / "job.json").read_bytes()) if job and (job / "job.json").exists() else None
    evaluation = ("metrics", "baseline", "baseline_metrics", "difference", "reference", "reasons", "warnings")
    return entry(release) | {
        **{name: verdict.get("provenance", {}).get(name) for name in ("data_digest", "config", "code")},
        "pairs": len(now) if now else None,
        "plan": planned and {key: planned["plan"][key] for key in ("model", "train", "runtime", "seed")},
        "plan_reasons": planned and dict(planned["reasons"]),
        "evaluation": {name: verdict.get(name) for name in evaluation} if verdict else None,
        "report": run and run.report,
        "changes": changes(before, now) if before and now else None,
        "history": [entry(own) for own in releases],
    }


def _run_of(history: History, release: Release | None) -> RunRecord | None:
    """None for a model that came from elsewhere."""
    try:
        return history.run(release.run_id) if release and release.run_id else None
    except InputError:
        return None


def _inventory(run: RunRecord | None) -> list[Entry] | None:
    folder = run and run.outputs.get(("Ingest", "inventory"))
    return read_inventory(folder) if folder and (folder / INVENTORY_FILE).exists() else None
