"""`maskline report`"""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import click

from maskline.modules.errors import InputError
from maskline.modules.files import require_reachable
from maskline.pipeline.cli.options import Shared, shared_options

if TYPE_CHECKING:
    from maskline.modules.releases.serving_folder import Release
    from maskline.pipeline.metadata.history import History, RunRecord


@click.command()
@click.argument("run", required=False)
@click.option("--out", metavar="FILE", help="Copy it here.")
@click.option("--open", "show", is_flag=True, help="Show it in the browser.")
@shared_options
def report(shared: Shared, run: str | None, out: str | None, show: bool) -> int:
    """Give the path of a run's HTML report.

    RUN is a run's id, or a version. By default it is the latest run that has a report or, after a rollback or a
    promotion, the live model's run. The file is whole in itself, and needs no network.
    """
    history = shared.history()

    from maskline.modules.releases.serving_folder import live_release
    from maskline.pipeline.cli.display import print_json, say, short_path

    live, releases = live_release(history.workdir.serving), history.releases.all()
    record = history.run_of(run) if run else _latest(history, live)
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
        require_reachable(Path(out))
        copy = Path(out).expanduser().absolute()
        copy = copy / f"{record.run_id}.html" if copy.is_dir() else copy
        copy.parent.mkdir(parents=True, exist_ok=True)
        path = path if copy.exists() and copy.samefile(path) else shutil.copyfile(path, copy)
    if show:
        click.launch(str(path))
    versions = [own.version for own in releases if own.run_id == record.run_id]
    states = {
        "live": bool(live and live.run_id == record.run_id),
        "withdrawn": bool(live and live.withdrawal_of(record.fingerprint or "")),
    }
    if shared.as_json:
        print_json(
            {"run_id": record.run_id, "status": record.status, "report": str(path), "versions": versions} | states
        )
        return 0
    whose = f"trained version {versions[0]}" if versions else f"was {record.status}"
    if live:
        state = "is live" if states["live"] else "was withdrawn" if states["withdrawn"] else "is not live"
        whose += f". Its model {state}" + (f", as version {live.version}" if states["live"] else "")
    say(f"This is the report of run {record.run_id}, which {whose}.", stderr=True)  # stdout is the path alone
    say(short_path(path))
    return 0


def _latest(history: "History", live: "Release | None") -> "RunRecord | None":
    reported = [own for own in history.runs() if own.report]
    if reported and live and live.action != "push" and live.time[:19] >= reported[-1].started[:19]:
        return next((own for own in reported if own.run_id == live.run_id), reported[-1])
    return reported[-1] if reported else None
