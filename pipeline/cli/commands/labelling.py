"""`maskline suggest`, `audit` and `cross-validate`"""

import shlex
from dataclasses import asdict

import click

from maskline.pipeline.cli.options import (
    Shared,
    data_option,
    folds_option,
    good_option,
    model_option,
    shared_options,
    time_budget_option,
)

_SHOWN = 10


@click.command()
@click.argument("images", nargs=-1, required=True)
@click.option("--count", type=click.IntRange(1), metavar="N", required=True, help="How many images to pick.")
@click.option("--out", metavar="DIR", required=True, help="A new folder for them.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["masks", "label-studio", "cvat", "labelme", "coco"]),
    default="masks",
    show_default=True,
    help="The form that your labelling tool imports.",
)
@click.option("--data", metavar="PATH", multiple=True, help="What is labelled already.  [default: the model's data]")
@good_option
@model_option
@shared_options
def suggest(
    shared: Shared, images: tuple[str, ...], count: int, out: str, form: str, data: tuple[str, ...], model: str | None
) -> int:
    """Pick the images that are most worth labelling next.

    IMAGES are unlabelled files, folders or quoted patterns. The picks are copied to DIR, with the model's masks as a
    start. With no model yet, it picks a varied first batch.
    """
    config = shared.config(data)

    from maskline.modules.environment import tensorflow_silenced
    from maskline.modules.wording import counted
    from maskline.pipeline.cli.display import print_json, print_table, say, short_path
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.labelling import suggestions

    with ProgressDisplay(shared.verbose) as progress, tensorflow_silenced():
        result = suggestions.suggest(
            images, count, out, form, model=model, config=config, workdir=shared.workdir, listener=progress
        )
    if shared.as_json:
        print_json(asdict(result))
    elif result.images:
        print_table(
            ["Image", "Why"], ([short_path(image["image"]), image["reason"]] for image in result.images[:_SHOWN]), 2
        )
        if rest := result.images[_SHOWN:]:
            say(f"And {len(rest):,} more; --json lists all.")
        start = "with model-labelled masks as a start" if result.model else "with no masks, as there is no model yet"
        say(f"Copied {counted(len(result.images), 'image')} to {out}, {start}.")
        for number, step in enumerate(result.how, start=1):
            say(f"  {number}. {step}")
    for warning in progress.not_yet_shown(result.warnings):
        say(warning, "yellow", stderr=shared.as_json)
    return 0


@click.command()
@data_option
@time_budget_option
@folds_option
@click.option("--out", metavar="DIR", help="The folder for the report and the list.  [default: audit in the workdir]")
@shared_options
def audit(shared: Shared, data: tuple[str, ...], time_budget: str | None, folds: int, out: str | None) -> int:
    """Find the labels that are most likely wrong.

    Each pair is predicted by a model that never saw it. The time budget, 5m by default, is for the whole command.
    No label is changed.
    """
    config = shared.config(data, time_budget)

    from maskline.modules.environment import tensorflow_silenced
    from maskline.pipeline.cli.display import print_json, print_table, say, short_path
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.labelling.folds import audit as rank

    with ProgressDisplay(shared.verbose) as progress, tensorflow_silenced(to_train=True):
        result = rank(folds=folds, out=out, config=config, workdir=shared.workdir, listener=progress)
    if shared.as_json:
        print_json(asdict(result))
    else:
        say(f"\n{result.summary}")
        if suspects := [pair for pair in result.pairs if pair["suspect"]]:
            rows = ([pair["name"], pair["finding"], f"{pair['score']:.2f}"] for pair in suspects[:_SHOWN])
            print_table(["Image", "Finding", "Score"], rows, text_columns=2)
        say(f"The report shows each beside the prediction: {short_path(result.report)}")
        if suspects:
            listing = shlex.quote(short_path(result.leave_out))
            say(f"To train without them until they are corrected, add --config {listing}")
    for warning in progress.not_yet_shown(result.warnings):
        say(warning, "yellow", stderr=shared.as_json)
    return 0


@click.command("cross-validate")
@data_option
@time_budget_option
@folds_option
@shared_options
def cross_validate(shared: Shared, data: tuple[str, ...], time_budget: str | None, folds: int) -> int:
    """Score every pair with a model that never saw it.

    With few labels, this says more than one small test split. The time budget, 5m by default, is for the whole
    command. No model is kept or released.
    """
    config = shared.config(data, time_budget)

    from maskline.modules.environment import tensorflow_silenced
    from maskline.modules.evaluation.metrics import is_about_parts
    from maskline.modules.wording import counted, describe_interval, describe_objects, describe_parts, figure
    from maskline.pipeline.cli.display import print_json, print_table, say
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.labelling.folds import cross_validate as score

    with ProgressDisplay(shared.verbose) as progress, tensorflow_silenced(to_train=True):
        result = score(folds=folds, config=config, workdir=shared.workdir, listener=progress)
    if shared.as_json:
        print_json(asdict(result))
    else:
        metrics, intervals = result.metrics, result.metrics["intervals"]
        rows = [[name, figure(iou), describe_interval(intervals["iou"][name])] for name, iou in metrics["iou"].items()]
        rows.append(["mean", figure(metrics["miou"]), describe_interval(intervals["miou"])])
        say(f"\nScores on all {counted(len(result.images), 'pair')}, each by a model that never saw it:")
        if "objects" in metrics:
            say(f"  It {describe_objects(metrics['objects'])}.", "bold")
        if is_about_parts(metrics):
            say(f"  It {describe_parts(metrics)}.", "bold")
        print_table(["Class", "IoU", f"{intervals['confidence']:.0%} interval"], rows)
        say(f"mIoU by fold: {', '.join(figure(fold['miou']) for fold in result.folds)}.")
        say("Each fold had only a part of the time, so a `maskline run` with the same budget usually scores higher.")
    for warning in progress.not_yet_shown(result.warnings):
        say(warning, "yellow", stderr=shared.as_json)
    return 0
