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
    history = shared.history()

    from maskline.pipeline import releasing
    from maskline.pipeline.cli.releases import announce

    release, is_new = releasing.promote(history, run, reason)
    announce(release, history.workdir, shared.config().runtime.metadata_store, shared.as_json, is_new)
    return 0
