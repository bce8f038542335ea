"""Finds a model's training record. The first release wrote none, so there it is put together from the run's files.

The metadata store is not asked, since a rollback must work without it.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskline.modules.config.schema import Config
from maskline.modules.data.description import DESCRIPTION_FILE, Description
from maskline.modules.data.survey.inventory import read_inventory
from maskline.modules.exports.card import CARD_FILE, read_card
from maskline.modules.mounts import mounted
from maskline.modules.planning.fingerprint import resolved_settings
from maskline.modules.releases.serving_folder import read_seen
from maskline.modules.releases.training_record import RecordedPair, TrainingRecord, read_training_record

_UNREADABLE = (OSError, ValueError, KeyError)  # a killed step leaves folders that look whole


def training_record(workdir: Path, model: Path, fingerprint: str) -> TrainingRecord | None:
    """`model` is its folder, which `clean` may have removed."""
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
