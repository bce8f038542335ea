"""What each task's container runs: its step, in the run's turn, logged in the workdir.

A run on one machine has a launcher for all that surrounds the steps. Here the first and the last steps do that part.
"""

import argparse
import gc
import json
import logging
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from maskline.modules import events
from maskline.modules.cloud.messages import recorded_in
from maskline.modules.config.passwords import redacted
from maskline.modules.config.schema import Config
from maskline.modules.environment import RUN_VARIABLE, child_environment
from maskline.modules.errors import InputError, RunError, described
from maskline.pipeline.beam_options import see_buckets_as_workers_do, uses_dataflow
from maskline.pipeline.cluster.outcomes import (
    Invocation,
    after_ingest,
    history_of,
    keep_outputs,
    messages_file,
    record_result,
)
from maskline.pipeline.cluster.requirements import from_parameters
from maskline.pipeline.metadata.logs import FolderLog, StepRecord
from maskline.pipeline.steps import BEAM_STEPS, STEPS, VERDICT_TASK
from maskline.pipeline.workdir import Workdir

_REJECTED = 3


def run_task(executor: str, given: dict[str, Any]) -> int:
    values = given["inputs"]["parameterValues"]
    config, step = from_parameters(values["config"], values["data"], values["settings"]), values["step"]
    if step in BEAM_STEPS and uses_dataflow(config.runtime.beam_options):
        see_buckets_as_workers_do()
    invocation = Invocation(executor, given)
    os.environ[RUN_VARIABLE] = run_id = run_id_of(values["run"], invocation.uris)
    workdir = Workdir(config.cloud.shared_workdir).create_shared(config.cloud)

    nothing_to_train = step != STEPS[0] and FolderLog(workdir).outcome(run_id)  # as Ingest has found
    if not (nothing_to_train or step == VERDICT_TASK):
        _run_step(invocation, step, run_id, config, workdir)
    else:
        invocation.skip()
        if step == "Pusher" and config.cloud.serving.model:
            _make_up_for_deployment(workdir, run_id, config)
    if step == VERDICT_TASK and config.cloud.fail_if_rejected:
        record = history_of(workdir).run(run_id)
        if record.status == "rejected":
            print("\n  ".join(["The model was rejected.", *record.reasons]), file=sys.stderr)
            return _REJECTED
    return 0


def run_id_of(given: str, uris: list[str]) -> str:
    """Finds the run's id. Kubeflow before 2.5 doesn't fill it in, but keeps a step's files under it."""
    if re.fullmatch(r"\w[\w.-]*", given):
        return given
    tasks = "|".join((*STEPS, VERDICT_TASK))
    if found := re.fullmatch(rf".*/(\w[\w.-]*)/(?:{tasks})(?:_[^/]*)?/.*", uris[0], re.IGNORECASE):
        return found[1]
    raise InputError(
        f"The platform did not fill in this run's id, which is still {given}\nUse Kubeflow Pipelines 2.5 or later."
    )


def _run_step(invocation: Invocation, step: str, run_id: str, config: Config, workdir: Workdir) -> None:
    log, messages = FolderLog(workdir), workdir.root / messages_file(run_id, step)

    def until_next_step() -> float:
        return 0 if step == STEPS[-1] or log.outcome(run_id) else config.cloud.turn_timeout

    with recorded_in(messages) as told, workdir.turns.taken(run_id, events.relay, until_next_step):
        with _logged(log, run_id, step) as fields:
            _prepare(step, config)
            made = invocation.execute(step, config, workdir, log.read([run_id])[0].warnings)
            fields["outputs"] = outputs = keep_outputs(workdir, run_id, step, made)
            if step == STEPS[0]:
                after_ingest(workdir, run_id, config, outputs)
            fields["warnings"] = told.warnings()
        # Already after the Pusher, since the verdict stands even if the Report fails.
        if step in STEPS[-2:] or log.outcome(run_id):
            record_result(workdir, run_id, config)


def _make_up_for_deployment(workdir: Workdir, run_id: str, config: Config) -> None:
    """Deploys the live model again, since the last deployment may have failed, or the endpoint may be new."""
    from maskline.modules.cloud.vertex import deploy_live

    with workdir.turns.taken(run_id, events.ignore), _logged(FolderLog(workdir), run_id, "Pusher"):
        deploy_live(workdir.serving, config.cloud)


@contextmanager
def _logged(log: FolderLog, run_id: str, step: str) -> Iterator[dict[str, Any]]:
    """Gives the fields that the step's record gets at its end."""
    started, record = time.monotonic(), StepRecord(started=time.time())
    log.write_step(run_id, step, record)
    fields: dict[str, Any] = {}
    try:
        yield fields
        fields["state"] = "complete"
    except Exception as error:
        fields = {"state": "failed", "error": redacted(described(error)), "bad_input": isinstance(error, InputError)}
        raise
    finally:
        fields["seconds"] = round(time.monotonic() - started, 2)
        log.write_step(run_id, step, record.model_copy(update=fields))


def _prepare(step: str, config: Config) -> None:
    cloud = config.cloud
    if cloud.secrets:
        from maskline.modules.cloud.vertex import load_secrets

        load_secrets(cloud)
    asked, only_waits = cloud.resources.get(step), step == "Trainer" and cloud.training.is_wanted
    if asked and asked.accelerator and not only_waits:
        from maskline.modules.training.distribution.strategies import require_accelerators

        require_accelerators(asked.accelerator, asked.accelerator_count, f"cloud.resources.{step}", config.runtime)


def main() -> None:
    gc.set_threshold(200_000, 50, 100)  # TFX's imports and graphs are millions of long-lived objects
    # A task's credentials come from the metadata server, which a run on a laptop is told not to look for.
    os.environ.update({name: value for name, value in child_environment().items() if name != "NO_GCE_CHECK"})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a cancelled step gives up its turn
    parser = argparse.ArgumentParser()
    parser.add_argument("--executor_class_path", required=True)
    parser.add_argument("--json_serialized_invocation_args", required=True)
    arguments = parser.parse_args()
    try:
        status = run_task(arguments.executor_class_path, json.loads(arguments.json_serialized_invocation_args))
    except (InputError, RunError) as error:
        print(redacted(described(error)), file=sys.stderr)
        status = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        status = 130
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)  # tearing TensorFlow down takes seconds


if __name__ == "__main__":
    main()
