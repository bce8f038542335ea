"""Has a fresh process load and call a model, as a server would."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from maskline.modules.cache import plain_path
from maskline.modules.environment import child_environment
from maskline.modules.serving.card import model_digest

_TIMEOUT = 900
_SOUND: set[str] = set()  # by content, so a call made beside other work holds for a true copy


def why_unusable(model: Path) -> str | None:
    content = model_digest(model)
    if content in _SOUND:
        return None
    command = [sys.executable, "-m", "maskline.modules.serving.probe", str(plain_path(model.absolute()))]
    with tempfile.TemporaryDirectory() as empty:  # where no file can shadow a module
        try:
            done = subprocess.run(
                command,
                cwd=empty,
                env={**os.environ, **child_environment()},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            return f"it gave no answer within {_TIMEOUT} s."
    if done.returncode:
        return done.stdout.strip() or f"the process ended with status {done.returncode}."
    _SOUND.add(content)
    return None
