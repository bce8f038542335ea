"""How a whole run scales outside training: time and peak memory on a set, and on ten copies of it.

python benchmarks/scaling.py OXFORD_PETS_FOLDER
"""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import maskline, measure, multiply_pets, training_of

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pets", type=Path)
    parser.add_argument("--time-budget", default="15s")
    options = parser.parse_args()
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            data, workdir = Path(folder, "data"), Path(folder, "work")
            multiply_pets(options.pets, data, copies)
            arguments = ["--data", str(data), "--workdir", str(workdir), "--time-budget", options.time_budget]
            run = measure(maskline("run", *arguments, "--json"), interval=1)
            outside = run.seconds - training_of(workdir)["seconds"]
        print(f"{copies} copies: {outside:.0f} s outside the budget, {run.megabytes:.0f} MB")
        print(f"  {json.loads(run.output)['seconds']}", flush=True)
