"""Which files a run read: a line for each pair, with digests that show what has changed since another run."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maskline.modules.files import digest

if TYPE_CHECKING:
    from maskline.modules.data.survey.samples import Survey

INVENTORY_FILE = "pairs.jsonl"
FINDINGS_FILE = "findings.json"
SKETCHES_FILE = "sketches.txt"
UNLABELLED_FILE = "unlabelled.txt"
Entry = dict[str, Any]


@dataclass(frozen=True)
class Findings:
    """What a survey has to tell, for a run whose survey was made in another process."""

    inferences: list[str]
    warnings: list[str]
    borrowed: list[str]
    model_labelled: list[str]

    @classmethod
    def of(cls, survey: "Survey", download_warnings: Sequence[str] = ()) -> "Findings":
        return cls(survey.inferences, [*download_warnings, *survey.warnings], survey.borrowed, survey.model_labelled)

    @classmethod
    def read(cls, folder: Path) -> "Findings":
        return cls(**json.loads((folder / FINDINGS_FILE).read_bytes()))

    def as_json(self) -> str:
        return json.dumps(asdict(self))


def labels_digest(mask: str, classes: Sequence[int], names: Sequence[str]) -> str:
    """Digests a mask's values and what they mean. `classes` has the class of each value."""
    return digest([mask, [names[index] if index < len(names) else None for index in classes]])[:32]


def inventory(survey: "Survey") -> Iterator[Entry]:
    names = [info.name for info in survey.class_list.infos]
    for sample in survey.samples:
        pair, mask, classes = sample.pair, sample.facts.mask_digest.hex(), survey.class_indices(sample).tolist()
        mask += sample.facts.shapes_digest.hex() if survey.description and survey.description.has_objects else ""
        file = pair.file_name(len(survey.labels)).encode("utf-8", "backslashreplace").decode()
        entry = {"file": file, "source": pair.source, "name": pair.name, "split": sample.split}
        digests = {"image": sample.facts.image_digest.hex(), "labels": labels_digest(mask, classes, names)}
        yield entry | digests | {"mask": mask, "classes": classes}


def inventory_lines(survey: "Survey") -> Iterator[str]:
    return map(json.dumps, inventory(survey))


def sketch_lines(survey: "Survey") -> Iterator[str]:
    """Gives a line for each picture: its digest, its thumbnail and its mask's outline, in hex."""
    for sample in (*survey.samples, *survey.unlabelled):
        yield ",".join(part.hex() for part in (sample.facts.image_digest, *sample.sketch))


def unlabelled_lines(survey: "Survey") -> Iterator[str]:
    return (sample.facts.image_digest.hex() for sample in survey.unlabelled)


def read_inventory(folder: Path) -> list[Entry]:
    return [json.loads(line) for line in (folder / INVENTORY_FILE).read_bytes().splitlines()]


def changes(before: list[Entry], after: list[Entry]) -> dict[str, list[str]]:
    """Lists what has changed. A source is known by its position, so that renaming its folder changes nothing."""
    old, new = ({(entry["source"], entry["name"]): entry for entry in side} for side in (before, after))
    found = {
        "added": [new[key]["file"] for key in new.keys() - old.keys()],
        "removed": [old[key]["file"] for key in old.keys() - new.keys()],
    }
    for kind, field in (("relabelled", "labels"), ("replaced", "image"), ("moved", "split")):
        found[kind] = [new[key]["file"] for key in new.keys() & old.keys() if new[key][field] != old[key][field]]
    return {kind: sorted(files) for kind, files in found.items()}
