"""`maskline suggest`"""

from dataclasses import asdict

import click

from maskline.pipeline.cli.options import Shared, model_option, shared_options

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

    with ProgressDisplay() as progress, tensorflow_silenced():
        result = suggestions.suggest(
            images, count, out, form, model=model, config=config, workdir=shared.workdir, listener=progress
        )
    if shared.as_json:
        print_json(asdict(result))
    elif result.images:
        print_table(["Image", "Why"], ([short_path(own["image"]), own["reason"]] for own in result.images[:_SHOWN]), 2)
        start = "with model-labelled masks as a start" if result.model else "with no masks, as there is no model yet"
        say(f"Copied {counted(len(result.images), 'image')} to {out}, {start}.")
        for number, step in enumerate(result.how, start=1):
            say(f"  {number}. {step}")
    for warning in progress.not_yet_shown(result.warnings):
        say(warning, "yellow", stderr=shared.as_json)
    return 0
