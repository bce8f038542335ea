"""Runs a compiled spec's tasks as Vertex AI or Kubeflow would: each one's own command, in a process of its own."""

import graphlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import yaml

from tests.samples import command_json, sets


def container_environment(mounts):
    return os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "MASKLINE_MOUNTS": str(mounts)}


def place(mounts, uri):
    scheme, _, rest = uri.partition("://")
    return mounts / {"gs": "gcs"}.get(scheme, scheme) / rest


def copy_objects(source, target):
    """A bucket has files, and no empty folders."""
    for file in (file for file in source.rglob("*") if file.is_file()):
        (target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / file.relative_to(source))


_FLAT_BUCKET = """
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/stat.h>
static bool inside(const char *path) { return !strncmp(path, BUCKETS, strlen(BUCKETS)); }
extern "C" int rename(const char *from, const char *to) {
    struct stat status;
    if (inside(from) && !stat(from, &status) && S_ISDIR(status.st_mode)) return errno = EMFILE, -1;
    return ((int (*)(const char *, const char *))dlsym(RTLD_NEXT, "rename"))(from, to);
}
extern "C" int link(const char *from, const char *to) {
    if (inside(to)) return errno = ENOSYS, -1;
    return ((int (*)(const char *, const char *))dlsym(RTLD_NEXT, "link"))(from, to);
}
"""


def like_a_flat_bucket(folder):
    """Variables under which a process can neither rename a folder nor link a file there, as with gcsfuse."""
    library = folder.with_name("flat_bucket.so")
    command = ["g++", "-shared", "-fPIC", f'-DBUCKETS="{folder}/"', "-x", "c++", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=_FLAT_BUCKET, text=True, check=True)
    return {"LD_PRELOAD": str(library)}


class Statuses(dict):
    """Each task's exit status, and in `logs` what it printed."""

    def __init__(self):
        self.logs = {}

    def ended_well(self):
        failed = {name: self.logs[name][-4000:] for name, status in self.items() if status}
        assert not failed, "\n".join(failed.values())
        return self


def run_spec(spec, target, buckets, run, variables=None, names_runs=True, before=lambda task: None, **parameters):
    """Vertex mounts the buckets in every task. Kubeflow copies each task's artifacts in and out, types none of its
    inputs, and adds an output. It stops at the first task that fails."""
    declared = spec["root"]["inputDefinitions"]["parameters"]
    assert parameters.keys() <= declared.keys()
    values = {name: parameter["defaultValue"] for name, parameter in declared.items()} | parameters
    tasks, made, statuses = spec["root"]["dag"]["tasks"], {}, Statuses()
    order = graphlib.TopologicalSorter({name: task.get("dependentTasks", []) for name, task in tasks.items()})
    for name in order.static_order():
        before(name)
        task = tasks[name]
        component = spec["components"][task["componentRef"]["name"]]
        container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
        assert task["inputs"]["parameters"].keys() == component["inputDefinitions"]["parameters"].keys()
        if target == "vertex":
            home = f"{spec['defaultPipelineRoot']}/1234/{run}/{name}_{uuid.uuid4().hex[:8]}"
        else:
            root = spec.get("defaultPipelineRoot", "minio://mlpipeline/private")
            home = f"{root}/{spec['pipelineInfo']['name']}/{run}/{name}"
        inputs = {
            key: dict(
                made[channel["taskOutputArtifact"]["producerTask"], channel["taskOutputArtifact"]["outputArtifactKey"]]
            )
            for key, channel in task["inputs"].get("artifacts", {}).items()
        }
        outputs = {
            key: {
                "uri": f"{home}/{key}",
                "type": channel["artifactType"],
                "name": f"artifacts/{uuid.uuid4()}",
                "metadata": {},
            }
            for key, channel in component["outputDefinitions"]["artifacts"].items()
        }
        own_values = {
            key: parameter["runtimeValue"]["constant"]
            if "runtimeValue" in parameter
            else values[parameter["componentInputParameter"]]
            for key, parameter in task["inputs"]["parameters"].items()
        }
        placeholder = "{{$.pipeline_job_name}}" if target == "vertex" else "{{$.pipeline_job_uuid}}"

        with tempfile.TemporaryDirectory() as pod:
            mounts, output_file = buckets, f"{home}/executor_output.json"
            environment = {"MASKLINE_CACHE": f"{pod}/cache", **(variables or {})}
            environment |= {variable["name"]: variable["value"] for variable in container.get("env", ())}
            if target == "kfp":
                environment["KFP_POD_NAME"] = name
                mounts, output_file = Path(pod), f"{pod}/kfp_outputs/output_metadata.json"
                outputs["executor-logs"] = {"uri": f"{home}/executor-logs", "type": {"schemaTitle": "system.Artifact"}}
                for artifact in inputs.values():
                    del artifact["type"]
                    copy_objects(place(buckets, artifact["uri"]), place(mounts, artifact["uri"]))
            given = {
                "inputs": {
                    "parameterValues": {
                        key: value.replace(placeholder, run if names_runs else placeholder)
                        for key, value in own_values.items()
                    },
                    **(
                        {"artifacts": {key: {"artifacts": [artifact]} for key, artifact in inputs.items()}}
                        if inputs
                        else {}
                    ),
                },
                "outputs": {
                    "artifacts": {key: {"artifacts": [artifact]} for key, artifact in outputs.items()},
                    "outputFile": output_file,
                },
            }
            command = [word.replace("{{$}}", json.dumps(given)) for word in (*container["command"], *container["args"])]
            done = subprocess.run(
                command,
                cwd=pod,
                env=container_environment(mounts) | environment,
                capture_output=True,
                text=True,
                timeout=900,
            )
            statuses[name], statuses.logs[name] = done.returncode, done.stderr
            if done.returncode:
                break
            reported = json.loads((Path(output_file) if target == "kfp" else place(mounts, output_file)).read_bytes())
            for key, channel in reported["artifacts"].items():
                made[name, key] = outputs[key] | channel["artifacts"][0]
                if target == "kfp":
                    copy_objects(place(mounts, made[name, key]["uri"]), place(buckets, made[name, key]["uri"]))
    return statuses


class OnKubeflow:
    """A spec, and the volume that its steps share. The object store is out of the workdir's users' reach."""

    def __init__(self, home, *arguments, compile_with=command_json):
        self.home, self.work = home, home / "volume/work"
        arguments += ("--target", "kfp", "--image", "parts:1", "--workdir", self.work, "--out", home / "spec.yaml")
        compile_with("kubeflow", *arguments, *sets(f"cloud.volumes={{shared: {home / 'volume'}}}"))
        self.spec, _ = yaml.safe_load_all((home / "spec.yaml").read_text())

    def run(self, name, data, settings, **options):
        parameters = {"data": str(data), "settings": json.dumps(settings)}
        return run_spec(self.spec, "kfp", self.home / "objects", name, **parameters, **options)

    def result(self, name):
        return json.loads((self.work / "runs" / name / "result.json").read_bytes())["result"]

    def ask(self, *arguments, **options):
        return command_json(*arguments, "--workdir", self.work, **options)
