"""`maskline lineage`"""

import json
from collections.abc import Iterator
from typing import Any

import click

from maskline.pipeline.cli.options import Shared, shared_options

_FILES_SHOWN = 10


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
    from maskline.pipeline.metadata.lineage import lineage_of

    found = lineage_of(history, version)
    if shared.as_json:
        print_json(found)
        return 0
    rows = [
        (
            own["version"],
            ", ".join(state for state in ("live", "withdrawn", "removed") if own[state]),
            local_time(own["time"]),
            _action(own),
            own["run_id"] or "",
            own["reason"] or "",
            figure(own["miou"]),
        )
        for own in found["history"]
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
