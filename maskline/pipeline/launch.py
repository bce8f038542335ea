"""The process in which TFX runs, so that its chatter, its memory and its crashes stay out of the caller's."""

import gc
import json
import logging
import os
import re
import select
import signal
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any

from maskline.modules import events
from maskline.modules.config.schema import Config
from maskline.modules.errors import InputError, RunError
from maskline.modules.imports import UNUSED_BY_TFX, hidden
from maskline.modules.training.distribution.launcher import stand_by
from maskline.pipeline.beam_options import IN_PROCESS
from maskline.pipeline.steps import STEPS
from maskline.pipeline.supervisor import INTERRUPTED, LOG_FILE, REQUEST_FILE

# From LiveModel on, results depend on what is live, which no cache key holds.
_CACHED_STEPS = STEPS[: STEPS.index("LiveModel")]


class _StepAnnouncer(logging.Handler):
    """TFX's runners have no callback, but they log the start and the end of each step."""

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.fullmatch(r"(?:Component|node) %s is (running|finished)\.", str(record.msg)):
            events.emit("step", name=record.getMessage().split()[1], finished=found[1] == "finished")


def launch() -> None:
    request = _take_request(wait=False)

    with hidden(*UNUSED_BY_TFX):
        from absl import logging as tfx_logging
        from tfx.dsl.compiler import compiler, constants

        request = request or _take_request(wait=False)  # the sooner, the sooner the chief starts to load

        from tfx.orchestration.local.local_dag_runner import LocalDagRunner
        from tfx.orchestration.portable import runtime_parameter_utils

        from maskline.components.ingest import ON_DESCRIBED
        from maskline.modules.training.drafting import give_head_start
        from maskline.pipeline.graph import create_pipeline

    request = request or _take_request(wait=True)
    config = Config.model_validate(request["config"])
    pipeline = create_pipeline(config, request["workdir"], request["data_digest"])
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
    trainer = next(step for step in pipeline.components if step.id == "Trainer")
    ON_DESCRIBED.append(partial(give_head_start, json.loads(trainer.exec_properties["custom_config"])))
    runner = LocalDagRunner
    if request["runner"] == "beam":
        from apache_beam.options.pipeline_options import StandardOptions
        from tfx.orchestration.beam.beam_dag_runner import BeamDagRunner

        runner, StandardOptions.DEFAULT_RUNNER = BeamDagRunner, IN_PROCESS  # it takes no options of its own
    runner().run_with_ir(compiled)


def _take_request(wait: bool) -> dict[str, Any]:
    """The caller names the run's folder on our standard input. Not in a thread: two that import can deadlock."""
    if not select.select([0], [], [], None if wait else 0)[0]:
        return {}
    with open(0, "rb", buffering=0, closefd=False) as caller:
        order = json.loads(caller.readline() or b"null")
    if not order:
        os._exit(1)
    threading.Thread(target=_end_with_caller, daemon=True).start()
    folder = Path(order["folder"])
    os.chdir(folder)
    os.environ.update(order["variables"])
    with (folder / LOG_FILE).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    request = json.loads((folder / REQUEST_FILE).read_bytes())
    stand_by(Config.model_validate(request["config"]).runtime, folder / "worker.log")
    return request


def _end_with_caller() -> None:
    """The caller holds our standard input open for as long as it lives."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    gc.set_threshold(200_000, 50, 100)  # TFX's imports and graphs are millions of long-lived objects
    try:
        launch()
    except KeyboardInterrupt:
        os._exit(INTERRUPTED)
    except Exception as error:
        logging.exception("The run failed.")
        # Beam appends the name of its stage to a message.
        message = re.sub(r" \[while running '.*'\]$", "", str(error))
        message = message if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {message[:2000]}"
        events.emit("failure", bad_input=isinstance(error, InputError), message=message)
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)  # tearing TensorFlow down takes seconds, and everything is on disk


if __name__ == "__main__":
    main()
