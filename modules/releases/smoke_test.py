"""Has a fresh process load and call a model, as a server would."""

import json
import os
import subprocess
import sys
from pathlib import Path

from maskline.modules.cache import plain_path
from maskline.modules.environment import child_environment

_TIMEOUT = 900
_ERROR_LINES, _LINE_LENGTH = 12, 300


def why_unusable(model: Path) -> str | None:
    try:
        done = subprocess.run(
            [sys.executable, "-m", "maskline.modules.releases.smoke_test_client"],
            input=json.dumps(str(plain_path(model.absolute()))).encode(),
            cwd="/",  # where no file of the user's can shadow a module
            env={"PYTHONFAULTHANDLER": "1", **os.environ, **child_environment()},
            capture_output=True,
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired as error:
        return _with_errors(f"it gave no answer within {_TIMEOUT} s.", error.stderr or b"")
    if not (status := done.returncode):
        return None
    how = "was killed, perhaps for lack of memory" if status == -9 else f"ended with status {status}"
    return _with_errors(done.stdout.decode(errors="replace").strip() or f"the process {how}.", done.stderr)


def _with_errors(finding: str, errors: bytes) -> str:
    """A crash in native code, or a failed import, is explained nowhere else."""
    lines = [line[:_LINE_LENGTH] for line in errors.decode(errors="replace").splitlines() if line.strip()]
    heading = f"{finding}\nThe last lines of its error output:"
    return "\n    ".join([heading, *lines[-_ERROR_LINES:]]) if lines else finding
