"""Times `check` on each labelling tool's format, with some images and with ten times as many.

python benchmarks/layout_scaling.py [IMAGES]
"""

import sys
import tempfile
from pathlib import Path

from label_files import WRITERS, scenes
from measuring import maskline, measure

if __name__ == "__main__":
    images = int(sys.argv[1]) if sys.argv[1:] else 500
    for write in WRITERS:
        seconds = []
        for count in (images, 10 * images):
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), scenes(count))
                seconds.append(measure(maskline("check", folder, "--json")).seconds)
        print(f"{write.__name__}: {seconds[0]:.1f} s and {seconds[1]:.1f} s, {seconds[1] / seconds[0]:.1f} times")
