"""Runs and schedules on Kubeflow Pipelines 2."""

import io
import os
import secrets
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import kfp
import tenacity
from kfp_server_api import ApiException
from urllib3.exceptions import HTTPError

from maskline.modules.config.cloud import CloudConfig
from maskline.modules.config.passwords import reveal
from maskline.modules.errors import InputError, RunError
from maskline.pipeline.cluster.compiling import as_text
from maskline.pipeline.cluster.following import RunState, state_of

_PATIENCE = 20  # poll intervals, for which a transient error is retried
_TOKEN_VARIABLE = "MASKLINE_KFP_TOKEN"
_ERRORS = (ApiException, HTTPError, TimeoutError)


def _is_transient(error: BaseException) -> bool:
    status = getattr(error, "status", None) or 500
    return isinstance(error, _ERRORS) and (status >= 500 or status == 429)


class Kubeflow:
    def __init__(self, cloud: CloudConfig) -> None:
        self._cloud = cloud
        options = {"namespace": cloud.namespace} if cloud.namespace else {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            self._client = self._call(
                lambda: kfp.Client(reveal(cloud.host or ""), existing_token=os.environ.get(_TOKEN_VARIABLE), **options)
            )

    def _call(self, request: Callable[[], Any]) -> Any:
        """Makes the request, and repeats it after a transient error. It must be safe to repeat."""
        interval = self._cloud.poll_interval
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=tenacity.wait_exponential(interval / 30, interval, 1.5),
            stop=tenacity.stop_after_delay(_PATIENCE * interval),
            reraise=True,
        )
        try:
            with redirect_stdout(io.StringIO()):  # the client prints links
                return retrying(request)
        except _ERRORS as error:
            if not isinstance(error, ApiException) or _is_transient(error):
                raise RunError(f"{self._cloud.host} could not be reached, or failed: {error}") from error
            raise InputError(
                f"{self._cloud.host} refused the request ({error.status}): {getattr(error, 'body', '')}\n"
                f"Check cloud.host and cloud.namespace, and give a token in {_TOKEN_VARIABLE} if it needs one."
            ) from error

    def _listed(self, kind: str, experiment: str, name: str) -> list[Any]:
        """Lists the `runs` or the `recurring_runs` that have this name."""
        found, token = [], ""
        while True:
            page = getattr(self._client, f"list_{kind}")(page_token=token, page_size=100, experiment_id=experiment)
            found += [item for item in getattr(page, kind) or () if item.display_name == name]
            if not (token := page.next_page_token):
                return found

    @contextmanager
    def _arguments(self, job: dict[str, Any]) -> Iterator[dict[str, Any]]:
        cloud = self._cloud
        experiment = self._call(lambda: self._client.create_experiment(cloud.experiment or "Default"))
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "pipeline.yaml")
            file.write_text(as_text(job, cloud, "kfp", file), "utf-8")
            yield {
                "experiment_id": experiment.experiment_id,
                "pipeline_package_path": str(file),
                "params": job["runtimeConfig"]["parameterValues"],
                "pipeline_root": cloud.pipeline_root,
                "service_account": cloud.service_account,
            }

    def submit(self, job: dict[str, Any]) -> str:
        name = f"{self._cloud.name}-{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        with self._arguments(job) as arguments:

            def start() -> Any:  # a request that failed may yet have made the run
                made = self._listed("runs", arguments["experiment_id"], name)
                return made[0] if made else self._client.run_pipeline(job_name=name, **arguments)

            return self._call(start).run_id

    def schedule(self, job: dict[str, Any], cron: str) -> str:
        name = self._cloud.name
        with self._arguments(job) as arguments:
            # Kubeflow's cron begins with the seconds.
            arguments |= {"job_name": name, "cron_expression": f"0 {cron}", "no_catchup": True}
            made = self._call(lambda: self._client.create_recurring_run(**arguments)).recurring_run_id

        def remove_others() -> None:
            for other in self._listed("recurring_runs", arguments["experiment_id"], name):
                if other.recurring_run_id != made:
                    self._client.delete_recurring_run(other.recurring_run_id)

        self._call(remove_others)
        return made

    def progress(self, run_id: str) -> RunState:
        run = self._call(lambda: self._client.get_run(run_id))
        tasks = (run.run_details and run.run_details.task_details) or ()
        steps = {task.display_name: state_of(task.state) for task in tasks}
        return RunState(state_of(run.state), steps, run.error.message if run.error else "")

    def cancel(self, run_id: str) -> None:
        self._call(lambda: self._client.terminate_run(run_id))
