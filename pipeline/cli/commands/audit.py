"""`maskline audit`"""

from dataclasses import asdict

import click

from maskline.pipeline.cli.options import Shared, data_option, folds_option, shared_options, time_budget_option

_SHOWN = 10


@click.command()
@data_option
@time_budget_option
@folds_option
@click.option("--out", metavar="DIR", help="The folder for the report and the list.  [default: audit in the workdir]")
@shared_options
def audit(shared: Shared, data: tuple[str, ...], time_budget: str | None, folds: int, out: str | None) -> int:
    """Find the labels that are most likely wrong.

    Each pair is predicted by a model that never saw it. The time budget, 5m by default, is for the whole command.
    No label is changed.
    """
    config = shared.config(data, time_budget)

    from maskline.modules.environment import tensorflow_silenced
    from maskline.pipeline.cli.display import print_json, print_table, say, short_path
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.labelling.audit import audit as rank

    with ProgressDisplay() as progress, tensorflow_silenced(to_train=True):
        result = rank(folds=folds, out=out, config=config, workdir=shared.workdir, listener=progress)
    if shared.as_json:
        print_json(asdict(result))
    else:
        suspects = sum(pair["suspect"] for pair in result.pairs)
        say(f"\n{result.summary}")
        if likeliest := [pair for pair in result.pairs[:_SHOWN] if pair["score"]]:
            rows = ([pair["name"], pair["finding"], f"{pair['score']:.2f}"] for pair in likeliest)
            print_table(["Image", "Finding", "Score"], rows, text_columns=2)
        say(f"The report shows each beside the prediction: {short_path(result.report)}")
        if suspects:
            say(f"To train without them until they are corrected, add --config {short_path(result.leave_out)}")
    for warning in progress.not_yet_shown(result.warnings):
        say(warning, "yellow", stderr=shared.as_json)
    return 0
