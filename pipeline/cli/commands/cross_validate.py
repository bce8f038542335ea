"""`maskline cross-validate`"""

from dataclasses import asdict

import click

from maskline.pipeline.cli.options import Shared, data_option, folds_option, shared_options, time_budget_option


@click.command("cross-validate")
@data_option
@time_budget_option
@folds_option
@shared_options
def cross_validate(shared: Shared, data: tuple[str, ...], time_budget: str | None, folds: int) -> int:
    """Score every pair with a model that never saw it.

    With few labels, this says more than one small test split. The time budget, 5m by default, is for the whole
    command. No model is kept or released.
    """
    config = shared.config(data, time_budget)

    from maskline.modules.environment import tensorflow_silenced
    from maskline.modules.wording import counted, describe_interval, figure
    from maskline.pipeline.cli.display import print_json, print_table, say
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.labelling import cross_validation

    with ProgressDisplay() as progress, tensorflow_silenced(to_train=True):
        result = cross_validation.cross_validate(folds=folds, config=config, workdir=shared.workdir, listener=progress)
    if shared.as_json:
        print_json(asdict(result))
    else:
        metrics, intervals = result.metrics, result.metrics["intervals"]
        rows = [[name, figure(iou), describe_interval(intervals["iou"][name])] for name, iou in metrics["iou"].items()]
        rows.append(["mean", figure(metrics["miou"]), describe_interval(intervals["miou"])])
        say(f"\nScores on all {counted(len(result.images), 'pair')}, each by a model that never saw it:")
        print_table(["Class", "IoU", f"{intervals['confidence']:.0%} interval"], rows)
        say(f"mIoU by fold: {', '.join(figure(fold['miou']) for fold in result.folds)}.")
        say("Each fold had only a part of the time, so a `maskline run` with the same budget usually scores higher.")
    for warning in progress.not_yet_shown(result.warnings):
        say(warning, "yellow", stderr=shared.as_json)
    return 0
