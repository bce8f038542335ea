"""`maskline train`"""

from dataclasses import asdict

import click

from maskline.pipeline.cli.options import Shared, data_option, shared_options, time_budget_option


@click.command()
@data_option
@time_budget_option
@shared_options
def train(shared: Shared, data: tuple[str, ...], time_budget: str | None) -> int:
    """Train and export a model, and stop before the gate.

    Nothing is served, and the test images stay unseen. `maskline run` with the same settings gates this model
    without training it again.
    """
    config = shared.config(data, time_budget)

    from maskline.pipeline.cli.display import print_json, say, short_path
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.cli.scores import print_scores
    from maskline.pipeline.local import runner

    with ProgressDisplay() as progress:
        result = runner.run(config, shared.workdir, progress, gate=False)
    if result.model is None:  # a rank other than 0
        return 0
    if shared.as_json:
        print_json(asdict(result))
    else:
        if result.metrics:
            say("\nScores on the validation images, at the working size:")
            print_scores(result.metrics)
        for warning in progress.not_yet_shown(result.warnings):
            say(warning, "yellow")
        say(f"Trained. The model is {short_path(result.model)}", "bold green")
        say(f"The config that repeats this run is {short_path(result.plan or '.')}")
        say("\nNext, the same command with `run` in place of `train` gates it and serves it.")
    return 0
