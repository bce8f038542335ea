"""Completes what the first release stored, so that all other code sees one form.

The metadata store is not asked, since a rollback must work without it.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskline.modules.config.gate import MOST_REFERENCES, GateConfig
from maskline.modules.config.schema import Config
from maskline.modules.data.description import DESCRIPTION_FILE, Description
from maskline.modules.data.survey.inventory import read_inventory
from maskline.modules.errors import InputError
from maskline.modules.evaluation.gate.verdict import VERDICT_FILE, Verdict
from maskline.modules.evaluation.metrics import headline
from maskline.modules.exports.card import CARD_FILE, Card, read_card
from maskline.modules.exports.export_file import WEIGHTS_FILE, checksums_of
from maskline.modules.mounts import mounted
from maskline.modules.planning.fingerprint import resolved_settings
from maskline.modules.releases.serving_folder import Release, Withdrawal, read_seen, releases_in, versions
from maskline.modules.releases.training_record import (
    Change,
    RecordedPair,
    TrainingRecord,
    change_between,
    read_training_record,
)

_FIRST_SERVING_IMAGE = "us-docker.pkg.dev/vertex-ai/prediction/tf2-cpu.2-15:latest"
_UNREADABLE = (OSError, ValueError, KeyError)  # a killed step leaves folders that look whole


def training_record(workdir: Path, model: Path, fingerprint: str) -> TrainingRecord | None:
    """Finds a model's training record. `model` is its folder, which `clean` may have removed."""
    if record := read_training_record(model):
        return record
    provenance = next(_provenances(workdir, fingerprint), {})
    config = Config.model_validate(provenance.get("config", {}))
    for path in workdir.glob(f"artifacts/Ingest/description/*/{DESCRIPTION_FILE}") if provenance else ():
        with suppress(*_UNREADABLE):
            data = Description.model_validate_json(path.read_bytes())
            if data.digest == provenance["data_digest"]:
                return TrainingRecord.of(read_inventory(path.parents[2] / "inventory" / path.parent.name), data, config)
    # A cluster keeps its artifacts elsewhere. What is left is the list of the pictures that the model learned from.
    if not ((model / CARD_FILE).exists() and (seen := read_seen(model))):
        return None
    pairs = tuple(RecordedPair(image=image, split="train") for image in sorted(seen))
    settings = resolved_settings(config) if provenance else {}
    return TrainingRecord(classes=read_card(model).classes, pairs=pairs, settings=settings)


def _provenances(workdir: Path, fingerprint: str) -> Iterator[dict[str, Any]]:
    blessings = list(workdir.glob("artifacts/Gate/blessing/*"))
    for result in workdir.glob("runs/*/result.json"):  # of a cluster's runs
        with suppress(*_UNREADABLE):
            blessings.append(Path(mounted(json.loads(result.read_bytes())["origin"]["blessing"])))
    for blessing in blessings:
        with suppress(*_UNREADABLE):
            verdict = json.loads((blessing / "verdict.json").read_bytes())
            if verdict["fingerprint"] == fingerprint:
                yield verdict["provenance"]


def record_of(serving: Path, release: Release | Withdrawal) -> TrainingRecord | None:
    return training_record(serving.parent, serving / str(release.version), release.fingerprint)


def with_change(withdrawal: Withdrawal, serving: Path) -> Withdrawal:
    """Adds a withdrawal's weights and its change, as far as they can be found. The first release stored neither."""
    if withdrawal.change is not None:
        return withdrawal
    releases = releases_in(serving)
    withdrawn = next((release for release in releases if release.version == withdrawal.version), None)
    first = (
        withdrawn.restores
        if withdrawn and withdrawn.action == "rollback" and withdrawn.restores
        else withdrawal.version
    )
    others = [release for release in releases if release.fingerprint != withdrawal.fingerprint]
    # The one that it replaced. If `clean` has left no earlier one, the rollback's copy of it is the next.
    replaced = next((release for release in reversed(others) if release.version < first), others[0] if others else None)
    before, after = replaced and record_of(serving, replaced), record_of(serving, withdrawal)
    checksums = (withdrawn and withdrawn.checksums) or checksums_of(serving / str(withdrawal.version))
    change = change_between(before, after) if before and after else Change()
    return withdrawal.model_copy(update={"change": change, "weights": checksums.get(WEIGHTS_FILE)})


def with_changes(live: Release, serving: Path) -> Release:
    checksums = live.checksums or checksums_of(serving / str(live.version))
    withdrawn = [with_change(withdrawal, serving) for withdrawal in live.withdrawn]
    return live.model_copy(update={"withdrawn": withdrawn, "checksums": checksums})


def reference_versions(serving: Path, live: Release, rules: GateConfig) -> list[int]:
    """Gives the versions that a new model is held to, beside the live one."""
    known = versions(serving)
    if isinstance(rules.reference, int):
        if rules.reference not in known:
            raise InputError(
                f"gate.reference is {rules.reference}, but {serving} has no such version.\n"
                f"Choose from: {', '.join(map(str, known))}, best, none."
            )
        return [rules.reference] if rules.reference != live.version else []
    chosen = [] if rules.reference == "none" else references_of(live, serving)
    return [version for version in chosen if version in known]


def references_of(release: Release, serving: Path) -> list[int]:
    chosen = release.references
    if chosen is None:  # the first release tracked only mIoU, so any version since a person last chose may be a best
        earlier = [other for other in releases_in(serving) if other.version <= release.version]
        start = max((other.version for other in earlier if other.action != "push" or other.reason), default=0)
        chosen = [other.version for other in earlier if other.version >= start][-MOST_REFERENCES:]
    return sorted({*chosen, release.reference or release.version} - {release.version})


def is_substitute(card: Card) -> bool:
    """Says whether the first release chose this network only because it could not download the planned weights."""
    return "encoder" in card.network and not card.weights_fingerprint


def completed_network(settings: dict[str, Any]) -> dict[str, Any]:
    """Adds `pixel_path` to a stored network's settings. The first release had none."""
    return {"pixel_path": False} | settings if settings.get("encoder", "none") != "none" else settings


def completed_difference(difference: dict[str, Any] | None) -> dict[str, Any] | None:
    """Adds the number of images to a verdict's difference of mIoU, which had only that of their groups."""
    return difference and difference | {"images": difference.get("images") or difference["groups"]}


def cluster_run(stored: dict[str, Any]) -> tuple[dict[str, Path], str | None, dict[str, Any]]:
    """Reads a run's result.json, since its steps logged nothing. Gives its folders, its verdict and its outcome."""
    result, origin, verdict = stored["result"], stored["origin"], None
    folders = {name: Path(mounted(origin[name])) for name in ("model", "blessing")}
    with suppress(OSError):  # Kubeflow keeps it in its own store
        verdict = (
            Verdict.model_validate_json((folders["blessing"] / VERDICT_FILE).read_bytes()).brief().model_dump_json()
        )
    outcome = {name: result[name] for name in ("status", "version", "baseline", "reasons", "warnings", "difference")}
    outcome |= {name: headline(result[name]) for name in ("metrics", "baseline_metrics")}
    return folders, verdict, outcome | {"fingerprint": origin["fingerprint"]}


def first_deployment(cloud: dict[str, Any]) -> dict[str, Any]:
    """Completes cloud.json, which held the one deployment. Our image had no server then, so the default was another."""
    return cloud | {"serving": {"image": _FIRST_SERVING_IMAGE} | cloud.get("serving", {})}
