"""The process in which TFX runs, so that its chatter, its memory and its crashes stay out of the caller's."""

import gc
import json
import logging
import os
import re
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from maskline.modules import events
from maskline.modules.config.schema import Config
from maskline.modules.errors import InputError, RunError
from maskline.pipeline.beam_options import IN_PROCESS
from maskline.pipeline.steps import STEPS
from maskline.pipeline.supervisor import INTERRUPTED, REQUEST_FILE

# From LiveModel on, results depend on what is live, which no cache key holds.
_CACHED_STEPS = STEPS[: STEPS.index("LiveModel")]


class _StepAnnouncer(logging.Handler):
    """TFX's runners have no callback, but they log the start and the end of each step."""

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.fullmatch(r"(?:Component|node) %s is (running|finished)\.", str(record.msg)):
            events.emit("step", name=record.getMessage().split()[1], finished=found[1] == "finished")


def _run_pipeline(request: dict[str, Any]) -> None:
    from absl import logging as tfx_logging
    from tfx.dsl.compiler import compiler, constants
    from tfx.orchestration.local.local_dag_runner import LocalDagRunner
    from tfx.orchestration.portable import runtime_parameter_utils

    from maskline.pipeline.graph import create_pipeline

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
    runner = LocalDagRunner
    if request["runner"] == "beam":
        from apache_beam.options.pipeline_options import StandardOptions
        from tfx.orchestration.beam.beam_dag_runner import BeamDagRunner

        runner, StandardOptions.DEFAULT_RUNNER = BeamDagRunner, IN_PROCESS  # it takes no options of its own
    runner().run_with_ir(compiled)


def _end_with_caller() -> None:
    """The caller holds our standard input open for as long as it lives."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    """The child's side. It starts in the run's folder, and its output goes to the log."""
    threading.Thread(target=_end_with_caller, daemon=True).start()
    gc.set_threshold(200_000, 50, 100)  # TFX's imports and graphs are millions of long-lived objects
    try:
        _run_pipeline(json.loads(Path(REQUEST_FILE).read_bytes()))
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
