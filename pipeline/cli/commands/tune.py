"""`maskline tune`"""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from maskline.pipeline.cli.options import Shared, data_option, model_option, shared_options

if TYPE_CHECKING:
    from maskline.pipeline.tuning import TuneResult

_SHARE = click.FloatRange(0, 1)
_SHOWN_THRESHOLDS, _MOST_BEST = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99), 8


@click.command()
@click.option("--min-recall", type=_SHARE, metavar="R", help="The share of true regions to find, such as 0.9.")
@click.option(
    "--max-false-alarms", type=_SHARE, metavar="F", help="The share of clean images that may have anything marked."
)
@click.option("--plot", metavar="FILE", help="Where the plot goes, as SVG.  [default: tune.svg in the workdir]")
@data_option
@model_option
@shared_options
def tune(
    shared: Shared,
    min_recall: float | None,
    max_false_alarms: float | None,
    plot: str | None,
    data: tuple[str, ...],
    model: str | None,
) -> int:
    """Show what thresholds trade: regions found against false alarms.

    It tries thresholds and smallest regions on the validation split, and gives the settings that meet your aim.
    It changes no model. Give the settings to `maskline run`, which then needs no training.
    """
    config = shared.config(data)

    from maskline.modules.environment import tensorflow_silenced
    from maskline.pipeline import tuning
    from maskline.pipeline.cli.display import print_json, say
    from maskline.pipeline.cli.progress import ProgressDisplay

    with ProgressDisplay() as progress, tensorflow_silenced():
        result = tuning.tune(
            min_recall,
            max_false_alarms,
            model=model,
            config=config,
            workdir=shared.workdir,
            plot=plot,
            listener=progress,
        )
    if shared.as_json:
        print_json(asdict(result))
    else:
        _show(result)
    for warning in progress.not_yet_shown(result.warnings):
        say(warning, "yellow", stderr=shared.as_json)
    return 0


def _show(result: "TuneResult") -> None:
    from maskline.modules.evaluation.operating_points import Aim, Point, false_count, frontier
    from maskline.modules.wording import counted, figure
    from maskline.pipeline.cli.display import print_table, say, short_path

    def share(part: int, whole: int) -> str:
        return f"{part:,} of {whole:,} ({part / whole:.0%})" if whole else "n/a"

    def row(name: str, point: Point) -> list[object]:
        counts = share(point.found, point.regions), share(point.false_alarms, point.clean_images), point.false_regions
        settings = ("its own" if value is None else value for value in (point.threshold, point.min_region))
        return [name, *settings, *counts, figure(point.iou)]

    points, chosen = [Point(**own) for own in result.curve], Point(**result.chosen) if result.chosen else None
    best, size = frontier(points), chosen.min_region if chosen else 0
    sweep = [point for point in points if point.min_region == size and point.threshold in _SHOWN_THRESHOLDS]
    names = dict.fromkeys([*sweep, *best[:: -(-len(best) // _MOST_BEST) or 1], *best[-1:]], "")
    names |= {Point(**result.current): "now"} | ({chosen: "suggested"} if chosen else {})
    say(f"\n{short_path(result.model)} on {counted(result.images, 'validation image')}:")
    print_table(
        ["", "Threshold", "Smallest region", "Regions found", "Clean images flagged", "False regions", "IoU"],
        [
            row(names[point], point)
            for point in sorted(names, key=lambda own: (false_count(own), own.found, own.false_regions))
        ],
    )
    say(f"The plot is {short_path(result.plot)}")
    aim = Aim(**result.aim)
    if result.settings:
        say(f"The suggested settings give {aim or 'the best masks'}. Add them to your `maskline run` command:")
        say("  " + " ".join(f"--set {key}={value}" for key, value in result.settings.items()))
        say("That run trains nothing, and the gate still judges it.")
    elif aim:
        say(f"No settings give {aim}. Ask for less, or improve the model with more labels or a longer --time-budget.")
    else:
        say("The model finds no true region, with any settings.")
