"""How well a model counts objects, and how many files it turns into objects each second.

python benchmarks/objects.py FOLDER [--labels 24] [--seconds 100] [--seed 0] [--set KEY=VALUE] [--keep DIR]

FOLDER has train/ and test/, each with images/ and masks/ that number their objects.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MASKLINE = Path(sys.executable).with_name("maskline")


def measure(options: argparse.Namespace, folder: Path) -> dict[str, float]:
    def maskline(*words: object) -> dict:
        command = [str(MASKLINE), *map(str, words), "--json"]
        return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE).stdout)

    home = options.folder.absolute()
    images = sorted((home / "train/images").iterdir())
    count = options.labels or len(images)
    shutil.copytree(home / "test", folder / "data/test")
    for image in (images[at * len(images) // count] for at in range(count)):
        for file in (image, *(home / "train/masks").glob(f"{image.stem}.*")):
            (folder / "data" / file.parent.relative_to(home)).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / "data" / file.relative_to(home))
    settings = [word for setting in (f"seed={options.seed}", *options.set) for word in ("--set", setting)]
    run = maskline("run", "--data", "data", "--time-budget", f"{options.seconds}s", *settings)
    predicted = maskline("predict", "data/test/images", "--out", "predicted", "--model", run["model"])
    scores = {name: run["metrics"]["objects"][name] for name in ("f1", "panoptic_quality", "count_error")}
    return scores | {"files_per_second": len(predicted["masks"]) / predicted["seconds"], **run["seconds"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name, default in {"labels": 0, "seconds": 100, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--keep", type=Path, help="a new folder for the workdir and the predictions")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print({name: round(value, 3) for name, value in measure(arguments, arguments.keep or Path(scratch)).items()})
