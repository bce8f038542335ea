"""Earlier releases' own code, from the git history."""

import shutil
import subprocess

import pytest

from tests.samples import ROOT, save

RELEASES = ["d2bd704", "e3a1991"]
THE_OLD_COMMAND = """
import os
from maskline.pipeline.cli import main
assert main.__file__.startswith(os.environ["PYTHONPATH"])
main.main()
"""


def source_of(release, folder):
    if not (ROOT / ".git").exists():
        pytest.skip("earlier releases come from the git history, and this copy has none")
    archive = subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"{archive.stderr.decode()} A shallow clone needs `git fetch --unshallow`."
    shutil.unpack_archive(save(folder / "source.tar", archive.stdout), folder)
    return folder
