"""`maskline report`"""

import shutil
from pathlib import Path

import click

from maskline.modules.errors import InputError
from maskline.pipeline.cli.options import Shared, shared_options


@click.command()
@click.argument("run", required=False)
@click.option("--out", metavar="FILE", help="Copy it here.")
@click.option("--open", "show", is_flag=True, help="Show it in the browser.")
@shared_options
def report(shared: Shared, run: str | None, out: str | None, show: bool) -> int:
    """Give the path of a run's HTML report.

    By default, of the latest run that has one. The file is whole in itself, and needs no network.
    """
    history = shared.history()

    from maskline.pipeline.cli.display import print_json, say, short_path

    record = history.run(run) if run else next((own for own in reversed(history.runs()) if own.report), None)
    if record is None:
        raise InputError(f"No run in {history.workdir.root} has a report.\n`maskline run` writes one.")
    record = history.origin_of(record)
    if not record.report:
        raise InputError(
            f"Run {record.run_id} is {record.status}, and has no report.\n"
            f"Only a run that reaches a verdict writes one. Its log is in {history.workdir.runs / record.run_id}"
        )
    path = Path(record.report)
    if out:
        copy = Path(out).expanduser().absolute()
        copy = copy / f"{record.run_id}.html" if copy.is_dir() else copy
        copy.parent.mkdir(parents=True, exist_ok=True)
        path = path if copy.exists() and copy.samefile(path) else shutil.copyfile(path, copy)
    if show:
        click.launch(str(path))
    if shared.as_json:
        print_json({"run_id": record.run_id, "status": record.status, "report": str(path)})
    else:
        say(short_path(path))
    return 0
