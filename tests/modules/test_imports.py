import importlib
import subprocess
import sys

import pytest

from maskline.modules.imports import hidden


def test_a_package_is_hidden_only_meanwhile_and_a_loaded_one_stays(tmp_path, monkeypatch):
    (tmp_path / "optional_extra.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="optional_extra"), hidden("optional_extra", "pytest"):
        assert importlib.import_module("pytest") is pytest
        importlib.import_module("optional_extra")
    assert importlib.import_module("optional_extra").ANSWER == 42
    assert sys.modules["pytest"] is pytest


@pytest.mark.parametrize(
    ("unused", "module"),
    [("UNUSED_BY_TFX", "maskline.pipeline.graph"), ("UNUSED_BY_WORKERS", "maskline.modules.training.session")],
)
def test_the_libraries_load_without_the_unused_packages(unused, module):
    script = f"from maskline.modules import imports\nwith imports.hidden(*imports.{unused}): import {module}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Error importing" not in done.stderr  # TFMA says so, and goes on with half of its names
