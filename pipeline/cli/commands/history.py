"""`maskline runs`, `lineage`, `report` and `clean`"""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskline.modules.errors import InputError
from maskline.modules.events import ignore
from maskline.modules.files import require_reachable
from maskline.pipeline.cli.options import Shared, shared_options

if TYPE_CHECKING:
    from maskline.modules.releases.serving_folder import Release
    from maskline.pipeline.cleanup import Removal
    from maskline.pipeline.metadata.history import History, RunRecord

_FILES_SHOWN = 10


@click.command()
@shared_options
def runs(shared: Shared) -> int:
    """List past runs, with scores and verdicts."""
    history = shared.history()

    from maskline.modules.evaluation.metrics import is_about_parts
    from maskline.modules.releases.serving_folder import live_release
    from maskline.pipeline.cli.display import local_time, print_json, print_table, say

    records, releases = history.runs(), history.releases()
    live = live_release(history.workdir.serving)
    entries: list[dict[str, Any]] = [
        record.as_json()
        | {
            "versions": [release.version for release in releases if release.run_id == record.run_id],
            "live": bool(live and live.run_id == record.run_id),
            "withdrawn": bool(live and live.withdrawal_of(record.fingerprint or "")),
        }
        for record in records
    ]
    if shared.as_json:
        print_json(entries)
        return 0
    of_parts = any(is_about_parts(entry["metrics"]) for entry in entries)
    of_objects = any("objects" in (entry["metrics"] or ()) for entry in entries)
    rows = [
        (
            entry["run_id"],
            local_time(entry["started"]),
            entry["status"] + (f" ({entry['decision']})" if entry["decision"] not in (None, "passed") else ""),
            ", ".join(map(str, entry["versions"] or filter(None, [entry["version"]])))
            + "".join(f" ({state})" for state in ("live", "withdrawn") if entry[state] and entry["versions"]),
            *(_parts(entry["metrics"]) if of_parts else ()),
            *(_objects(entry["metrics"]) if of_objects else ()),
            _miou(entry["metrics"]),
            f"{entry['difference']['value']:+.3f}" if entry["difference"] else "",
        )
        for entry in entries
    ]
    headings = ["Defects caught", "Good parts flagged"] * of_parts + ["F1", "Count error"] * of_objects
    print_table(["Run", "Started", "Status", "Version", *headings, "mIoU", "Against live"], rows, text_columns=4)
    for record in (record for record in records if record.reasons):
        more = f" And {len(record.reasons) - 1} more in its report." if record.reasons[1:] else ""
        say(f"{record.run_id}: {record.reasons[0]}{more}")
    return 0


def _miou(metrics: dict[str, Any] | None) -> str:
    """On good parts alone, it would be the background's IoU, which is always near 1."""
    from maskline.modules.wording import figure

    return figure(metrics["miou"]) if metrics and metrics.get("defective_images") != 0 else ""


def _objects(metrics: dict[str, Any] | None) -> list[str]:
    scores = (metrics or {}).get("objects", {})
    return ["", ""] if scores.get("count_error") is None else [f"{scores['f1']:.3f}", f"{scores['count_error']:.1%}"]


def _parts(metrics: dict[str, Any] | None) -> list[str]:
    keys = (("caught", "defective_images"), ("false_alarms", "clean_images"))
    return [
        f"{metrics[part]:,} of {metrics[whole]:,}" if metrics and metrics.get(whole) else "" for part, whole in keys
    ]


@click.command()
@click.argument("version", type=click.IntRange(1), required=False)
@shared_options
def lineage(shared: Shared, version: int | None) -> int:
    """Show every release, and where one version came from.

    By default the live one: its data, config, plan, code and evaluation, and the files that changed.
    """
    history = shared.history()

    from maskline.modules.wording import figure
    from maskline.pipeline.cli.display import local_time, print_json, print_table, say
    from maskline.pipeline.metadata.history import lineage_of

    found = lineage_of(history, version)
    if shared.as_json:
        print_json(found)
        return 0
    rows = [
        (
            entry["version"],
            ", ".join(state for state in ("live", "withdrawn", "removed") if entry[state]),
            local_time(entry["time"]),
            _action(entry),
            entry["run_id"] or "",
            entry["reason"] or "",
            figure(entry["miou"]),
        )
        for entry in found["history"]
    ]
    print_table(["Version", "", "Released", "By", "Trained in run", "Reason", "mIoU"], rows, text_columns=6)
    say(f"Version {found['version']}", "bold")
    for heading, lines in _facts(found):
        for index, line in enumerate(lines):
            say(f"  {'' if index else heading:<12}{line}")
    return 0


def _action(release: dict[str, Any]) -> str:
    if release["action"] == "push":
        return "the gate" if release["run_id"] else "hand"
    of = {"rollback": "to", "promote": "of"}[release["action"]]
    return release["action"] + (f" {of} {release['restores']}" if release["restores"] else "")


def _settings(section: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def _facts(found: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    from maskline.modules.wording import counted, describe_difference, figure
    from maskline.pipeline.cli.display import short_path

    yield "Replaced", [f"version {found['baseline']}" if found["baseline"] else "nothing"]
    if not ((evaluation := found["evaluation"]) and found["code"]):
        yield "Run", ["none in this workdir's history"]
        return
    scores = [
        f"mIoU {figure(evaluation['metrics']['miou'])} on {counted(evaluation['metrics']['images'], 'test image')}"
    ]
    if evaluation["difference"]:
        scores.append(describe_difference(evaluation["difference"], evaluation["baseline"]))
    yield "Evaluation", scores + evaluation["warnings"]
    yield "Overruled", found["overruled"]
    yield "Report", [short_path(found["report"])] if found["report"] else []
    yield "Data", [f"{counted(found['pairs'] or 0, 'pair')}, digest {found['data_digest']}"]
    if found["changes"]:
        lines = []
        for kind, files in found["changes"].items():
            lines += [f"{kind}: {file}" for file in files[:_FILES_SHOWN]]
            lines += [f"{kind}: {len(files) - _FILES_SHOWN:,} more; --json lists all"] * (len(files) > _FILES_SHOWN)
        yield "Changes", lines or [f"the same files as version {found['baseline']}"]
    yield "Code", [", ".join(f"{name} {(value or '?')[:16]}" for name, value in found["code"].items())]
    yield "Config", list(_settings(found["config"]))
    yield "Plan", list(found["plan_reasons"] or ())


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

    live, releases = live_release(history.workdir.serving), history.releases()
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
    versions = [release.version for release in releases if release.run_id == record.run_id]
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
    reported = [record for record in history.runs() if record.report]
    if reported and live and live.action != "push" and live.time[:19] >= reported[-1].started[:19]:
        return next((record for record in reported if record.run_id == live.run_id), reported[-1])
    return reported[-1] if reported else None


@click.command()
@click.option(
    "--keep-runs",
    type=click.IntRange(0),
    default=1,
    show_default=True,
    metavar="N",
    help="The newest runs that keep their records and their model, for the cache and for `promote`.",
)
@click.option("--keep-versions", type=click.IntRange(1), metavar="N", help="Served versions to keep.  [default: all]")
@click.option("--yes", "-y", is_flag=True, help="Remove without asking.")
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@shared_options
def clean(shared: Shared, keep_runs: int, keep_versions: int | None, yes: bool, dry_run: bool) -> int:
    """Free space in the workdir.

    Shows what it will remove, and asks. The live model, the one that a rollback would restore, the reference, the
    history and the reports always stay.
    """
    rules, history = shared.config().gate, shared.history()

    from maskline.modules.wording import format_bytes
    from maskline.pipeline.cleanup import plan_removals, remove
    from maskline.pipeline.cli.display import print_json, say

    if history.workdir.is_busy():
        raise InputError(f"A run is under way in {history.workdir.root}.\nClean once it has ended.")
    with nullcontext() if dry_run else history.workdir.one_run_at_a_time(ignore):  # which needs the right to write
        removals = plan_removals(history, rules, keep_runs, keep_versions)
        if removals and not shared.as_json:
            _print_removals(removals)
        asking = removals and not (dry_run or shared.as_json) and sys.stdin.isatty()
        agreed = not dry_run and (yes or bool(asking and click.confirm("Remove these?")))
        removals = remove(history, removals, rules, keep_versions) if agreed else removals

    size = sum(removal.size for removal in removals)
    if shared.as_json:
        items = [{"path": str(removal.path), "kind": removal.kind, "bytes": removal.size} for removal in removals]
        print_json({"removed": agreed, "bytes": size, "items": items})
    elif not removals:
        say("There is nothing to remove.")
    else:
        say(
            f"Freed {format_bytes(size)}." if agreed else f"Nothing was removed. --yes frees {format_bytes(size)}.",
            "bold",
        )
    return 0


def _print_removals(removals: list["Removal"]) -> None:
    from maskline.modules.wording import format_bytes
    from maskline.pipeline.cli.display import print_table, short_path

    rows = []
    for kind in dict.fromkeys(removal.kind for removal in removals):
        of_kind = [removal for removal in removals if removal.kind == kind]
        paths = [short_path(removal.path) for removal in of_kind]
        shown = paths if kind == "served versions" or len(paths) < 4 else [*paths[:2], f"and {len(paths) - 2:,} more"]
        rows.append((kind, "\n".join(shown), format_bytes(sum(removal.size for removal in of_kind))))
    print_table(["To remove", "Paths", "Size"], rows, text_columns=2)
