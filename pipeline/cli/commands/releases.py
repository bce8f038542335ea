"""`maskline rollback` and `promote`"""

import click

from maskline.pipeline.cli.options import Shared, reason_text, shared_options


@click.command()
@click.argument("version", type=click.IntRange(1), required=False)
@click.option("--reason", metavar="TEXT", callback=reason_text, help="Why; it is kept in the history.")
@shared_options
def rollback(shared: Shared, version: int | None, reason: str | None) -> int:
    """Serve an earlier model again, and keep the later ones out.

    By default, the model before the live one. It is published as a new version, so that servers pick it up.
    """
    store = shared.config().runtime.metadata_store

    from maskline.modules.releases.serving_folder import live_version
    from maskline.pipeline.workdir import Workdir

    workdir = Workdir.existing(shared.workdir)
    seen = live_version(workdir.serving)  # before the slow imports, during which another rollback may finish

    from maskline.pipeline.cli.releases import announce
    from maskline.pipeline.manual_releases import roll_back

    release, is_new = roll_back(workdir, version, reason, seen)
    announce(release, workdir, store, shared.as_json, is_new)
    return 0


@click.command()
@click.argument("run")
@click.option("--reason", metavar="TEXT", required=True, callback=reason_text, help="Why; it is kept in the history.")
@shared_options
def promote(shared: Shared, run: str, reason: str) -> int:
    """Serve a model that the gate rejected, or that a rollback withdrew.

    RUN is an id from `maskline runs`, or a version's number.
    """
    store = shared.config().runtime.metadata_store

    from maskline.pipeline import manual_releases
    from maskline.pipeline.cli.releases import announce
    from maskline.pipeline.workdir import Workdir

    workdir = Workdir.existing(shared.workdir)
    release, is_new = manual_releases.promote(workdir, run, reason, store)
    announce(release, workdir, store, shared.as_json, is_new)
    return 0
