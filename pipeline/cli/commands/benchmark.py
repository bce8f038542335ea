"""`maskline benchmark`"""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskline.pipeline.cli.options import Shared, data_option, runtime_option, shared_options

if TYPE_CHECKING:
    from maskline.modules.inference.runtimes import Runtime

_COUNT = click.IntRange(1, 10**9)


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

    from maskline.modules.inference.stored_model import StoredModel
    from maskline.pipeline.benchmark import time_inference, time_training
    from maskline.pipeline.cli.display import print_json
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.workdir import find_model

    figures: dict[str, Any] = {"training": None}
    with tempfile.TemporaryDirectory(prefix="maskline-benchmark-") as scratch, ProgressDisplay() as progress:
        if model:
            stored, images = shared.stored_model(find_model(model, shared.workdir)), config.data
        else:
            figures["training"], path, images = time_training(config, Path(scratch), warmup, iterations, progress)
            stored = StoredModel.read(path)
        figures["inference"] = time_inference(stored, runtime, images, warmup, iterations, progress)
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
