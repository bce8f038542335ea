"""`maskline predict`, `serve` and `export`"""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskline.modules.errors import InputError, one_line
from maskline.pipeline.cli.commands.training import REJECTED
from maskline.pipeline.cli.options import Shared, good_option, model_option, runtime_option, shared_options

if TYPE_CHECKING:
    from maskline.modules.exports.export_file import Format
    from maskline.modules.inference.batch.runner import ImageOutcome
    from maskline.modules.inference.runtimes import Runtime

_SUFFIXES = {"onnx": ".onnx", "onnx-int8": ".onnx", "litert": ".tflite"}


@click.command()
@click.argument("images", nargs=-1, required=True)
@click.option("--out", metavar="DIR", required=True, help="The folder for the masks.")
@click.option("--overlays", is_flag=True, help="Also draw each mask on its image, in DIR/overlays.")
@click.option("--probabilities", is_flag=True, help="Also write each class's probability, in DIR/probabilities.")
@click.option(
    "--regions", is_flag=True, help="Also list the regions found, and each image's verdict, in DIR/regions.csv."
)
@click.option("--geojson", is_flag=True, help="Also write each image's regions as GeoJSON, in its own coordinates.")
@click.option("--rois", is_flag=True, help="Also write each image's outlines for ImageJ's ROI Manager, in DIR/rois.")
@model_option
@runtime_option("the fastest")
@shared_options
def predict(
    shared: Shared,
    images: tuple[str, ...],
    out: str,
    overlays: bool,
    probabilities: bool,
    regions: bool,
    geojson: bool,
    rois: bool,
    model: str | None,
    runtime: "Runtime | None",
) -> int:
    """Write a mask for each image.

    IMAGES are files, folders or quoted patterns. They and DIR may be in a bucket. Each mask is a PNG of the image's
    size, in the data set's own mask values. An image is skipped if DIR already has its mask from the same model and
    settings. A model of objects also writes each object's number, in DIR/objects, and DIR/counts.csv.
    The mask of a stack or a volume is a stack in the same format.

    To mark fewer or more pixels, use --set model.thresholds=0.9 and --set model.min_region=20.
    To flag fewer or more parts, use --set model.min_score=..., with a value from `maskline tune`.
    """
    # A mistyped setting is refused before anything is loaded.
    pixel_size = shared.config().data.pixel_size if shared.files or shared.overrides else None

    from maskline.modules.cache import address_of
    from maskline.modules.environment import tensorflow_silenced
    from maskline.modules.inference.batch.jobs import OutputFolder, describe_left_out, local_input, plan_jobs
    from maskline.modules.inference.batch.region_table import CountTable, RegionTable
    from maskline.modules.inference.batch.runner import Predictor, fastest_model, lanes_for
    from maskline.modules.inference.model import Model
    from maskline.modules.inference.unfamiliarity import drift_warnings
    from maskline.modules.inference.volumes import slicing_of
    from maskline.pipeline.cli.display import print_json, say
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.workdir import find_model

    stored = shared.stored_model(find_model(model, shared.workdir)).rounded_by(runtime)
    left_out: dict[Path, str] = {}
    with ProgressDisplay(shared.verbose) as progress:
        inputs, folder = [local_input(given, progress) for given in images], OutputFolder(out, progress)
        card, asked = (
            stored.card,
            {"overlay": overlays, "probabilities": probabilities, "geojson": geojson, "rois": rois},
        )
        kinds = [kind for kind, is_wanted in (asked | {"objects": bool(card.objects)}).items() if is_wanted]
        jobs = plan_jobs(inputs, folder.path, card.own_channels, kinds, left_out, slicing_of(card).pages)
        has_stacks = any(job.is_stack for job in jobs)
        table = (
            RegionTable(folder.path, stored.digest, pixel_size, card.own_channels, has_stacks, card.pixel_size)
            if regions
            else None
        )
        counts, lanes = CountTable(folder.path) if card.objects else None, lanes_for(jobs)
        warnings = [stored.warning] if stored.warning and not runtime else []
        if has_stacks and any(asked.values()):
            warnings.append("A stack gets its mask and its regions, but no overlay, probabilities or outlines.")
        progress.warn(warnings)
        with tensorflow_silenced():
            loaded = Model(stored, runtime, lanes) if runtime else fastest_model(stored, jobs, lanes)
            started = time.perf_counter()
            outcomes = Predictor(loaded, stored.digest, lanes, table, pixel_size).run(jobs, progress)
        tables = [*(table.files if table else ()), *([counts.path] if counts else ())]
        if counts:
            counts.write((done.job.image, done.judgement.regions if done.judgement else None) for done in outcomes)
        folder.send([*(file for job in jobs for file in job.outputs.values()), *tables])
    seconds, table_file = time.perf_counter() - started, address_of(table.path) if table else None
    counts_file = address_of(counts.path) if counts else None

    problems = [outcome for outcome in outcomes if outcome.problem]
    warnings += drift_warnings(outcome.unfamiliarity for outcome in outcomes)
    if shared.as_json:
        print_json(
            {
                "model": address_of(stored.path),
                "runtime": loaded.runtime,
                "masks": [_entry(outcome) for outcome in outcomes if not outcome.problem],
                "problems": [
                    {"severity": "error", "file": address_of(problem.job.image), "message": problem.problem}
                    for problem in problems
                ],
                "left_out": [{"file": address_of(file), "reason": reason} for file, reason in left_out.items()],
                "warnings": warnings,
                "regions": table_file,
                "counts": counts_file,
                "seconds": round(seconds, 3),
            }
        )
    else:
        _summarise(outcomes, f"{out} in {seconds:,.1f}s, with {loaded.runtime}", table_file, counts_file)
        for line in describe_left_out(left_out):
            say(line)
    for warning in progress.not_yet_shown(warnings):
        say(warning, "yellow", stderr=True)
    if problems:
        say(
            "\n".join(
                [
                    *(one_line(problem.problem) for problem in problems),
                    "These files got no mask. Replace them, or leave them out.",
                ]
            ),
            "red",
            True,
        )
    return 2 if problems else 0


def _entry(outcome: "ImageOutcome") -> dict[str, Any]:
    from maskline.modules.cache import address_of
    from maskline.modules.inference.unfamiliarity import fields_of

    files = {kind: address_of(path) for kind, path in outcome.job.outputs.items()}
    verdict = outcome.judgement.fields() if outcome.judgement else {}
    return {"image": address_of(outcome.job.image), **files, "skipped": outcome.skipped, **verdict} | fields_of(
        outcome.unfamiliarity
    )


def _summarise(outcomes: "list[ImageOutcome]", where: str, table: str | None, counts: str | None) -> None:
    from maskline.modules.wording import counted, listed
    from maskline.pipeline.cli.display import say

    skipped, failed = sum(outcome.skipped for outcome in outcomes), sum(bool(outcome.problem) for outcome in outcomes)
    if skipped:
        say(f"Skipped {counted(skipped, 'image')} that this model has done already, with the same settings.")
    if skipped < len(outcomes):
        share = f"{len(outcomes) - skipped - failed:,} of " if failed else ""
        say(f"Wrote {share}{counted(len(outcomes) - skipped, 'mask')} to {where}.")
    if strange := [
        outcome.job.image.name for outcome in outcomes if outcome.unfamiliarity and outcome.unfamiliarity.is_unfamiliar
    ]:
        say(f"Unlike the training images, so look at their masks: {one_line(listed(strange, 5))}")
    flagged = sum(bool(outcome.judgement and outcome.judgement.regions) for outcome in outcomes)
    if counts:
        objects = counted(sum(outcome.judgement.regions for outcome in outcomes if outcome.judgement), "object")
        more = f"Their measurements are in {table}" if table else "To measure each, add --regions."
        say(f"Counted {objects}. Each image's count is in {counts}\n{more}")
    elif (clean := len(outcomes) - failed - flagged) or table:
        where = f" The regions found in the flagged images are in {table}" if table else ""
        say(f"{flagged:,} flagged and {clean:,} clean.{where}")


@click.command()
@click.option("--host", metavar="ADDRESS", help="Where to listen; 0.0.0.0 is everywhere.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), help="The port; 0 takes a free one.  [default: 8501]")
@click.option("--name", default="maskline", show_default=True, help="The model's name in URLs.")
@click.option("--label-studio", metavar="ADDRESS", help="Also draw masks inside the Label Studio at this address.")
@model_option
@runtime_option("the one that `predict` chose")
@shared_options
def serve(
    shared: Shared,
    host: str | None,
    port: int | None,
    name: str,
    label_studio: str | None,
    model: str | None,
    runtime: "Runtime | None",
) -> int:
    """Serve the live model over HTTP, and follow its releases.

    Open the address in a browser, or send a photo: curl -F image=@part.jpg localhost:8501/predict -o mask.png

    To ask clients for a token, set MASKLINE_TOKEN.
    """
    pixel_size = shared.config().data.pixel_size  # a mistyped setting is refused before anything is loaded

    from maskline.pipeline import serving
    from maskline.pipeline.cli.display import print_json

    def ready(about: dict[str, Any]) -> None:
        if shared.as_json:
            print_json(about)
            sys.stdout.flush()

    with suppress(SystemExit, KeyboardInterrupt):  # for a server, SIGTERM and Ctrl-C are the usual end
        options: dict[str, Any] = {"host": host, "port": port, "name": name, "model": model, "runtime": runtime}
        serving.serve(
            shared.workdir,
            pixel_size=pixel_size,
            label_studio=label_studio,
            on_ready=ready,
            read=shared.stored_model,
            **options,
        )
    return 0


@click.command()
@click.option(
    "--format", "kind", type=click.Choice(list(_SUFFIXES)), help="[default: litert for a .tflite file, else onnx]"
)
@click.option("--out", metavar="FILE", required=True, help="The file to write, such as model.onnx or model.tflite.")
@click.option("--data", metavar="PATH", multiple=True, help="To check it on.  [default: what the model was trained on]")
@good_option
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
    from maskline.modules.files import atomic_write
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
        with ProgressDisplay(shared.verbose) as progress:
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

    with atomic_write(target) as partial:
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
