"""The time and memory of `suggest` against those of `predict`, on links to a folder's images.

Usage: python benchmarks/suggest_speed.py WORKDIR IMAGES [COUNT...]
"""

import sys
import tempfile
from pathlib import Path

from measuring import maskline, measure
from relabelling import link_image


def main(workdir: str, images: str, *counts: str) -> None:
    files = sorted(Path(images).iterdir())
    for count in map(int, counts or ("1000", "10000")):
        with tempfile.TemporaryDirectory() as scratch:
            for at in range(count):
                link_image(Path(scratch, "pool"), str(at), files[at % len(files)])
            for command in (["predict"], ["suggest", "--count", "50"]):
                options = ["--workdir", workdir, "--out", f"{scratch}/{command[0]}", "--json"]
                done = measure(maskline(*command, f"{scratch}/pool", *options), interval=1)
                print(f"{command[0]}, {count:,} images: {done.seconds:.0f} s, {done.megabytes:,.0f} MB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
