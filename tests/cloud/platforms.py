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


def run_spec(spec, target, buckets, run, **parameters):
    """Vertex mounts the buckets in every task. Kubeflow copies each task's artifacts in and out, types none of its
    inputs, and adds an output. Gives each task's exit status."""
    declared = spec["root"]["inputDefinitions"]["parameters"]
    assert parameters.keys() <= declared.keys()
    values = {name: own["defaultValue"] for name, own in declared.items()} | parameters
    tasks, made, statuses = spec["root"]["dag"]["tasks"], {}, {}
    order = graphlib.TopologicalSorter({name: task.get("dependentTasks", []) for name, task in tasks.items()})
    for name in order.static_order():
        task = tasks[name]
        component = spec["components"][task["componentRef"]["name"]]
        container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
        assert task["inputs"]["parameters"].keys() == component["inputDefinitions"]["parameters"].keys()
        home = f"{spec['defaultPipelineRoot']}/{run}/{name}_{uuid.uuid4().hex[:8]}"
        inputs = {
            key: dict(made[own["taskOutputArtifact"]["producerTask"], own["taskOutputArtifact"]["outputArtifactKey"]])
            for key, own in task["inputs"].get("artifacts", {}).items()
        }
        outputs = {
            key: {
                "uri": f"{home}/{key}",
                "type": own["artifactType"],
                "name": f"artifacts/{uuid.uuid4()}",
                "metadata": {},
            }
            for key, own in component["outputDefinitions"]["artifacts"].items()
        }
        own_values = {
            key: own["runtimeValue"]["constant"] if "runtimeValue" in own else values[own["componentInputParameter"]]
            for key, own in task["inputs"]["parameters"].items()
        }
        placeholder = "{{$.pipeline_job_name}}" if target == "vertex" else "{{$.pipeline_job_uuid}}"

        with tempfile.TemporaryDirectory() as pod:
            mounts, output_file = buckets, f"{home}/executor_output.json"
            if target == "kfp":
                mounts, output_file = Path(pod), f"{pod}/kfp_outputs/output_metadata.json"
                outputs["executor-logs"] = {"uri": f"{home}/executor-logs", "type": {"schemaTitle": "system.Artifact"}}
                for artifact in inputs.values():
                    del artifact["type"]
                    copy_objects(place(buckets, artifact["uri"]), place(mounts, artifact["uri"]))
            given = {
                "inputs": {
                    "parameterValues": {key: own.replace(placeholder, run) for key, own in own_values.items()},
                    **({"artifacts": {key: {"artifacts": [own]} for key, own in inputs.items()}} if inputs else {}),
                },
                "outputs": {
                    "artifacts": {key: {"artifacts": [own]} for key, own in outputs.items()},
                    "outputFile": output_file,
                },
            }
            command = [word.replace("{{$}}", json.dumps(given)) for word in (*container["command"], *container["args"])]
            done = subprocess.run(
                command, cwd=pod, env=container_environment(mounts), capture_output=True, text=True, timeout=900
            )
            statuses[name] = done.returncode
            assert done.returncode in (0, 3), f"{name}: {done.stderr[-4000:]}"
            reported = json.loads((Path(output_file) if target == "kfp" else place(mounts, output_file)).read_bytes())
            for key, own in reported["artifacts"].items():
                made[name, key] = outputs[key] | own["artifacts"][0]
                if target == "kfp":
                    copy_objects(place(mounts, made[name, key]["uri"]), place(buckets, made[name, key]["uri"]))
    return statuses
