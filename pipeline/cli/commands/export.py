"""`maskline export`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskline.modules.errors import InputError
from maskline.pipeline.cli.commands.run import REJECTED
from maskline.pipeline.cli.options import Shared, model_option, shared_options

if TYPE_CHECKING:
    from maskline.modules.exports.export_file import Format

_SUFFIXES = {"onnx": ".onnx", "onnx-int8": ".onnx", "litert": ".tflite"}


@click.command()
@click.option(
    "--format", "kind", type=click.Choice(list(_SUFFIXES)), help="[default: litert for a .tflite file, else onnx]"
)
@click.option("--out", metavar="FILE", required=True, help="The file to write, such as model.onnx or model.tflite.")
@click.option("--data", metavar="PATH", multiple=True, help="To check it on.  [default: what the model was trained on]")
@model_option
@shared_options
def export(shared: Shared, kind: "Format | None", out: str, data: tuple[str, ...], model: str | None) -> int:
    """Write a model as one portable file.

    A float file must give the SavedModel's masks on validation images, and an int8 one must keep its scores.
    Otherwise nothing is written, and the status is 3.
    """
    config = shared.config(data)

    from maskline.modules.conversion.converter import make_export
    from maskline.modules.environment import tensorflow_silenced
    from maskline.modules.events import Warnings, warning
    from maskline.modules.exports.export_file import ExportError
    from maskline.modules.files import whole_or_not_at_all
    from maskline.pipeline.cli.display import print_json, say
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.metadata.store import why_damaged
    from maskline.pipeline.model_data import data_and_rules
    from maskline.pipeline.workdir import find_model, workdir_of

    stored, target = shared.stored_model(find_model(model, shared.workdir)), Path(out).expanduser()
    kind = kind or ("litert" if target.suffix.lower() == _SUFFIXES["litert"] else "onnx")
    _require_exportable(stored.path, target, kind)
    result: dict[str, Any] = {"model": str(stored.path), "format": kind}
    try:
        with ProgressDisplay() as progress:
            warnings = Warnings(progress)
            result["warnings"] = warnings.texts
            if damage := why_damaged(workdir_of(stored.path, shared.workdir)):
                warnings(warning(f"{damage}\nUntil then, `export` can't look up the model's data and gate settings."))
            pairs, config = data_and_rules(stored, config, shared.workdir, warnings)
            with tensorflow_silenced():
                made = make_export(stored, kind, pairs, config, warnings)
    except ExportError as error:
        advice = "Use --format onnx." if kind != "onnx" else "Use the model's folder instead, which TensorFlow runs."
        say(f"Refused. The {kind} file is not written: {error}.\n{advice}", "red", stderr=shared.as_json)
        if shared.as_json:
            print_json(result | {"status": "refused", "file": None, "reasons": [str(error)]})
        return REJECTED

    with whole_or_not_at_all(target) as partial:
        partial.write_bytes(made.export.content)
    result |= {"status": "exported", "file": str(target), "reasons": [], "bytes": len(made.export.content)}
    result |= made.export.card.export.model_dump(include={"checked_images", "differing_share"}) | made.figures
    if shared.as_json:
        print_json(result)
    else:
        _describe(result)
    return 0


def _require_exportable(model: Path, target: Path, kind: str) -> None:
    from maskline.modules.exports.export_file import is_export
    from maskline.modules.files import require_reachable, require_writable

    if model.is_file():
        raise InputError(f"{model} is an exported file already.\nGive --model a version, or a SavedModel's folder.")
    require_writable(target.parent)
    require_reachable(target)
    if target.is_dir():
        raise InputError(f"{target} is a folder.\nGive --out a file, such as {target / 'model'}{_SUFFIXES[kind]}.")
    if target.suffix.lower() in set(_SUFFIXES.values()) - {_SUFFIXES[kind]}:
        raise InputError(
            f"{target} has the ending of another format than {kind}.\nEnd it in {_SUFFIXES[kind]}, or change --format."
        )
    if any((folder / "saved_model.pb").exists() for folder in target.resolve().parents):
        raise InputError(f"{target} is inside a model's folder, which must stay as it is.\nChoose another --out.")
    if target.exists() and target.stat().st_size and not is_export(target):
        raise InputError(f"{target} exists, and is not a model that Maskline wrote.\nMove it, or choose another --out.")


def _describe(result: dict[str, Any]) -> None:
    from maskline.modules.wording import counted, format_bytes
    from maskline.pipeline.cli.display import say

    say(f"Wrote {result['file']} ({result['format']}, {format_bytes(result['bytes'])}).", "bold green")
    images = counted(result["checked_images"], "validation image")
    if "speedup" not in result:
        say(f"On {images}, its masks differ from the SavedModel's in {result['differing_share']:.3%} of the pixels.")
        return
    say(f"On {images}, its mIoU is {result['miou']:.4f}, and the float model's is {result['float_miou']:.4f}.")
    gain = "" if result["speedup"] > 1.05 else ", so it only saves space"
    say(f"On this machine its network runs at {result['speedup']:.1f} times the float model's speed{gain}.")
    say(f"The live model is unchanged. To use this file, give --model {result['file']}")
