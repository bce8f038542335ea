"""Times a command, and finds the peak memory of all its processes together."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Measurement:
    seconds: float
    megabytes: float
    output: str


def maskline(*arguments: str) -> list[str]:
    return [str(Path(sys.executable).with_name("maskline")), *arguments]


def measure(command: list[str], interval: float = 0.25) -> Measurement:
    """Memory is the proportional set size, so pages that processes share count once."""
    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.monotonic(), 0
        process = psutil.Popen(command, stdout=output)
        while True:
            with suppress(psutil.TimeoutExpired):
                status = process.wait(interval)
                break
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in (process, *process.children(True))))
        seconds = time.monotonic() - started
        if status not in (0, 3):
            raise subprocess.CalledProcessError(status, command)
        output.seek(0)
        return Measurement(seconds, peak / 1e6, output.read())


def training_of(workdir: Path) -> dict:
    """The steps, seconds, input wait and validation scores of the training that ended last."""
    return json.loads(max(workdir.glob("training/*/finished.json"), key=lambda path: path.stat().st_mtime).read_bytes())


def multiply_pets(pets: Path, folder: Path, copies: int) -> None:
    """Links each pair under several names, in the same splits."""
    for kind, pattern in (("images", "*.jpg"), ("annotations/trimaps", "[!.]*.png")):
        (folder / kind).mkdir(parents=True)
        for file in (pets / kind).glob(pattern):
            for copy in range(copies):
                (folder / kind / f"{copy}_{file.name}").symlink_to(file.resolve())
    for listing in ("annotations/trainval.txt", "annotations/test.txt"):
        lines = (pets / listing).read_text().splitlines()
        (folder / listing).write_text("".join(f"{copy}_{line}\n" for copy in range(copies) for line in lines))
