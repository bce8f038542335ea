"""`maskline predict`"""

from pathlib import Path

import click

from maskline.pipeline.cli.options import Shared, model_option, shared_options


@click.command()
@click.argument("images", nargs=-1, required=True)
@click.option("--out", metavar="DIR", required=True, help="The folder for the masks.")
@model_option
@shared_options
def predict(shared: Shared, images: tuple[str, ...], out: str, model: str | None) -> int:
    """Write a mask for each image.

    IMAGES are files or folders. Each mask is a PNG of the image's size, in the data set's own mask values.
    """
    shared.config()  # has no effect here, but a mistyped setting is still an error

    from maskline.modules.environment import tensorflow_silenced
    from maskline.modules.serving.card import read_card
    from maskline.modules.serving.model import Model
    from maskline.modules.serving.predict import plan_jobs, predict_files
    from maskline.pipeline.cli.display import print_json, say
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.workdir import find_model

    path = find_model(model, shared.workdir)
    jobs = plan_jobs(images, Path(out).expanduser(), read_card(path).channels)
    with tensorflow_silenced():
        loaded = Model(path)
    with ProgressDisplay() as progress:
        failures = predict_files(loaded, jobs, progress)

    written = [{"image": str(job.image), "mask": str(job.mask)} for job in jobs if job.image not in failures]
    if shared.as_json:
        problems = [{"severity": "error", "file": str(file), "message": text} for file, text in failures.items()]
        print_json({"model": str(path), "masks": written, "problems": problems})
    else:
        say(f"Wrote {len(written)} of {len(jobs)} masks to {out}")
    if failures:
        say("\n".join([*failures.values(), "Replace these files, or leave them out."]), "red", stderr=True)
    return 2 if failures else 0
