"""What a workdir remembers of its data: the test pictures, and what its models have learned and suggested."""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from maskline.modules.data.decoding.pair_facts import THUMBNAIL_SIDE, picture_digest
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.survey.duplicates import Sketch
from maskline.modules.data.survey.inventory import SKETCHES_FILE
from maskline.modules.data.survey.splits import Areas, DataHistory, areas_of
from maskline.modules.errors import InputError
from maskline.modules.exports.card import read_card
from maskline.modules.files import write_atomically
from maskline.modules.inference.model import StoredModel
from maskline.modules.releases.serving_folder import live_version, read_seen, versions
from maskline.modules.releases.upgrades import training_record
from maskline.modules.tasks.counts import count_values

_HELD_OUT_FILE = "held-out.json"

_SUGGESTIONS_FILE = "model-labelled.jsonl"


def data_history(workdir: Path, model: StoredModel | None = None) -> DataHistory:
    """Reads what the workdir remembers, as of this model, or else of the live one."""
    tested, suggested, serving = _held_out_pictures(workdir), suggestions_in(workdir), workdir / "serving"
    path = model.path if model else serving / str(live_version(serving))
    try:
        card = model.card if model else read_card(path)
    except InputError:  # none is live; or it is damaged, which is reported where it is used
        return DataHistory(tested, suggested=suggested, sketches=_sketches(workdir))
    record = training_record(workdir, path, card.fingerprint)
    splits = {bytes.fromhex(pair.image): pair.split for pair in record.pairs} if record else {}
    tested |= {image for image, split in splits.items() if split == "test"}
    # Every version counts, as a rollback may bring it back. That also keeps the splits the same after a release.
    seen = read_seen(path).union(*(read_seen(serving / str(version)) for version in versions(serving)))
    learned = frozenset(map(bytes.fromhex, seen)) | {image for image, split in splits.items() if split != "test"}
    return DataHistory(tested, splits, card.classes, suggested, learned, _sketches(workdir), card.slicing)


def pictures_seen_by(model: StoredModel, workdir: Path) -> frozenset[str]:
    """Gives the pictures that a model saw in training or validation. For an exported file, only its workdir knows
    them."""
    if seen := read_seen(model.path):
        return seen
    record = training_record(workdir, model.path, model.card.fingerprint)
    return frozenset(pair.image for pair in record.pairs if pair.split != "test") if record else frozenset()


def pictures_trained_on(model: StoredModel, workdir: Path) -> frozenset[str]:
    """Gives those that it has seen, without the validation images if it has kept them apart."""
    seen, record = pictures_seen_by(model, workdir), training_record(workdir, model.path, model.card.fingerprint)
    if model.card.trained_on_validation or not record:
        return seen
    return seen - {pair.image for pair in record.pairs if pair.split == "validation"}


def _sketches(workdir: Path) -> dict[bytes, Sketch]:
    path = workdir / SKETCHES_FILE
    try:
        rows = [line.split(",") for line in path.read_text().split()] if path.exists() else []
        found = {bytes.fromhex(picture): Sketch(*map(bytes.fromhex, parts)) for picture, *parts in rows}
        if any(len(sketch.thumbnail) != THUMBNAIL_SIDE**2 for sketch in found.values()):
            raise ValueError
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{path} is damaged. It has a thumbnail of each image, by which later copies are recognised.\n"
            "Restore it from a backup. Or delete it: the next run that reads new data writes it again."
        ) from error
    return found


def remember_sketches(lines: Iterable[str], workdir: Path) -> None:
    """Adds lines of a run's own file of sketches to the workdir's."""
    path = workdir / SKETCHES_FILE
    known = path.read_text().split() if path.exists() else []
    by_picture = {line.partition(",")[0]: line for line in (*known, *lines)}
    write_atomically(path, "\n".join(sorted(by_picture.values())))


def _held_out_pictures(workdir: Path) -> frozenset[bytes]:
    path = workdir / _HELD_OUT_FILE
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
    write_atomically(workdir / _HELD_OUT_FILE, json.dumps(sorted(picture.hex() for picture in known)))


def remember_suggestion(workdir: Path, image: Raster, mask: np.ndarray) -> None:
    areas = areas_of(count_values(mask if image.missing is None else mask[~image.missing], 256))
    # One short write, so that a server and a command can share the file.
    with (workdir / _SUGGESTIONS_FILE).open("a") as file:
        file.write(f"\n{json.dumps([picture_digest(image).hex(), areas])}")


def suggestions_in(workdir: Path) -> dict[bytes, set[Areas]]:
    """Reads the masks that were suggested, by the picture's digest."""
    found, path = defaultdict(set), workdir / _SUGGESTIONS_FILE
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, TypeError):  # a kill may have cut it short
            picture, areas = json.loads(line)
            found[bytes.fromhex(picture)].add(tuple(areas))
    return dict(found)
