"""What a workdir remembers of its data: which pictures have been tested on, and what the live model made of them."""

import json
from collections.abc import Iterable
from pathlib import Path

from maskline.modules.data.survey.splits import DataHistory
from maskline.modules.errors import InputError
from maskline.modules.exports.card import read_card
from maskline.modules.files import write_atomically
from maskline.modules.inference.stored_model import StoredModel
from maskline.modules.releases.model_labels import suggestions_in
from maskline.modules.releases.serving_folder import live_version, read_seen
from maskline.modules.releases.stored_runs import training_record

_FILE = "held-out.json"


def data_history(workdir: Path, model: StoredModel | None = None) -> DataHistory:
    """As of this model, or else of the live one."""
    tested, suggested, serving = _held_out_pictures(workdir), suggestions_in(workdir), workdir / "serving"
    path = model.path if model else serving / str(live_version(serving))
    try:
        card = model.card if model else read_card(path)
    except InputError:  # none is live; or it is damaged, which is reported where it is used
        return DataHistory(tested, suggested=suggested)
    record = training_record(workdir, path, card.fingerprint)
    splits = {bytes.fromhex(pair.image): pair.split for pair in record.pairs} if record else {}
    tested |= {image for image, split in splits.items() if split == "test"}
    return DataHistory(tested, splits, card.classes, suggested)


def pictures_seen_by(model: StoredModel, workdir: Path) -> frozenset[str]:
    """In training or validation. Of an exported file, only its workdir knows them."""
    if seen := read_seen(model.path):
        return seen
    record = training_record(workdir, model.path, model.card.fingerprint)
    return frozenset(pair.image for pair in record.pairs if pair.split != "test") if record else frozenset()


def _held_out_pictures(workdir: Path) -> frozenset[bytes]:
    path = workdir / _FILE
    try:
        digests = json.loads(path.read_bytes()) if path.exists() else []
        if not isinstance(digests, list):
            raise TypeError
        return frozenset(map(bytes.fromhex, digests))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged. It lists the test images, so that no model is ever trained on them.\n"
            "Restore it from a backup. Or delete it: then only the live model's test images are remembered."
        ) from error


def remember_test_pictures(pictures: Iterable[bytes], workdir: Path) -> None:
    known = _held_out_pictures(workdir).union(pictures)
    write_atomically(workdir / _FILE, json.dumps(sorted(picture.hex() for picture in known)))
