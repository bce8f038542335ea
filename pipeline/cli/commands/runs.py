"""`maskline runs`"""

from typing import Any

import click

from maskline.pipeline.cli.options import Shared, shared_options


@click.command()
@shared_options
def runs(shared: Shared) -> int:
    """List past runs, with scores and verdicts."""
    history = shared.history()

    from maskline.modules.releases.serving_folder import live_release
    from maskline.modules.wording import figure
    from maskline.pipeline.cli.display import local_time, print_json, print_table, say

    records, releases = history.runs(), history.releases.all()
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
    rows = [
        (
            entry["run_id"],
            local_time(entry["started"]),
            entry["status"] + (f" ({entry['decision']})" if entry["decision"] not in (None, "passed") else ""),
            ", ".join(map(str, entry["versions"] or filter(None, [entry["version"]])))
            + "".join(f" ({state})" for state in ("live", "withdrawn") if entry[state] and entry["versions"]),
            figure(entry["metrics"]["miou"]) if entry["metrics"] else "",
            f"{entry['difference']['value']:+.3f}" if entry["difference"] else "",
        )
        for entry in entries
    ]
    print_table(["Run", "Started", "Status", "Version", "mIoU", "Against live"], rows, text_columns=4)
    for record in (record for record in records if record.reasons):
        more = f" And {len(record.reasons) - 1} more in its report." if record.reasons[1:] else ""
        say(f"{record.run_id}: {record.reasons[0]}{more}")
    return 0
