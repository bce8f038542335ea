"""From 30 labels, adds 50 suggested images or 50 random ones, and scores the two models on the data's test split.

Usage: python benchmarks/suggestions.py DATA FOLDER SEED [SECONDS]
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from measuring import maskline, measure
from relabelling import link_image, read_pairs, write_pair

START, ADDED = 30, 50


def call(*arguments: object) -> Any:
    return json.loads(measure(maskline(*map(str, arguments), "--json"), interval=1).output)


def main(data: str, home: str, seed: str, seconds: str = "60") -> None:
    folder, pairs = Path(home), read_pairs(data)[0]
    order = np.random.default_rng(int(seed)).permutation([at for at, pair in enumerate(pairs) if pair.split != "test"])
    start, pool, tests = order[:START], order[START:], [at for at, pair in enumerate(pairs) if pair.split == "test"]
    for at in pool:
        link_image(folder / "pool", str(at), pairs[at].image)

    def train(name: str, labelled: list[int]) -> str:
        for split, members in (("train", labelled), ("test", tests if name != "start" else tests[::10])):
            for at in members:
                write_pair(folder / name / "data" / split, str(at), pairs[at].image, pairs[at].mask)
        options = ["--workdir", folder / name / "work", "--time-budget", seconds, "--set", f"seed={seed}"]
        return call("train", "--data", folder / name / "data", *options)["model"]

    model = train("start", [*start])
    picks = call("suggest", folder / "pool", "--count", ADDED, "--out", folder / "picked", "--model", model)["images"]
    print(f"{np.mean([pairs[at].mask.any() for at in pool]):.0%} of the pool has foreground")
    for name, added in (("suggested", [int(Path(pick["image"]).stem) for pick in picks]), ("random", pool[:ADDED])):
        model, runtime = train(name, [*start, *added]), ["--runtime", "onnxruntime"]
        metrics = call("evaluate", "--data", folder / name / "data", "--model", model, *runtime)["metrics"]
        found = "{found} of {total} regions".format(**metrics["regions"])
        if metrics["clean_images"]:
            found += "; catches {caught} of {defective_images}, flags {false_alarms} of {clean_images}".format(
                **metrics
            )
        drawn = sum(pairs[at].mask.any() for at in added)
        print(f"{name}: {drawn} of {len(added)} with foreground; mIoU {metrics['miou']:.3f}, {found}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
