"""How `maskline check` scales: time and peak memory on a set, and on ten copies of it.

python benchmarks/check_speed.py OXFORD_PETS_FOLDER
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from measuring import maskline, measure, multiply_pets

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pets", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            multiply_pets(options.pets, Path(folder), copies)
            runs = [measure(maskline("check", folder, "--json")) for _ in range(options.repeats)]
        pairs, seconds = json.loads(runs[0].output)["pairs"], statistics.median(run.seconds for run in runs)
        megabytes = max(run.megabytes for run in runs)
        print(f"{pairs:,} pairs: {seconds:.2f} s, {pairs / seconds:.0f} pairs/s, {megabytes:.0f} MB")
