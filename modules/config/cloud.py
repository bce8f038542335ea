"""The `cloud` section: only `maskline kubeflow`, and the runs that it starts, read it."""

from typing import Annotated, Any

from pydantic import Field, StringConstraints, model_validator

from maskline.modules.config.values import Duration, Parallel, Section

Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9-]{0,61}[a-z0-9]$")]
Label = Annotated[str, StringConstraints(pattern=r"^[a-z0-9_-]{1,63}$")]


class Resources(Section):
    cpu: float | None = Field(None, gt=0)
    memory_gb: float | None = Field(None, gt=0)
    accelerator: str | None = None
    accelerator_count: Parallel = 1


class VertexTraining(Section):
    machine_type: str | None = Field(None, description="Trains in a Vertex CustomJob, on machines of this type.")
    accelerator: str | None = Field(None, description="For the chief and each worker, such as `NVIDIA_L4`.")
    accelerator_count: Parallel = Field(1, description="On each of them.")
    workers: int = Field(0, ge=0, le=2**16, description="Machines beside the chief.")
    parameter_servers: int = Field(0, ge=0, le=2**16, description="Machines that hold the weights.")
    parameter_server_machine_type: str | None = Field(None, description="By default the same as the others'.")
    job_spec: dict[str, Any] = Field({}, description="A whole CustomJobSpec, in place of the settings above.")

    @property
    def is_wanted(self) -> bool:
        return bool(self.machine_type or self.job_spec)

    @model_validator(mode="after")
    def _fit_together(self) -> "VertexTraining":
        shaped = self.accelerator or self.workers or self.parameter_servers
        if self.job_spec and (self.machine_type or shaped):
            raise ValueError(
                "has a job_spec, which already describes the machines, and also machine settings; leave one out"
            )
        if shaped and not self.machine_type:
            raise ValueError("has workers or an accelerator, but no machine_type; add one")
        if self.parameter_servers and not self.workers:
            raise ValueError("has parameter_servers, but no workers; add some")
        return self


class VertexServing(Section):
    model: Name | None = Field(None, description="Uploads each live version to the model registry, under this id.")
    endpoint: Name | None = Field(None, description="And deploys it to the endpoint of this id, made if need be.")
    image: str = Field(
        "us-docker.pkg.dev/vertex-ai/prediction/tf2-cpu.2-15:latest", description="The serving container."
    )
    machine_type: str = Field("n1-standard-2", description="Of the endpoint's replicas.")
    max_replicas: Parallel = Field(1, description="The endpoint scales from one to this.")

    @model_validator(mode="after")
    def _has_a_model(self) -> "VertexServing":
        if self.endpoint and not self.model:
            raise ValueError("has an endpoint, but no model; add one")
        return self


class CloudConfig(Section):
    name: Name = Field("maskline", description="Of the pipeline, its runs and its schedule.")
    image: str | None = Field(None, description="The container that every step runs in.")
    pipeline_root: str | None = Field(None, description="Where the platform keeps the steps' outputs.")
    workdir: str | None = Field(None, description="For served models, checkpoints and reports; by default the root.")
    resources: dict[str, Resources] = Field(
        {}, description="By step: `cpu`, `memory_gb`, `accelerator` and `accelerator_count`."
    )
    service_account: str | None = Field(None, description="That the steps run as.")
    labels: dict[Label, Label] = Field({}, description="On the job, or on Kubeflow's pods.")
    experiment: Name | None = Field(None, description="That runs are filed under.")
    fail_if_rejected: bool = Field(
        False, description="Makes a rejected run fail at its end, for the platform's alerts."
    )
    poll_interval: Duration = Field(30.0, description="The longest wait between looks at a job.")

    project: str | None = Field(None, description="Vertex: the Google Cloud project.")
    region: str | None = Field(None, description="Vertex: such as `europe-west4`.")
    network: str | None = Field(None, description="Vertex: the VPC network's full name.")
    continue_on_failure: bool = Field(True, description="Vertex: whether independent steps go on after one fails.")
    api_endpoint: str | None = Field(None, description="Vertex: in place of the region's own.")
    training: VertexTraining = Field(default_factory=VertexTraining.model_construct)
    serving: VertexServing = Field(default_factory=VertexServing.model_construct)

    host: str | None = Field(None, description="Kubeflow: the address of the Pipelines API.")
    namespace: str | None = Field(None, description="Kubeflow: yours, where there are several users.")
    volumes: dict[str, str] = Field({}, description="Kubeflow: volume claims, each with the path to mount it at.")
