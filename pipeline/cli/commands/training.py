"""`maskline run`, `train` and `benchmark`"""

import os
import shlex
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from maskline.pipeline.cli.options import (
    Shared,
    data_option,
    reason_text,
    runtime_option,
    shared_options,
    time_budget_option,
    unlabelled_option,
)

if TYPE_CHECKING:
    from maskline.modules.inference.runtimes import Runtime
    from maskline.pipeline.runs import RunResult

REJECTED = 3
_WHY_REJECTED = {
    "worse": "The new model is worse.",
    "undecided": "The test images can't show that the new model is as good, so it is undecided.",
    "below_floor": "The new model is not good enough.",
    "withdrawn": "It would bring back what a rollback withdrew.",
}

_COUNT = click.IntRange(1, 10**9)


@click.command()
@data_option
@unlabelled_option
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

    with ProgressDisplay(shared.verbose) as progress:
        result = pipeline.run(config, shared.workdir, progress, runner=runner)
    if result.status == "assisted":  # mpirun merges the ranks' output, which must stay one result
        return 0
    if shared.as_json:
        print_json(asdict(result))
    else:
        _print_result(result, progress.not_yet_shown(result.warnings), not config.data.all_sources, shared.verbose)
    return REJECTED if result.status == "rejected" else 0


def _print_result(result: "RunResult", warnings: list[str], demo: bool, verbose: bool) -> None:
    from maskline.modules.config.values import format_duration
    from maskline.modules.evaluation.metrics import is_about_parts
    from maskline.modules.releases.serving_folder import live_version
    from maskline.modules.wording import describe_difference, describe_latency
    from maskline.pipeline.cli.display import say, short_path
    from maskline.pipeline.cli.scores import print_reasons, print_scores
    from maskline.pipeline.workdir import DEFAULT_WORKDIR, Workdir

    if result.metrics:
        ranges = ", with 95% intervals" if is_about_parts(result.metrics) else ""
        say(f"\nScores on the test images{ranges}:")
        print_scores(result.metrics, result.baseline_metrics, in_full=verbose)
    if (
        result.difference
        and result.baseline
        and (verbose or not (is_about_parts(result.metrics) or "objects" in (result.metrics or ())))
    ):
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
    """Gives the way to call Maskline that works here, where its environment may not be active."""
    from maskline.pipeline.cli.display import short_path

    script = os.path.join(os.path.dirname(sys.executable), "maskline")
    return "maskline" if shutil.which("maskline") or not os.path.exists(script) else short_path(script)


@click.command()
@data_option
@unlabelled_option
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

    with ProgressDisplay(shared.verbose) as progress:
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


@click.command()
@data_option
@click.option("--model", metavar="VERSION|PATH", help="Time only this model's inference, and train nothing.")
@runtime_option("onnxruntime, or litert for its files")
@click.option("--warmup", type=_COUNT, default=10, show_default=True, help="Steps or images before timing starts.")
@click.option("--iterations", type=_COUNT, default=100, show_default=True, help="Steps or images timed.")
@shared_options
def benchmark(
    shared: Shared, data: tuple[str, ...], model: str | None, runtime: "Runtime | None", warmup: int, iterations: int
) -> int:
    """Measure the throughput and latency of training and inference.

    Trains for a few steps on the data, or on the demo's, and then times the model that comes of it. The workdir
    stays as it is. To time the plan of an earlier run, give its plan.yaml as --config.
    """
    config = shared.config(data)

    from maskline.modules.inference.model import StoredModel
    from maskline.pipeline.benchmark import time_inference, time_training
    from maskline.pipeline.cli.display import print_json
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.workdir import find_model

    figures: dict[str, Any] = {"training": None}
    with (
        tempfile.TemporaryDirectory(prefix="maskline-benchmark-") as scratch,
        ProgressDisplay(shared.verbose) as progress,
    ):
        if model:
            stored, images = shared.stored_model(find_model(model, shared.workdir)), config.data
        else:
            figures["training"], path, images = time_training(config, Path(scratch), warmup, iterations, progress)
            stored = StoredModel.read(path)
        figures["inference"] = time_inference(stored, runtime, images, warmup, iterations, progress)
    if shared.as_json:
        print_json(figures)
    else:
        _print_figures({name: timing for name, timing in figures.items() if timing})
    return 0


def _print_figures(figures: dict[str, Any]) -> None:
    from maskline.pipeline.cli.display import print_table, say

    last = figures["inference"]
    rows = [
        [
            f"{name}, {timing['runtime']}" if "runtime" in timing else name,
            "{} of {}x{}, {}".format(timing["batch_size"], *timing["size"], timing["precision"]),
            f"{timing['images_per_second']:,.1f}",
            *(f"{value:,.1f}" for value in timing["latency_ms"].values()),
        ]
        for name, timing in figures.items()
    ]
    say(f"\n{last['iterations']} batches timed, after {last['warmup']} to warm up:")
    print_table(["", "Batch", "Images a second", *(f"{name} ms" for name in last["latency_ms"])], rows, 2)
    if "training" in figures:
        say(f"Training waited for input {figures['training']['input_wait']:.1%} of the time.")
