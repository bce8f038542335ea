"""`maskline runs`"""

from dataclasses import asdict
from datetime import datetime

import click

from maskline.pipeline.cli.options import Shared, shared_options


@click.command()
@shared_options
def runs(shared: Shared) -> int:
    """List past runs, with scores and verdicts."""
    shared.config()  # has no effect here, but a mistyped setting is still an error

    from maskline.modules.serving.releases import live_version
    from maskline.pipeline.cli.display import figure, print_json, print_table, say
    from maskline.pipeline.lineage import Lineage
    from maskline.pipeline.workdir import Workdir

    workdir = Workdir.existing(shared.workdir)
    records, live = Lineage(workdir).runs(), live_version(workdir.serving)
    if shared.as_json:
        print_json([asdict(record) for record in records])
        return 0
    rows = [
        (
            record.run_id,
            f"{datetime.fromisoformat(record.started).astimezone():%Y-%m-%d %H:%M}",
            record.status,
            f"{record.version or ''}{' (live)' if record.status == 'pushed' and record.version == live else ''}",
            figure(record.metrics["miou"]) if record.metrics else "",
        )
        for record in records
    ]
    print_table(["Run", "Started", "Status", "Version", "mIoU"], rows, text_columns=4)
    for record in records:
        for reason in record.reasons:
            say(f"{record.run_id}: {reason}")
    return 0
