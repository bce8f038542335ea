"""Whether a model is sound: still the files that were published, and one that a fresh process can load and call."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path

from maskline.modules.cache import plain_path
from maskline.modules.errors import InputError
from maskline.modules.exports.card import CARD_FILE, read_card
from maskline.modules.exports.export_file import ONNX_FILE, Damage, verify
from maskline.modules.processes import ChildError, python_command, run_to_end
from maskline.modules.releases.serving_folder import Release, live_release, releases_in, rollback_targets, versions

_TIMEOUT = 900


def why_unusable(model: Path) -> str | None:
    """Has a fresh process load and call the model. Gives the finding, if that fails."""
    path = json.dumps(str(plain_path(model.absolute()))).encode()
    try:
        run_to_end(python_command("maskline.modules.releases.smoke_test_client"), _TIMEOUT, path)
    except ChildError as error:
        finding = error.output or f"the process {error}."
        return (
            "\n    ".join([f"{finding}\nThe last lines of its error output:", *error.errors])
            if error.errors
            else finding
        )
    return None


def damage_of(model: Path, release: Release) -> Damage | None:
    try:
        read_card(model)
    except InputError:
        return Damage(model / CARD_FILE, "can't be read")
    if isinstance(found := verify(model, release.checksums), Damage):
        return found
    if not (release.checksums or found.onnx) and why_unusable(model):  # with no checksum at all, only a call can tell
        return Damage(model, "can't be loaded and called by TensorFlow")
    return None


def intact_copies(serving: Path, release: Release) -> Iterator[Path]:
    """Finds copies of its model among the versions, and among the models that the Trainer left.

    Last come those in which only the ONNX file is damaged. They are sound once that file is left out.
    """
    served = [serving / str(version) for version in dict.fromkeys([release.version, *reversed(versions(serving))])]
    without_onnx = []
    for model in (*served, *serving.parent.glob("artifacts/Trainer/model/*/Format-Serving")):
        try:
            if read_card(model).fingerprint != release.fingerprint:
                continue
        except InputError:
            continue
        if not (damage := damage_of(model, release)):
            yield model
        elif damage.file == model / ONNX_FILE:
            without_onnx.append(model)
    yield from without_onnx


def command_for(serving: Path, words: str) -> str:
    """Spells out a command for a message. Without its workdir, it might change another workdir's live model."""
    return f"`maskline {words} --workdir {shlex.quote(str(serving.parent))}`"


def _way_back(serving: Path, live: Release) -> str | None:
    """Gives the command that goes back. It names its version: a plain `rollback` goes further back each time."""
    targets = (target for target in rollback_targets(releases_in(serving), live) if any(intact_copies(serving, target)))
    return next((command_for(serving, f"rollback {target.version}") for target in targets), None)


def why_withdrawn_is_live(serving: Path) -> str | None:
    live = live_release(serving)
    if not (live and live.withdrawal_of(live.fingerprint)):
        return None
    rollback = _way_back(serving, live)
    return (
        f"Version {live.version} was withdrawn by a rollback, but it is live again: the folder of a later version "
        f"is missing from {serving}.\nTo replace it, {f'run {rollback}' if rollback else 'restore that folder'}. "
        f"Or, to keep it, run {command_for(serving, f'promote {live.version} --reason TEXT')}."
    )


def require_sound(serving: Path, live: Release) -> None:
    """Refuses a damaged live model, before a new one is compared with it, or a run is called unchanged."""
    if message := why_withdrawn_is_live(serving):
        raise InputError(message)
    if damage := damage_of(serving / str(live.version), live):
        fix = "Restore its folder from a backup."
        if any(intact_copies(serving, live)):
            fix = f"To serve an intact copy of the same model, run {command_for(serving, f'rollback {live.version}')}."
        elif rollback := _way_back(serving, live):
            fix += f" Or withdraw it, and serve the model before it: {rollback}."
        raise InputError(f"The live model, version {live.version}, is damaged: {damage}.\n{fix}")
