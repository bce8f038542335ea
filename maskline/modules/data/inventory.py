"""Which files a run read: a line for each pair, with digests that show what has changed since another run."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maskline.modules.fingerprint import digest

if TYPE_CHECKING:
    from maskline.modules.data.survey import Survey

INVENTORY_FILE = "pairs.jsonl"
Entry = dict[str, Any]


def inventory_lines(survey: "Survey") -> Iterator[str]:
    names = dict(enumerate(info.name for info in survey.class_list.infos))
    for sample in survey.samples:
        pair, facts = sample.pair, sample.facts
        meanings = [names.get(index) for index in survey.class_indices(sample).tolist()]
        file = pair.file_name(len(survey.labels)).encode("utf-8", "backslashreplace").decode()
        entry = {"file": file, "source": pair.source, "name": pair.name, "split": sample.split}
        labels = digest([facts.mask_digest.hex(), meanings])[:32]
        yield json.dumps(entry | {"image": facts.image_digest.hex(), "labels": labels})


def read_inventory(folder: Path) -> list[Entry]:
    return [json.loads(line) for line in (folder / INVENTORY_FILE).read_bytes().splitlines()]


def changes(before: list[Entry], after: list[Entry]) -> dict[str, list[str]]:
    """A source is known by its position, so that renaming its folder changes nothing."""
    old, new = ({(entry["source"], entry["name"]): entry for entry in side} for side in (before, after))
    found = {
        "added": [new[key]["file"] for key in new.keys() - old.keys()],
        "removed": [old[key]["file"] for key in old.keys() - new.keys()],
    }
    for kind, field in (("relabelled", "labels"), ("replaced", "image"), ("moved", "split")):
        found[kind] = [new[key]["file"] for key in new.keys() & old.keys() if new[key][field] != old[key][field]]
    return {kind: sorted(files) for kind, files in found.items()}
