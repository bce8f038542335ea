"""Maskline and the PyTorch peer, given the same time on one data set: scores, overhead, memory and speed.

python benchmarks/against_peer.py FOLDER --peer-python TORCH_VENV/bin/python --peer-options '--size 160 160'

Each peer's script says what its environment needs, and which options it takes.
Runs take turns, so leave the machine idle.
"""

import argparse
import json
import shlex
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from measuring import maskline, measure, training_of
from PIL import Image

from maskline import load_config
from maskline.modules.data.decoding.images import conform
from maskline.modules.data.records import RecordMaker, encode_mask
from maskline.modules.data.survey.check import check
from maskline.modules.data.survey.samples import Survey

Figures = dict[str, float]
PEERS = {"unet": "pytorch_peer.py", "dinov2": "dinov2_peer.py"}
INTERVAL = 2  # seconds between looks at the memory; each look takes processor time from the run


def write_pairs(survey: Survey, folder: Path) -> None:
    """Gives the peer the pixels, class indices and splits that Maskline reads. Each split's images get a folder."""
    encoder, lines = RecordMaker.of(survey), ["image,mask,split"]
    for name in ("masks", *encoder.description.splits):
        (folder / name).mkdir()
    for number, sample in enumerate(survey.samples):
        image, indices = encoder.read(sample)
        suffix = Path(sample.pair.image).suffix if image.plain else ".png"
        image_name, mask_name = f"{sample.split}/{number}{suffix}", f"masks/{number}.png"
        if image.plain:  # it keeps its format, since decoding is part of the time to predict
            (folder / image_name).write_bytes(image.content)
        else:
            Image.fromarray(conform(image, 3, "uint8")).save(folder / image_name)
        (folder / mask_name).write_bytes(encode_mask(indices))
        lines.append(f"{image_name},{mask_name},{sample.split}")
    (folder / "pairs.csv").write_text("\n".join(lines) + "\n")


def keep_few_labels(pairs: Path, count: int) -> None:
    heading, *rows = pairs.read_text().splitlines()
    tested = [row for row in rows if row.endswith(",test")]
    others = [row.rpartition(",")[0] + ",train" for row in rows if not row.endswith(",test")]
    pairs.write_text("\n".join([heading, *(others[at * len(others) // count] for at in range(count)), *tested]) + "\n")


def for_written_masks(survey: Survey) -> list[str]:
    """Gives the settings with which Maskline reads the masks of class indices as it read the originals."""
    data = survey.require_sound()
    classes = {name: index for index, name in enumerate(data.class_names)}
    ignored = 255 if data.ignored_pixels else "none"
    return [f"data.classes={json.dumps(classes)}", f"data.background={data.background}", f"data.ignore_value={ignored}"]


def run_peer(options: argparse.Namespace, pairs: Path, class_names: list[str], seconds: int, seed: int) -> Figures:
    arguments = [str(pairs), "--seconds", str(seconds), "--seed", str(seed), *shlex.split(options.peer_options)]
    if options.score_class:
        arguments += ["--score-class", str(class_names.index(options.score_class))]
    script = Path(__file__).with_name(PEERS[options.peer])
    return json.loads(measure([options.peer_python, str(script), *arguments], INTERVAL).output.splitlines()[-1])


def run_maskline(options: argparse.Namespace, test_images: Path, seconds: int, seed: int) -> Figures:
    def score(metrics: dict) -> float:
        return round(metrics["iou"][options.score_class] if options.score_class else metrics["miou"], 4)

    settings = [word for setting in (*options.set, f"seed={seed}") for word in ("--set", setting)]
    with tempfile.TemporaryDirectory() as scratch:  # a fresh workdir, so that no step is cached
        workdir = Path(scratch, "work")
        arguments = ["--data", options.data, "--workdir", str(workdir), "--time-budget", str(seconds), *settings]
        run = measure(maskline("run", *arguments, "--json"), INTERVAL)
        result, training = json.loads(run.output), training_of(workdir)
        predict = maskline("predict", "--model", result["model"], "--runtime", options.runtime, "--json")
        first = measure([*predict, str(min(test_images.iterdir())), "--out", f"{scratch}/first"], INTERVAL)
        predicted = json.loads(measure([*predict, str(test_images), "--out", f"{scratch}/all"], INTERVAL).output)
    return {
        "score": score(result["metrics"]),
        "steps": training["steps"],
        "files_to_masks_per_second": round(len(predicted["masks"]) / predicted["seconds"], 1),
        "validation_score": score(training["metrics"]),
        "input_wait": round(training["input_wait"], 4),
        "seconds_outside_budget": round(run.seconds - training["seconds"], 1),
        "peak_megabytes": round(run.megabytes),
        "first_predict_seconds": round(first.seconds, 2),  # one image, with start-up
    }


def compare(options: argparse.Namespace, survey: Survey, folder: Path) -> None:
    runs: defaultdict[str, list[Figures]] = defaultdict(list)

    def record(name: str, figures: Figures) -> None:
        runs[name].append(figures)
        print(f"{name}: {json.dumps(figures)}", flush=True)

    write_pairs(survey, folder)
    if options.labels:
        keep_few_labels(folder / "pairs.csv", options.labels)
        others = [setting for setting in options.set if not setting.startswith("data.")]
        options.data, options.set = str(folder / "pairs.csv"), [*for_written_masks(survey), *others]
    class_names, longest = survey.require_sound().class_names, max(options.seconds)
    # The sides alternate, so that a slow spell of the machine falls on both. The peer goes first, and so downloads
    # the weights that they share before Maskline is timed.
    for seed in options.seeds:
        if options.peer_python:
            record(f"Peer, {longest} s", run_peer(options, folder / "pairs.csv", class_names, longest, seed))
        for seconds in () if options.only_peer else options.seconds:
            record(f"Maskline, {seconds} s", run_maskline(options, folder / "test", seconds, seed))
    for name, figures in runs.items():
        print(f"\n{name}: the mean, and then each seed")
        for key in figures[0]:
            values = [run[key] for run in figures]
            print(f"  {key:26}{round(statistics.mean(values), 4):<10}{values}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--peer-python", help="a Python that has PyTorch; without it, only Maskline runs")
    parser.add_argument("--peer", choices=list(PEERS), default="unet")
    parser.add_argument("--only-peer", action="store_true", help="leave Maskline out")
    parser.add_argument("--labels", type=int, help="train on only so many pairs, spread evenly over those outside test")
    parser.add_argument("--peer-options", default="", help="for the peer's script, such as '--patch 128 --scale 0.5'")
    parser.add_argument("--seconds", type=int, nargs="+", default=[300, 150], help="budgets; the peer gets the longest")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--set", action="append", default=[], help="a setting for Maskline; may repeat")
    parser.add_argument("--score-class", help="score the IoU of the class with this name, not the mean")
    parser.add_argument("--runtime", default="onnxruntime", help="what `maskline predict` runs the model with")
    options = parser.parse_args()
    survey = check(load_config(overrides=[*options.set, {"data.sources": [options.data]}]).data)
    data = survey.require_sound()
    if data.dtype != "uint8" or data.channels not in (1, 3):
        parser.error("the peer reads only 8-bit grey or colour images")
    if options.score_class not in (None, *data.class_names):
        parser.error(f"--score-class must be one of: {', '.join(data.class_names)}")
    with tempfile.TemporaryDirectory() as folder:
        compare(options, survey, Path(folder))
