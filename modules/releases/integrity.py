"""Whether a served version is still the model that was published."""

from collections.abc import Iterator
from pathlib import Path

import xxhash

from maskline.modules.errors import InputError
from maskline.modules.exports.card import CARD_FILE, read_card
from maskline.modules.inference.stored_model import StoredModel
from maskline.modules.releases.serving_folder import GRAPH_FILE, WEIGHTS_FILE, Release, live_release, versions
from maskline.modules.releases.smoke_test import why_unusable

_CHECKED = (GRAPH_FILE, WEIGHTS_FILE, "variables/variables.index")


def checksums_of(model: Path) -> dict[str, str]:
    present = [name for name in _CHECKED if (model / name).is_file()]
    return {name: xxhash.xxh3_128_hexdigest((model / name).read_bytes()) for name in present}


def damage_of(model: Path, release: Release) -> str | None:
    try:
        read_card(model)
    except InputError:
        return f"{model / CARD_FILE} can't be read"
    if not release.checksums:
        return _damage_without_checksums(model)
    found = checksums_of(model)
    for name, checksum in release.checksums.items():
        if found.get(name) != checksum:
            return f"{model / name} {'is not the file that was published' if name in found else 'is missing'}"
    return None


def _damage_without_checksums(model: Path) -> str | None:
    """The first release stored none. But its ONNX file knows the model that it was made from."""
    if StoredModel.read(model).export or not why_unusable(model):
        return None
    return f"TensorFlow can't load and call {model}"


def intact_copies(serving: Path, release: Release) -> Iterator[Path]:
    """Of its model: among the versions, and among the models that the Trainer left."""
    served = [serving / str(own) for own in dict.fromkeys([release.version, *reversed(versions(serving))])]
    for model in (*served, *serving.parent.glob("artifacts/Trainer/model/*/Format-Serving")):
        try:
            fingerprint = read_card(model).fingerprint
        except InputError:
            continue
        if fingerprint == release.fingerprint and not damage_of(model, release):
            yield model


def why_withdrawn_is_live(serving: Path) -> str | None:
    live = live_release(serving)
    if not (live and live.withdrawal_of(live.fingerprint)):
        return None
    return (
        f"Version {live.version} was withdrawn by a rollback, but it is live again: the folder of a later version "
        f"is missing from {serving}.\nRun `maskline rollback` to replace it. "
        f"Or, to keep it, run `maskline promote {live.version} --reason TEXT`."
    )


def require_sound(serving: Path, live: Release) -> None:
    """Before a new model is compared with the live one, or a run is called unchanged."""
    if message := why_withdrawn_is_live(serving):
        raise InputError(message)
    if damage := damage_of(serving / str(live.version), live):
        fix = "Run `maskline rollback` to serve the model before it, or restore its folder from a backup."
        if next(intact_copies(serving, live), None):
            fix = (
                f"An intact copy exists: `maskline promote {live.version} --reason TEXT` serves it. "
                "Or run `maskline rollback`."
            )
        raise InputError(f"The live model, version {live.version}, is damaged: {damage}.\n{fix}")
