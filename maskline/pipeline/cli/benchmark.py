"""`maskline benchmark`"""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskline.pipeline.cli.options import Shared, data_option, runtime_option, shared_options

if TYPE_CHECKING:
    from maskline.modules.inference.runtimes import Runtime


@click.command()
@data_option
@click.option("--model", metavar="VERSION|PATH", help="Time only this model's inference, and train nothing.")
@runtime_option("onnxruntime, or litert for its files")
@click.option("--warmup", type=click.IntRange(1), default=10, show_default=True, help="Steps or images left out.")
@click.option("--iterations", type=click.IntRange(1), default=100, show_default=True, help="Steps or images timed.")
@shared_options
def benchmark(
    shared: Shared, data: tuple[str, ...], model: str | None, runtime: "Runtime | None", warmup: int, iterations: int
) -> int:
    """Measure the throughput and latency of training and inference.

    Trains for a few steps on the data, or on the demo's, and then times the model that comes of it. The workdir
    stays as it is. To time the plan of an earlier run, give its plan.yaml as --config.
    """
    config = shared.config(data)

    from maskline.pipeline.benchmark import time_inference, time_training
    from maskline.pipeline.cli.display import print_json
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.workdir import find_model

    figures: dict[str, Any] = {"training": None}
    with tempfile.TemporaryDirectory(prefix="maskline-benchmark-") as scratch, ProgressDisplay() as progress:
        if model:
            path, images = find_model(model, shared.workdir), config.data
        else:
            figures["training"], path, images = time_training(config, Path(scratch), warmup, iterations, progress)
        figures["inference"] = time_inference(path, runtime, images, warmup, iterations, progress)
    if shared.as_json:
        print_json(figures)
    else:
        _print_figures({name: own for name, own in figures.items() if own})
    return 0


def _print_figures(figures: dict[str, Any]) -> None:
    from maskline.pipeline.cli.display import print_table, say

    last = figures["inference"]
    rows = [
        [
            f"{name}, {own['runtime']}" if "runtime" in own else name,
            "{} of {}x{}, {}".format(own["batch_size"], *own["size"], own["precision"]),
            f"{own['images_per_second']:,.1f}",
            *(f"{value:,.1f}" for value in own["latency_ms"].values()),
        ]
        for name, own in figures.items()
    ]
    say(f"\n{last['iterations']} batches timed, after {last['warmup']} to warm up:")
    print_table(["", "Batch", "Images a second", *(f"{name} ms" for name in last["latency_ms"])], rows, 2)
    if "training" in figures:
        say(f"Training waited for input {figures['training']['input_wait']:.1%} of the time.")
