"""`maskline promote`"""

import click

from maskline.pipeline.cli.options import Shared, reason_text, shared_options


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
