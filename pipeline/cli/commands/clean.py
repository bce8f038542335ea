"""`maskline clean`"""

import sys
from typing import TYPE_CHECKING

import click

from maskline.modules.errors import InputError
from maskline.modules.events import ignore
from maskline.pipeline.cli.options import Shared, shared_options

if TYPE_CHECKING:
    from maskline.pipeline.cleanup import Removal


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
    with history.workdir.one_run_at_a_time(ignore):
        removals = plan_removals(history, rules, keep_runs, keep_versions)
        if removals and not shared.as_json:
            _print_removals(removals)
        asking = removals and not (dry_run or shared.as_json) and sys.stdin.isatty()
        agreed = not dry_run and (yes or bool(asking and click.confirm("Remove these?")))
        removals = remove(history, removals, rules, keep_versions) if agreed else removals

    size = sum(removal.size for removal in removals)
    if shared.as_json:
        items = [{"path": str(own.path), "kind": own.kind, "bytes": own.size} for own in removals]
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
        own = [removal for removal in removals if removal.kind == kind]
        paths = [short_path(removal.path) for removal in own]
        shown = paths if kind == "served versions" or len(paths) < 4 else [*paths[:2], f"and {len(paths) - 2:,} more"]
        rows.append((kind, "\n".join(shown), format_bytes(sum(removal.size for removal in own))))
    print_table(["To remove", "Paths", "Size"], rows, text_columns=2)
