"""`maskline predict`"""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskline.modules.errors import one_line
from maskline.pipeline.cli.options import Shared, model_option, runtime_option, shared_options

if TYPE_CHECKING:
    from maskline.modules.inference.batch.predictor import Outcome
    from maskline.modules.inference.runtimes import Runtime


@click.command()
@click.argument("images", nargs=-1, required=True)
@click.option("--out", metavar="DIR", required=True, help="The folder for the masks.")
@click.option("--overlays", is_flag=True, help="Also draw each mask on its image, in DIR/overlays.")
@click.option("--probabilities", is_flag=True, help="Also write each class's probability, in DIR/probabilities.")
@click.option(
    "--regions", is_flag=True, help="Also list the regions found, and each image's verdict, in DIR/regions.csv."
)
@click.option("--geojson", is_flag=True, help="Also write each image's regions as GeoJSON, in its own coordinates.")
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
    model: str | None,
    runtime: "Runtime | None",
) -> int:
    """Write a mask for each image.

    IMAGES are files, folders or quoted patterns. They and DIR may be in a bucket. Each mask is a PNG of the image's
    size, in the data set's own mask values. An image is skipped if DIR already has its mask from the same model and
    settings.

    To mark fewer or more pixels, use --set model.thresholds=0.9 and --set model.min_region=20.
    """
    # A mistyped setting is refused before anything is loaded.
    pixel_size = shared.config().data.pixel_size if shared.files or shared.overrides else None

    from maskline.modules.cache import address_of
    from maskline.modules.environment import tensorflow_silenced
    from maskline.modules.inference.batch.jobs import describe_left_out, plan_jobs
    from maskline.modules.inference.batch.predictor import Predictor
    from maskline.modules.inference.batch.region_table import RegionTable
    from maskline.modules.inference.batch.remote_files import OutputFolder, local_input
    from maskline.modules.inference.batch.runtime_choice import fastest_model, lanes_for
    from maskline.modules.inference.model import Model
    from maskline.modules.inference.unfamiliarity.drift import drift_warnings
    from maskline.pipeline.cli.display import print_json, say
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.workdir import find_model

    stored = shared.stored_model(find_model(model, shared.workdir))
    left_out: dict[Path, str] = {}
    with ProgressDisplay() as progress:
        inputs, folder = [local_input(given, progress) for given in images], OutputFolder(out, progress)
        jobs = plan_jobs(inputs, folder.path, stored.card.channels, overlays, probabilities, geojson, left_out)
        table, lanes = RegionTable(folder.path, stored.digest, pixel_size) if regions else None, lanes_for(jobs)
        warnings = [stored.warning] if stored.warning and not runtime else []
        progress.warn(warnings)
        with tensorflow_silenced():
            loaded = Model(stored, runtime, lanes) if runtime else fastest_model(stored, jobs, lanes)
            started = time.perf_counter()
            outcomes = Predictor(loaded, stored.digest, lanes, table).run(jobs, progress)
        folder.send([*(file for job in jobs for file in job.outputs.values()), *(table.files if table else ())])
    seconds, table_file = time.perf_counter() - started, address_of(table.path) if table else None

    problems = [own for own in outcomes if own.problem]
    warnings += drift_warnings(own.unfamiliarity for own in outcomes)
    if shared.as_json:
        print_json(
            {
                "model": address_of(stored.path),
                "runtime": loaded.runtime,
                "masks": [_entry(own) for own in outcomes if not own.problem],
                "problems": [
                    {"severity": "error", "file": address_of(own.job.image), "message": own.problem} for own in problems
                ],
                "left_out": [{"file": address_of(file), "reason": reason} for file, reason in left_out.items()],
                "warnings": warnings,
                "regions": table_file,
                "seconds": round(seconds, 3),
            }
        )
    else:
        _summarise(outcomes, f"{out} in {seconds:,.1f}s, with {loaded.runtime}", table_file)
        for line in describe_left_out(left_out):
            say(line)
    for warning in progress.not_yet_shown(warnings):
        say(warning, "yellow", stderr=True)
    if problems:
        say(
            "\n".join(
                [
                    *(one_line(own.problem) for own in problems),
                    "These files got no mask. Replace them, or leave them out.",
                ]
            ),
            "red",
            True,
        )
    return 2 if problems else 0


def _entry(outcome: "Outcome") -> dict[str, Any]:
    from maskline.modules.cache import address_of
    from maskline.modules.inference.batch.region_table import verdict_of
    from maskline.modules.inference.unfamiliarity.examination import fields_of

    files = {kind: address_of(path) for kind, path in outcome.job.outputs.items()}
    verdict = {} if outcome.regions is None else {"verdict": verdict_of(outcome.regions)}
    return {"image": address_of(outcome.job.image), **files, "skipped": outcome.skipped, **verdict} | fields_of(
        outcome.unfamiliarity
    )


def _summarise(outcomes: "list[Outcome]", where: str, table: str | None) -> None:
    from maskline.modules.wording import counted, listed
    from maskline.pipeline.cli.display import say

    skipped, failed = sum(own.skipped for own in outcomes), sum(bool(own.problem) for own in outcomes)
    if skipped:
        say(f"Skipped {counted(skipped, 'image')} that this model has done already, with the same settings.")
    if skipped < len(outcomes):
        share = f"{len(outcomes) - skipped - failed:,} of " if failed else ""
        say(f"Wrote {share}{counted(len(outcomes) - skipped, 'mask')} to {where}.")
    if strange := [own.job.image.name for own in outcomes if own.unfamiliarity and own.unfamiliarity.is_unfamiliar]:
        say(f"Unlike the training images, so look at their masks: {one_line(listed(strange, 5))}")
    if table:
        flagged = sum(bool(own.regions) for own in outcomes)
        clean = len(outcomes) - failed - flagged
        say(f"{flagged:,} flagged and {clean:,} clean. The regions found in the flagged images are in {table}")
