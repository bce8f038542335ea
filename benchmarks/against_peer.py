"""Maskline and a peer, given the same time on one data set: the score of each seed, and their mean.

python benchmarks/against_peer.py FOLDER --peer 'python peer.py --seconds {seconds} --seed {seed}'

The peer's last line of output is JSON with a `score`. Runs take turns, so leave the machine idle.
"""

import argparse
import json
import shlex
import statistics
import tempfile
from pathlib import Path

from measuring import maskline, measure, training_of


def run_peer(command: str, seconds: int, seed: int) -> dict[str, float]:
    output = measure(shlex.split(command.format(seconds=seconds, seed=seed)), interval=2).output
    return json.loads(output.splitlines()[-1])


def run_maskline(options: argparse.Namespace, workdir: Path, seconds: int, seed: int) -> dict[str, float]:
    settings = [word for setting in (*options.set, f"seed={seed}") for word in ("--set", setting)]
    arguments = ["--data", options.data, "--workdir", str(workdir), "--time-budget", str(seconds), *settings]
    run = measure(maskline("run", *arguments, "--json"), interval=2)
    result, training = json.loads(run.output), training_of(workdir)

    def score(metrics: dict) -> float:
        return round(metrics["iou"][options.score_class] if options.score_class else metrics["miou"], 4)

    return {
        "score": score(result["metrics"]),
        "validation": score(training["metrics"]),
        "steps": training["steps"],
        "input_wait": round(training["input_wait"], 4),
        "seconds_outside": round(run.seconds - training["seconds"], 1),
        "cached_steps": len(result["cached_steps"]),
        "megabytes": round(run.megabytes),
    }


def report(name: str, seconds: int, runs: list[dict[str, float]]) -> None:
    for run in runs:
        print(f"  {json.dumps(run)}")
    print(f"{name} at {seconds} s: {statistics.mean(run['score'] for run in runs):.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--peer", help="its command, with {seconds} and {seed}; it gets the longest budget")
    parser.add_argument("--seconds", type=int, nargs="+", default=[300, 150])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--set", action="append", default=[], help="a setting for Maskline")
    parser.add_argument("--score-class", help="score this class's IoU, not the mean")
    parser.add_argument("--workdir", type=Path, help="keeps the models; by default a temporary one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for budget in options.seconds:
            workdir = options.workdir or Path(scratch)
            report("Maskline", budget, [run_maskline(options, workdir, budget, seed) for seed in options.seeds])
    if options.peer:
        longest = max(options.seconds)
        report("The peer", longest, [run_peer(options.peer, longest, seed) for seed in options.seeds])
