"""The far end of Vertex AI's gRPC services, on loopback. Its CustomJobs are real processes."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.cloud import aiplatform_v1 as api
from google.cloud import secretmanager
from google.longrunning.operations_pb2 import Operation
from google.protobuf.empty_pb2 import Empty

from tests.processes import free_port


class Missing(Exception):
    pass


def finished(result):
    operation = Operation(name="operations/1", done=True)
    operation.response.Pack(result if isinstance(result, Empty) else type(result).pb(result))
    return operation


class FakeVertex(grpc.GenericRpcHandler):
    def __init__(self, environment=None):
        self.things, self.calls, self.replicas = {}, [], {}
        self.secrets = {}  # by the name of their version
        self.faults = {}  # by method: status codes, each used once. `lost` does the work and loses the reply.
        self.course = [("SUCCEEDED", {})]  # what each look at a pipeline job finds; the last stays
        self._environment = environment

    def service(self, details):
        method = details.method.rpartition("/")[2]

        def handle(request, context):
            self.calls.append((method, request))
            fault = (self.faults.get(method) or [None]).pop(0)
            if isinstance(fault, grpc.StatusCode):
                context.abort(fault, "as the test asked")
            try:
                reply = getattr(self, method)(request)
            except (Missing, FileExistsError) as error:
                context.abort(
                    grpc.StatusCode.NOT_FOUND if isinstance(error, Missing) else grpc.StatusCode.ALREADY_EXISTS, ""
                )
            if fault:
                context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
            return reply.SerializeToString() if isinstance(reply, Empty | Operation) else type(reply).serialize(reply)

        return grpc.unary_unary_rpc_method_handler(
            handle, getattr(secretmanager if "Secret" in method else api, f"{method}Request").deserialize
        )

    def requests(self, method):
        return [request for name, request in self.calls if name == method]

    def all(self, kind):
        return [thing for name, thing in self.things.items() if name.split("/")[-2] == kind]

    def _add(self, request, kind, thing, given=None):
        thing.name = f"{request.parent}/{kind}/{given or len(self.calls)}"
        if thing.name in self.things:
            raise FileExistsError
        self.things[thing.name] = thing
        return thing

    def _get(self, name):
        if name not in self.things:
            raise Missing
        return self.things[name]

    def _page(self, request, kind):
        """One to a page, after an empty first one."""
        key, wanted = re.fullmatch(r'([\w.-]+)="(.*)"', request.filter).groups()
        found = [
            thing
            for thing in self.all(kind)
            if wanted == (thing.labels.get(key[7:]) if "." in key else getattr(thing, key))
        ]
        at = int(request.page_token or 0)
        return found[max(0, at - 1) : at], str(at + 1) if at < len(found) else ""

    def AccessSecretVersion(self, request):
        if request.name not in self.secrets:
            raise Missing
        return secretmanager.AccessSecretVersionResponse(payload={"data": self.secrets[request.name]})

    def CreatePipelineJob(self, request):
        return self._add(request, "pipelineJobs", request.pipeline_job, request.pipeline_job_id)

    def GetPipelineJob(self, request):
        state, steps = self.course.pop(0) if self.course[1:] else self.course[0]
        detail = {"task_details": [{"task_name": name, "state": step_state} for name, step_state in steps.items()]}
        detail["pipeline_run_context"] = {"name": "" if state == "PENDING" else "contexts/run"}
        error = {"message": "out of memory" * (state == "FAILED")}
        return api.PipelineJob(
            name=self._get(request.name).name, state=f"PIPELINE_STATE_{state}", job_detail=detail, error=error
        )

    def CancelPipelineJob(self, request):
        self._get(request.name).state = "PIPELINE_STATE_CANCELLED"
        return Empty()

    def CreateContext(self, request):
        return self._add(request, "contexts", request.context, request.context_id)

    def AddContextChildren(self, request):
        self._get(request.context)
        return api.AddContextChildrenResponse()

    def CreateSchedule(self, request):
        return self._add(request, "schedules", request.schedule)

    def ListSchedules(self, request):
        page, token = self._page(request, "schedules")
        return api.ListSchedulesResponse(schedules=page, next_page_token=token)

    def DeleteSchedule(self, request):
        del self.things[request.name]
        return finished(Empty())

    def CreateCustomJob(self, request):
        job = self._add(request, "customJobs", request.custom_job)
        job.state = "JOB_STATE_RUNNING"
        pools = dict(zip(("chief", "worker", "ps"), job.job_spec.worker_pool_specs, strict=False))
        cluster = {
            role: [f"localhost:{free_port()}" for _ in range(pool.replica_count)] for role, pool in pools.items()
        }
        tasks = [(role, index) for role, addresses in cluster.items() for index in range(len(addresses))]
        self.replicas[job.name] = []
        for role, index in tasks:
            config = {"cluster": cluster, "task": {"type": role, "index": index}, "environment": "cloud"}
            environment = self._environment | ({"TF_CONFIG": json.dumps(config)} if tasks[1:] else {})
            container = pools[role].container_spec
            environment |= {variable.name: variable.value for variable in container.env}
            self.replicas[job.name].append(subprocess.Popen([*container.command, *container.args], env=environment))
        return job

    def GetCustomJob(self, request):
        job, statuses = self._get(request.name), [replica.poll() for replica in self.replicas[request.name]]
        if job.state.name == "JOB_STATE_RUNNING" and (any(statuses) or statuses[0] == 0):
            job.state = "JOB_STATE_FAILED" if any(statuses) else "JOB_STATE_SUCCEEDED"
            job.error = {"message": f"The replicas exited with {statuses}."}
            self.end(request.name)
        return job

    def ListCustomJobs(self, request):
        page, token = self._page(request, "customJobs")
        return api.ListCustomJobsResponse(custom_jobs=page, next_page_token=token)

    def CancelCustomJob(self, request):
        self._get(request.name).state = "JOB_STATE_CANCELLED"
        self.end(request.name)
        return Empty()

    def end(self, name):
        for replica in self.replicas[name]:
            replica.kill()
            replica.wait()

    def UploadModel(self, request):
        name = (
            self._get(request.parent_model).name
            if request.parent_model
            else f"{request.parent}/models/{request.model_id}"
        )
        if name in self.things and not request.parent_model:
            raise FileExistsError
        model = request.model
        model.name, model.version_id = name, str(len({stored.version_id for stored in self.all("models")}) + 1)
        self.things |= {name: model} | {
            f"{name}@{alias}": model for alias in (*model.version_aliases, model.version_id)
        }
        return finished(api.UploadModelResponse(model=name, model_version_id=model.version_id))

    def GetModel(self, request):
        return self._get(request.name)

    GetEndpoint = GetModel

    def CreateEndpoint(self, request):
        return finished(self._add(request, "endpoints", request.endpoint, request.endpoint_id))

    def DeployModel(self, request):
        endpoint, model, deployed = (
            self._get(request.endpoint),
            self._get(request.deployed_model.model),
            request.deployed_model,
        )
        deployed.id, deployed.model, deployed.model_version_id = str(len(self.calls)), model.name, model.version_id
        endpoint.deployed_models.append(deployed)
        endpoint.traffic_split = {
            deployed.id if key == "0" else key: share for key, share in request.traffic_split.items()
        }
        return finished(api.DeployModelResponse(deployed_model=deployed))

    def UndeployModel(self, request):
        endpoint = self._get(request.endpoint)
        assert request.deployed_model_id not in endpoint.traffic_split
        endpoint.deployed_models = [
            deployed_model
            for deployed_model in endpoint.deployed_models
            if deployed_model.id != request.deployed_model_id
        ]
        return finished(api.UndeployModelResponse())

    def served(self):
        """The folder of the one model on the one endpoint."""
        (endpoint,) = self.all("endpoints")
        (deployed,) = endpoint.deployed_models
        assert endpoint.traffic_split == {deployed.id: 100}
        return self.things[f"{deployed.model}@{deployed.model_version_id}"].artifact_uri


@contextmanager
def serving_vertex(environment=None):
    fake = FakeVertex(environment)
    server = grpc.server(ThreadPoolExecutor(1), [fake])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    fake.settings = {"project": "shop", "region": "europe-west4", "api_endpoint": address, "poll_interval": 0.5}
    server.start()
    try:
        yield fake
    finally:
        server.stop(0)
        for name in fake.replicas:
            fake.end(name)
