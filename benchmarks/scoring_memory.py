"""The peak memory of scoring one large image, with an untrained network whose masks are as ragged as any can be.

python benchmarks/scoring_memory.py --side 6000 --classes 20 --geometry tiles

`evaluate` is the command. `pipeline` is the work of the Evaluator and the Report for two models, with TFX loaded.
`export` is the check of an ONNX file against its SavedModel. Each runs in a process of its own.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image


def prepare(folder: Path, options: argparse.Namespace) -> None:
    import keras

    from maskline.modules.config.data import DataConfig
    from maskline.modules.config.model import ModelConfig
    from maskline.modules.data.description import ClassInfo
    from maskline.modules.evaluation.labelled_data import survey_for
    from maskline.modules.events import ignore
    from maskline.modules.exports.card import Card, Normalisation
    from maskline.modules.exports.onnx_graph import to_onnx
    from maskline.modules.exports.saved_model import export_model
    from maskline.modules.models.network import build_network
    from maskline.modules.preprocessing.geometry import Geometry

    random, side = np.random.default_rng(0), options.side
    blocks = Image.fromarray(random.integers(0, options.classes, (side // 20,) * 2, np.uint8))
    image = Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8))
    for name, picture in (
        ("images/a.jpg", image),
        ("masks/a.png", blocks.resize(image.size, Image.Resampling.NEAREST)),
    ):
        (folder / "data" / name).parent.mkdir(parents=True)
        picture.save(folder / "data" / name)
    tiles = Geometry(mode="tiles", height=options.tile, width=options.tile, overlap=192)
    card = Card(
        classes=[ClassInfo(name=f"class {value}", value=value) for value in range(options.classes)],
        background=0,
        ignored_values=[],
        channels=3,
        dtype="uint8",
        geometry=tiles if options.geometry == "tiles" else Geometry(height=256, width=256),
        normalisation=Normalisation(mean=[128] * 3, deviation=[64] * 3),
        fingerprint="",
        data_digest="",
    )
    keras.utils.set_random_seed(0)
    network = build_network(ModelConfig(depth=1, width=2), 3, options.classes)
    export_model(network, card, str(folder / "model"))
    (folder / "network.onnx").write_bytes(to_onnx(network, card))
    survey, _ = survey_for(card, DataConfig.model_validate({"sources": folder / "data"}), ignore)
    (folder / "description.json").write_text(survey.require_sound().model_dump_json())


def evaluate(folder: Path, _: argparse.Namespace) -> None:
    from maskline.pipeline.cli.main import maskline

    maskline(["evaluate", "--data", str(folder / "data"), "--model", str(folder / "model")], standalone_mode=False)


def pipeline(folder: Path, _: argparse.Namespace) -> None:
    import maskline.pipeline.graph  # noqa: F401
    from maskline.modules.data.description import Description
    from maskline.modules.evaluation.examples import Example
    from maskline.modules.evaluation.tfma.extractor import PredictedMasks
    from maskline.modules.report.galleries import draw_panels
    from maskline.modules.tasks.counts import Truth

    data = Description.model_validate_json((folder / "description.json").read_bytes())
    image, mask = ((folder / "data" / name).read_bytes() for name in ("images/a.jpg", "masks/a.png"))
    example = Example(image, True, "uint8", mask)
    predictions = [PredictedMasks(folder / "model", str(folder / role), data).of(example) for role in ("new", "live")]
    truth = Truth(example.mask, data)
    print(
        [truth.count(prediction)["confusion"].trace() for prediction in predictions], truth.doubted_share(predictions)
    )
    del truth
    draw_panels(example.raster().pixels, example.labels, predictions, data)


def export(folder: Path, _: argparse.Namespace) -> None:
    from maskline.modules.conversion.converter import checked_export
    from maskline.modules.data.decoding.images import read_image
    from maskline.modules.inference.runtimes import SavedModel

    images = [read_image(folder / "data/images/a.jpg")]
    checked_export((folder / "network.onnx").read_bytes(), "onnx", SavedModel(folder / "model"), images)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (prepare, evaluate, pipeline, export)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=6000)
    parser.add_argument("--classes", type=int, default=20)
    parser.add_argument("--geometry", choices=["resize", "tiles"], default="tiles")
    parser.add_argument("--tile", type=int, default=768)
    parser.add_argument("--tasks", nargs="+", choices=list(tasks)[1:], default=list(tasks)[1:])
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        tasks[options.child[0]](Path(options.child[1]), options)
        print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:,.0f} MB")
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("prepare", *options.tasks):
            done = subprocess.run([sys.executable, *sys.argv, "--child", name, scratch], capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{name} ended with status {done.returncode}:\n{done.stderr}")
            if name != "prepare":
                print(f"{name}: {done.stdout.splitlines()[-1]}", flush=True)
