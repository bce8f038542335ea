"""`maskline run`"""

import os
import shlex
import shutil
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Literal

import click

from maskline.pipeline.cli.options import Shared, data_option, reason_text, shared_options, time_budget_option

if TYPE_CHECKING:
    from maskline.pipeline.local.result import RunResult

REJECTED = 3
_WHY_REJECTED = {
    "worse": "The new model is worse.",
    "undecided": "The test images can't show that the new model is as good, so it is undecided.",
    "below_floor": "The new model is not good enough.",
    "withdrawn": "It would bring back what a rollback withdrew.",
}


@click.command()
@data_option
@time_budget_option
@click.option("--runner", type=click.Choice(["local", "beam"]), default="local", help="The TFX runner.")
@click.option(
    "--start-anew",
    metavar="REASON",
    callback=reason_text,
    help="Replace a live model that can't be compared on this data.",
)
@shared_options
def run(
    shared: Shared,
    data: tuple[str, ...],
    time_budget: str | None,
    runner: Literal["local", "beam"],
    start_anew: str | None,
) -> int:
    """Train a model, and serve it if it passes the gate.

    With no data named, runs the built-in demo in ./maskline-demo.
    """
    config = shared.config(data, time_budget, start_anew)

    from maskline.pipeline.cli.display import print_json
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.local import runner as pipeline

    with ProgressDisplay() as progress:
        result = pipeline.run(config, shared.workdir, progress, runner=runner)
    if result.status == "assisted":  # mpirun merges the ranks' output, which must stay one result
        return 0
    if shared.as_json:
        print_json(asdict(result))
    else:
        _print_result(result, progress.not_yet_shown(result.warnings), demo=not config.data.sources)
    return REJECTED if result.status == "rejected" else 0


def _print_result(result: "RunResult", warnings: list[str], demo: bool) -> None:
    from maskline.modules.config.values import format_duration
    from maskline.modules.releases.serving_folder import live_version
    from maskline.modules.wording import describe_difference, describe_latency
    from maskline.pipeline.cli.display import say, short_path
    from maskline.pipeline.cli.scores import print_reasons, print_scores
    from maskline.pipeline.workdir import DEFAULT_WORKDIR, Workdir

    if result.metrics:
        say("\nScores on the test images:")
        print_scores(result.metrics, result.baseline_metrics)
    if result.difference and result.baseline:
        say(describe_difference(result.difference, result.baseline))
    if result.latency and result.status != "unchanged":
        say(describe_latency(result.latency))
    for warning in warnings:
        say(warning, "yellow")
    say(f"\nThe report is {short_path(result.report)}" if result.report else "")
    workdir, model = short_path(result.workdir), short_path(result.model or ".")
    where = [] if workdir == DEFAULT_WORKDIR else ["--workdir", workdir]
    images = os.path.join(workdir, "demo-data", "images") if demo else "IMAGES"
    predict = [_command(), "predict", images, "--out", "predictions"]
    if result.status == "rejected":
        live = live_version(Workdir(result.workdir).serving)
        stays = f"Version {live} stays live." if live else "No model is live."
        say(f"Rejected. {stays} {_WHY_REJECTED.get(str(result.decision), '')}", "bold red")
        print_reasons(result.reasons, result.advice, "the report has them all")
        if result.model:
            say("\nTo try this model, or to overrule the gate:")
            say(f"  {shlex.join([*predict, '--model', model])}")
            say(f"  {shlex.join([_command(), 'promote', str(result.run_id), *where])} --reason TEXT")
        return
    if result.status == "unchanged":
        say(f"Unchanged. Version {result.version} was trained on this data with these settings.", "bold")
    else:
        took = format_duration(result.seconds["total"])
        say(f"Pushed. Version {result.version} is live in {model}, after {took}.", "bold green")
        say(f"The config that repeats this run is {short_path(result.plan or '.')}")
    say(f"\nNext:\n  {shlex.join([*predict, *where])}")


def _command() -> str:
    """The way to call Maskline that works here, where its environment may not be active."""
    from maskline.pipeline.cli.display import short_path

    script = os.path.join(os.path.dirname(sys.executable), "maskline")
    return "maskline" if shutil.which("maskline") or not os.path.exists(script) else short_path(script)
