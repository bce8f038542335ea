"""Runs and schedules on Vertex AI Pipelines."""

import json
import secrets
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from google.api_core.exceptions import AlreadyExists
from google.cloud.aiplatform_v1 import PipelineJob

from maskline.modules.cloud.vertex import connect, explained, location, patiently, poll
from maskline.modules.config.cloud import CloudConfig
from maskline.pipeline.cluster.following import RunState, state_of


class Vertex:
    def __init__(self, cloud: CloudConfig) -> None:
        self._cloud, self._parent, self._retry = cloud, location(cloud), patiently(cloud)
        with explained():
            self._client = connect("Pipeline", cloud)

    def _request(self, job: dict[str, Any]) -> dict[str, Any]:
        labels = job["labels"] | ({"experiment": self._cloud.experiment} if self._cloud.experiment else {})
        return {"parent": self._parent, "pipeline_job": PipelineJob.from_json(json.dumps(job | {"labels": labels}))}

    def _get(self, run_id: str) -> Any:
        return self._client.get_pipeline_job(name=f"{self._parent}/pipelineJobs/{run_id}", retry=self._retry)

    @explained()
    def submit(self, job: dict[str, Any]) -> str:
        run_id = f"{self._cloud.name}-{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        with suppress(AlreadyExists):  # an earlier try got through
            self._client.create_pipeline_job(self._request(job) | {"pipeline_job_id": run_id}, retry=self._retry)
        if self._cloud.experiment:
            self._file_under(self._cloud.experiment, run_id)
        return run_id

    def _file_under(self, experiment: str, run_id: str) -> None:
        """Adds the run to an experiment. Vertex can do that only once the run has started."""
        for _ in poll(self._cloud.poll_interval):
            job = self._get(run_id)
            if job.job_detail.pipeline_run_context.name:
                break
            if state_of(job.state.name) != "running":
                return
        client, store = connect("Metadata", self._cloud), f"{self._parent}/metadataStores/default"
        context = {"display_name": experiment, "schema_title": "system.Experiment", "schema_version": "0.0.1"}
        context["metadata"] = {"experiment_deleted": False}  # type: ignore[assignment]
        with suppress(AlreadyExists):
            client.create_context(parent=store, context=context, context_id=experiment, retry=self._retry)
        children = [job.job_detail.pipeline_run_context.name]
        client.add_context_children(
            context=f"{store}/contexts/{experiment}", child_contexts=children, retry=self._retry
        )

    @explained()
    def schedule(self, job: dict[str, Any], cron: str) -> str:
        client, name = connect("Schedule", self._cloud), self._cloud.name
        schedule = {
            "display_name": name,
            "cron": cron,
            "max_concurrent_run_count": 1,
            "create_pipeline_job_request": self._request(job),
        }

        def named() -> list[Any]:
            listed = client.list_schedules({"parent": self._parent, "filter": f'display_name="{name}"'})
            return [schedule for schedule in listed if schedule.state.name != "COMPLETED"]

        # The new one first, so that a failure leaves a schedule; any that a retry doubled go with the old.
        made = client.create_schedule(parent=self._parent, schedule=schedule, retry=self._retry)
        for other in self._retry(named)():
            if other.name != made.name:
                client.delete_schedule(name=other.name, retry=self._retry)
        return made.name

    @explained()
    def progress(self, run_id: str) -> RunState:
        job = self._get(run_id)
        steps = {task.task_name: state_of(task.state.name) for task in job.job_detail.task_details}
        return RunState(state_of(job.state.name), steps, job.error.message)

    @explained()
    def cancel(self, run_id: str) -> None:
        self._client.cancel_pipeline_job(name=f"{self._parent}/pipelineJobs/{run_id}", retry=self._retry)
