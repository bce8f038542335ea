"""What the labelling tools' own libraries write comes back as they draw it."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.samples import ROOT, assert_reads, survey_of

pytestmark = pytest.mark.engines
TOOLS = Path(os.environ.get("TOOLS") or ROOT / ".tools")


@pytest.mark.parametrize("tool", ["label_studio", "datumaro", "labelme"])
def test_masks_come_back_the_same(tmp_path, tool):
    subprocess.run(
        [TOOLS / tool / "bin/python", Path(__file__).with_name("written_by_tools.py"), tool, tmp_path], check=True
    )
    truth = {path.stem: np.asarray(Image.open(path)) for path in tmp_path.glob("answers/*")}
    assert len(truth) == 8
    assert_reads(survey_of(tmp_path / "data"), truth)
