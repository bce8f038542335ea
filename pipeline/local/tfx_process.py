"""Runs TFX in a child process, so that its log lines, its memory and its crashes stay out of the caller's."""

import errno
import gc
import json
import logging
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskline.modules import events
from maskline.modules.config.passwords import redacted
from maskline.modules.config.schema import Config
from maskline.modules.errors import DISK_FULL, InputError, RunError, described
from maskline.modules.events import EVENTS_VARIABLE, Event, Listener
from maskline.modules.files import write_atomically
from maskline.modules.processes import describe_exit, python_command, start
from maskline.pipeline.beam_options import IN_PROCESS
from maskline.pipeline.steps import STEPS

INTERRUPTED = 128 + signal.SIGINT
LOG_FILE, REQUEST_FILE, _EVENTS_FILE = "pipeline.log", "request.json", "events.jsonl"
_SECONDS_TO_SAVE = 120
_FULL_BYTES = 2**20
_TO_SAVE_MEMORY = {
    **dict.fromkeys(
        ("Ingest", "ImportExampleGen", "StatisticsGen", "Transform"),
        "This step reads whole images. Cut the largest ones into smaller images, or use a machine with more memory.",
    ),
    "Trainer": "Try a smaller train.batch_size, or --set train.input.cache=disk.",
    **dict.fromkeys(
        ("Evaluator", "Report"),
        "This step works on whole test images, so the training settings make no difference. Free some memory and run "
        "the same command again, which does not train again; or cut the largest test images into smaller ones.",
    ),
}
# From LiveModel on, results depend on what is live, which no cache key holds.
_CACHED_STEPS = STEPS[: STEPS.index("LiveModel")]


def run_in_child(request: dict[str, Any], folder: Path, listener: Listener, tf_config: str = "") -> dict[str, float]:
    """Runs the pipeline in a child, and relays its progress. Returns the seconds that each step took."""
    folder.mkdir()
    (folder / REQUEST_FILE).write_text(json.dumps(request, indent=2))
    log, progress = folder / LOG_FILE, folder / _EVENTS_FILE
    progress.touch()
    process = start(python_command(__name__), log, {EVENTS_VARIABLE: str(progress), "TF_CONFIG": tf_config})
    try:
        listener({"kind": "launch", "log": str(log)})
        return _supervise(process, folder, listener)
    finally:
        _end(process)
        with suppress(OSError):
            write_atomically(log, redacted(log.read_bytes().decode(errors="replace")))


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError), process:
        if process.stdin and not process.stdin.closed:  # or it was ended before, and its number may be another's
            os.killpg(process.pid, signal.SIGKILL)


def _supervise(process: subprocess.Popen[bytes], folder: Path, listener: Listener) -> dict[str, float]:
    log, progress = folder / LOG_FILE, folder / _EVENTS_FILE
    seconds: dict[str, float] = {}
    step, started = "Start-up", time.monotonic()
    failure: events.Failure | None = None

    def relay(event: Event) -> None:
        nonlocal step, started, failure
        if event["kind"] == "step" and event["finished"]:
            event["seconds"] = seconds[step] = round(time.monotonic() - started, 2)
        elif event["kind"] == "step":
            step, started = event["name"], time.monotonic()
        elif event["kind"] == "failure":
            failure = event
        listener(event)

    with progress.open("rb") as incoming:
        relayed = events.RelayedEvents(incoming)

        def relay_until_exit(deadline: float = math.inf) -> None:
            running = True
            while running and time.monotonic() < deadline:
                time.sleep(0.05)
                running = process.poll() is None
                for event in relayed.new():
                    relay(event)
                listener({"kind": "tick"})

        try:
            relay_until_exit()
        except (KeyboardInterrupt, SystemExit):
            process.terminate()  # a Trainer saves first; a second Ctrl-C doesn't wait for that
            with suppress(RunError, InputError):
                relay_until_exit(time.monotonic() + _SECONDS_TO_SAVE)
            raise
        finally:
            _end(process)

    if process.returncode in (INTERRUPTED, -signal.SIGTERM):
        raise KeyboardInterrupt
    if failure and failure["bad_input"]:
        raise InputError(failure["message"])
    if process.returncode:
        cause = redacted(failure["message"]) if failure else _describe_exit(process.returncode, step)
        if shutil.disk_usage(folder).free < _FULL_BYTES or os.strerror(errno.ENOSPC) in cause:
            cause += f"\n{DISK_FULL}"
        raise RunError(f"{step} failed: {cause}\nThe full log is {log}")
    progress.unlink()
    return seconds


def _describe_exit(status: int, step: str) -> str:
    advice = _TO_SAVE_MEMORY.get(step, "Close other programs, or use a machine with more memory.")
    return f"it {describe_exit(status)}." + (f"\n{advice}" if status == -signal.SIGKILL else "")


class _StepAnnouncer(logging.Handler):
    """TFX's runners have no callback, but they log the start and the end of each step."""

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.fullmatch(r"(?:Component|node) %s is (running|finished)\.", str(record.msg)):
            events.relay(events.step(record.getMessage().split()[1], finished=found[1] == "finished"))


def _run_pipeline(request: dict[str, Any]) -> None:
    from absl import logging as tfx_logging
    from tfx.dsl.compiler import compiler, constants
    from tfx.orchestration.local.local_dag_runner import LocalDagRunner
    from tfx.orchestration.portable import runtime_parameter_utils

    from maskline.pipeline.graph import create_pipeline

    config = Config.model_validate(request["config"])
    pipeline = create_pipeline(config, request["workdir"], request["data_digest"], request["warnings"])
    compiled = compiler.Compiler().compile(pipeline)
    for node in compiled.nodes:
        cached = node.pipeline_node.node_info.id in _CACHED_STEPS
        node.pipeline_node.execution_options.caching_options.enable_cache = cached
        if not cached and not request["gate"]:
            node.pipeline_node.execution_options.skip.SetInParent()
    runtime_parameter_utils.substitute_runtime_parameter(
        compiled, {constants.PIPELINE_RUN_ID_PARAMETER_NAME: request["run_id"]}
    )
    tfx_logging.set_verbosity(tfx_logging.INFO)
    tfx_logging.get_absl_logger().addHandler(_StepAnnouncer())
    runner = LocalDagRunner
    if request["runner"] == "beam":
        from apache_beam.options.pipeline_options import StandardOptions
        from tfx.orchestration.beam.beam_dag_runner import BeamDagRunner

        runner, StandardOptions.DEFAULT_RUNNER = BeamDagRunner, IN_PROCESS  # it takes no options of its own
    runner().run_with_ir(compiled)


def _end_with_caller() -> None:
    """Ends this process when the caller dies, which closes our standard input."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    """Runs the pipeline, in the child. It starts in the run's folder, and its output goes to the log."""
    threading.Thread(target=_end_with_caller, daemon=True).start()
    gc.set_threshold(200_000, 50, 100)  # TFX's imports and graphs are millions of long-lived objects
    try:
        _run_pipeline(json.loads(Path(REQUEST_FILE).read_bytes()))
    except KeyboardInterrupt:
        os._exit(INTERRUPTED)
    except Exception as error:
        logging.exception("The run failed.")
        events.relay(events.failure(error, described(error)))
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)  # tearing TensorFlow down takes seconds, and everything is on disk


if __name__ == "__main__":
    main()
