"""The `cloud` section: only `maskline kubeflow`, and the runs that it starts, read it."""

from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BeforeValidator, Field, StringConstraints, field_validator, model_validator
from pydantic.alias_generators import to_camel, to_snake

from maskline.modules.config.values import Duration, Parallel, Section, as_list, key_name

Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9-]{0,61}[a-z0-9]$")]
Label = Annotated[
    str, StringConstraints(pattern=r"^([a-z0-9.-]{1,253}/)?[A-Za-z0-9_.-]{1,63}$")
]  # as Kubernetes allows
Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_KUBERNETES_WORDS = {"operator": ("Equal", "Exists"), "effect": ("NoSchedule", "PreferNoSchedule", "NoExecute")}


def is_kubernetes_secret(secret: str) -> bool:
    """Says whether it has Kubernetes' form, SECRET/KEY. Secret Manager's are a name alone, or a whole path."""
    return secret.count("/") == 1


class Toleration(Section):
    """As Kubernetes writes it. With no value, it tolerates any."""

    key: str | None = None
    operator: str | None = None
    value: str | None = None
    effect: str | None = None
    toleration_seconds: int | None = Field(
        None, ge=0, validation_alias=AliasChoices("toleration_seconds", "tolerationseconds")
    )

    @field_validator("operator", "effect")
    @classmethod
    def _in_its_own_spelling(cls, typed: str, info: Any) -> str:
        words = _KUBERNETES_WORDS[info.field_name]
        for word in words:
            if key_name(typed).replace("_", "") == word.lower():
                return word
        raise ValueError(f"should be one of {', '.join(words)}")

    def for_kubernetes(self) -> dict[str, Any]:
        stated = {to_camel(name): value for name, value in self.model_dump(exclude_none=True).items()}
        return {"operator": "Exists" if self.value is None else "Equal"} | stated


Tolerations = Annotated[tuple[Toleration, ...], BeforeValidator(as_list)]


class Resources(Section):
    cpu: float | None = Field(None, gt=0)
    memory_gb: float | None = Field(None, gt=0)
    accelerator: str | None = None
    accelerator_count: Parallel = 1
    node_selector: dict[str, str] = {}
    tolerations: Tolerations = ()


class Pool(NamedTuple):
    """Of a CustomJob's machines."""

    replicas: int
    machine_type: str | None
    accelerator: str | None = None
    accelerator_count: int = 0


def _fields(message: Any) -> dict[str, Any]:
    """Gives the fields of a part of a job spec, whose keys have two spellings."""
    return {to_snake(key): value for key, value in message.items()} if isinstance(message, dict) else {}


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

    @property
    def pools(self) -> list[Pool]:
        """Vertex goes by position: the chief, the workers, the parameter servers."""
        if not self.job_spec:
            machine = self.machine_type, self.accelerator, self.accelerator_count if self.accelerator else 0
            server = self.parameter_server_machine_type or self.machine_type
            return [Pool(1, *machine), Pool(self.workers, *machine), Pool(self.parameter_servers, server)]
        pools = []
        for pool in map(_fields, _fields(self.job_spec).get("worker_pool_specs", ())):
            spec = _fields(pool.get("machine_spec"))
            kinds, count = (spec.get("machine_type"), spec.get("accelerator_type")), spec.get("accelerator_count", 0)
            pools.append(Pool(int(pool.get("replica_count", 0)), *kinds, int(count)))
        return pools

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
    image: str | None = Field(None, description="The serving container; by default cloud.image, with `maskline serve`.")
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
    pipeline_root: str | None = Field(
        None,
        description="Where the platform keeps the steps' outputs; by default Kubeflow's own, or on Vertex the workdir.",
    )
    workdir: str | None = Field(None, description="For served models, checkpoints and reports; by default the root.")
    resources: dict[str, Resources] = Field(
        {},
        description="By step: `cpu`, `memory_gb`, `accelerator`, `accelerator_count`, "
        "and on Kubeflow `node_selector` and `tolerations`.",
    )
    environment: dict[Variable, str] = Field({}, description="Variables for every step. The spec shows their values.")
    secrets: dict[Variable, str] = Field(
        {}, description="Variables from secrets: `SECRET/KEY` on Kubeflow, and a name in Secret Manager on Vertex."
    )
    service_account: str | None = Field(None, description="That the steps run as.")
    labels: dict[Label, Label] = Field({}, description="On the job, or on Kubeflow's pods.")
    experiment: Name | None = Field(None, description="That runs are filed under.")
    fail_if_rejected: bool = Field(
        False, description="Makes a rejected run fail at its end, for the platform's alerts."
    )
    poll_interval: Duration = Field(30.0, description="The longest wait between looks at a job.")
    turn_timeout: Duration = Field(
        900.0, description="How long other runs wait for a run whose next step has not started."
    )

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
    node_selector: dict[str, str] = Field({}, description="Kubeflow: labels that every step's node must have.")
    tolerations: Tolerations = Field((), description="Kubeflow: for every step, each as Kubernetes writes it.")
    pull_secrets: Annotated[tuple[str, ...], BeforeValidator(as_list)] = Field(
        (), description="Kubeflow: the secrets with which the image is pulled."
    )

    @property
    def shared_workdir(self) -> str:
        return self.workdir or self.pipeline_root or ""

    def trainer_machines(self) -> list[Any]:
        """Lists the machines that are asked for, if any. They decide the plan, and so the model."""
        if self.training.is_wanted:
            return [pool for pool in self.training.pools if pool.replicas]
        resources = self.resources.get("Trainer", Resources())
        return (
            [[resources.cpu, resources.accelerator, resources.accelerator_count]]
            if resources.cpu or resources.accelerator
            else []
        )
