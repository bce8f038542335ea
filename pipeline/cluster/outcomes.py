"""What a cluster's steps leave in the workdir, so that every command works there as after a run on one machine."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

from maskline.modules import events
from maskline.modules.config.schema import Config
from maskline.modules.data.description import DESCRIPTION_FILE, Description
from maskline.modules.data.survey.inventory import Findings, read_inventory
from maskline.modules.files import copy_folder, write_atomically
from maskline.modules.mounts import as_uri, mounted
from maskline.modules.planning.data_fit import require_fit
from maskline.modules.training.setup.resources import require_weights
from maskline.modules.wording import counted
from maskline.pipeline.cluster.invocation import Described
from maskline.pipeline.local.precheck import decide_without_training
from maskline.pipeline.local.result import result_of
from maskline.pipeline.metadata.folder_log import RESULT_FILE, FolderLog, StepOutput
from maskline.pipeline.metadata.history import History
from maskline.pipeline.workdir import Workdir

# What `promote`, `lineage` and the result need. Kubeflow keeps a step's outputs where the workdir's users can't look.
_KEPT = {"Ingest": ("description", "inventory"), "Trainer": ("model", "model_run"), "Gate": ("blessing",)}


def messages_file(run_id: str, step: str) -> str:
    """From the workdir."""
    return f"runs/{run_id}/messages/{step}.json"


def history_of(workdir: Workdir) -> History:
    return History(workdir, log=FolderLog(workdir))


def keep_outputs(workdir: Workdir, run_id: str, step: str, made: Described) -> dict[str, StepOutput]:
    outputs = {}
    for key, artifact in made.items():
        path = Path(mounted(artifact["uri"]))
        if key in _KEPT.get(step, ()) and not path.is_relative_to(workdir.root):
            path = _copied(path, workdir.artifacts / step / key / run_id)
        place = path.relative_to(workdir.root).as_posix() if path.is_relative_to(workdir.root) else artifact["uri"]
        outputs[key] = StepOutput(place=place, properties=artifact.get("metadata", {}))
    return outputs


def _copied(folder: Path, copy: Path) -> Path:
    shutil.rmtree(copy, ignore_errors=True)  # of a step that is tried again
    copy_folder(folder, copy)
    return copy


def after_ingest(workdir: Workdir, run_id: str, config: Config, outputs: dict[str, StepOutput]) -> None:
    """Tells what was found in the data, and stops a run that could not be judged or has nothing to train."""
    from maskline.pipeline.graph import with_mounted_paths

    about, inventory = (workdir.root / outputs[key].place for key in ("description", "inventory"))
    data, findings = Description.model_validate_json((about / DESCRIPTION_FILE).read_bytes()), Findings.read(inventory)
    pairs = counted(sum(data.splits.values()), "pair")
    for text in (f"{pairs}. Classes: {', '.join(data.class_names)}.", *findings.inferences):
        events.emit("note", text=f"  {text}")
    listener = events.Warnings(events.relay)
    for text in findings.warnings:
        listener(events.warning(text))
    require_fit(config, data)
    entries, history = read_inventory(inventory), history_of(workdir)
    history.note(run_id)
    history.releases.catch_up()
    config = with_mounted_paths(config)
    if not decide_without_training(run_id, config, data, entries, history, listener):
        require_weights(config, data, workdir.serving, workdir.training, listener)


def record_result(workdir: Workdir, run_id: str, config: Config) -> None:
    """That of `maskline run`, with addresses in place of this container's paths."""
    history = history_of(workdir)
    history.releases.catch_up()
    record = history.run(run_id)
    seconds = {step: own.seconds for step, own in FolderLog(workdir).steps(run_id).items()}
    seconds["total"] = round(sum(seconds.values()), 2)
    findings = Findings.read(record.outputs["Ingest", "inventory"])
    result = asdict(result_of(history, run_id, config, seconds, findings, []))
    result |= {name: as_uri(result[name]) for name in ("workdir", "model", "report", "plan") if result[name]}
    parts = {"model": ("Trainer", "model"), "blessing": ("Gate", "blessing")}
    origin = {name: as_uri(str(record.outputs[own])) for name, own in parts.items() if own in record.outputs}
    content = {"result": result, "origin": {"fingerprint": record.fingerprint, **origin}}
    write_atomically(workdir.runs / run_id / RESULT_FILE, json.dumps(content))
