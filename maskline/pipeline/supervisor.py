"""Starts the process in which TFX runs, and relays its progress."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskline.modules.environment import child_environment
from maskline.modules.errors import InputError, RunError
from maskline.modules.events import EVENTS_VARIABLE, Event, Listener

INTERRUPTED = 128 + signal.SIGINT
_SECONDS_TO_SAVE = 120


def supervise(request: dict[str, Any], folder: Path, listener: Listener, tf_config: str = "") -> dict[str, float]:
    """Returns the seconds that each step took."""
    log, events = folder / "pipeline.log", folder / "events.jsonl"
    folder.mkdir()
    listener({"kind": "launch", "log": str(log)})
    (folder / "request.json").write_text(json.dumps(request, indent=2))
    events.touch()
    seconds: dict[str, float] = {}
    step, started, failure = "Start-up", time.monotonic(), None

    def relay(event: Event) -> None:
        nonlocal step, started, failure
        if event["kind"] == "step" and event["finished"]:
            event["seconds"] = seconds[step] = round(time.monotonic() - started, 2)
        elif event["kind"] == "step":
            step, started = event["name"], time.monotonic()
        elif event["kind"] == "failure":
            failure = event
        listener(event)

    with log.open("wb") as output, events.open("rb") as incoming:
        # Run in its own folder, where no file of the user's can shadow a module.
        process = subprocess.Popen(
            [sys.executable, "-m", "maskline.pipeline.launch", "request.json"],
            cwd=folder,
            env={**os.environ, **child_environment(), EVENTS_VARIABLE: str(events), "TF_CONFIG": tf_config},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        pending = b""

        def relay_until_exit(deadline: float = math.inf) -> None:
            nonlocal pending
            running = True
            while running and time.monotonic() < deadline:
                time.sleep(0.05)
                running = process.poll() is None
                *lines, pending = (pending + incoming.read()).split(b"\n")
                for line in lines:
                    relay(json.loads(line))
                listener({"kind": "tick"})

        try:
            relay_until_exit()
        except (KeyboardInterrupt, SystemExit):
            process.terminate()  # a Trainer saves first; a second Ctrl-C doesn't wait for that
            with suppress(RunError, InputError):
                relay_until_exit(time.monotonic() + _SECONDS_TO_SAVE)
            raise
        finally:
            with suppress(ProcessLookupError), process:
                os.killpg(process.pid, signal.SIGKILL)

    if process.returncode in (INTERRUPTED, -signal.SIGTERM):
        raise KeyboardInterrupt
    if failure and failure["bad_input"]:
        raise InputError(failure["message"])
    if process.returncode:
        cause = failure["message"] if failure else _describe_exit(process.returncode)
        raise RunError(f"{step} failed: {cause}\nThe full log is {log}")
    events.unlink()
    return seconds


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, most often for lack of memory. Try a smaller train.batch_size."
    return f"it ended with {signal.Signals(-status).name if status < 0 else f'status {status}'}."
