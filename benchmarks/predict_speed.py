"""Files to masks a second, without start-up; and the whole time of a first `predict` on one image.

python benchmarks/predict_speed.py WORKDIR IMAGES --peer 'python peer.py --seconds 1'

The peer's last line of output is JSON with `files_to_masks_per_second`. Runs take turns, so leave the machine idle.
"""

import argparse
import json
import shlex
import statistics
import tempfile

from measuring import Measurement, maskline, measure


def predict(options: argparse.Namespace, images: str, *more: str) -> Measurement:
    with tempfile.TemporaryDirectory() as out:
        return measure(maskline("predict", images, "--model", options.model, "--out", out, "--json", *more), 5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("images")
    parser.add_argument("--peer", help="its command")
    parser.add_argument("--runtime", default="onnxruntime")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    figures: dict[str, list[float]] = {"Maskline, a second": [], "The peer, a second": [], "One image, seconds": []}
    ours, theirs, single = figures.values()
    for _ in range(options.rounds):
        result = json.loads(predict(options, options.images, "--runtime", options.runtime).output)
        ours.append(len(result["masks"]) / result["seconds"])
        single.append(predict(options, result["masks"][0]["image"]).seconds)
        if options.peer:
            output = measure(shlex.split(options.peer), 5).output
            theirs.append(json.loads(output.splitlines()[-1])["files_to_masks_per_second"])
    for name, values in figures.items():
        if values:
            print(f"{name}: {statistics.median(values):.2f} ({', '.join(f'{value:.2f}' for value in values)})")
