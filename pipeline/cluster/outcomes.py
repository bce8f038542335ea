"""How a run on a cluster ended. Its history is in the platform's metadata, so this is kept in the shared workdir."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from maskline.modules.errors import InputError
from maskline.modules.evaluation.gate.verdict import VERDICT_FILE, Verdict
from maskline.modules.evaluation.metrics import headline
from maskline.modules.files import write_atomically
from maskline.modules.mounts import as_uri, mounted
from maskline.modules.report import REPORT_FILE
from maskline.pipeline.local.result import RunResult
from maskline.pipeline.metadata.history import RunRecord
from maskline.pipeline.workdir import Workdir

RESULT_FILE = "result.json"


def record_outcome(workdir: Workdir, inputs: dict[str, Any], report: str) -> str:
    """`inputs` are the Report's artifacts, as the platform describes them. Gives the run's status."""
    pushed, blessing = inputs["pushed_model"]["metadata"], inputs["blessing"]["uri"]
    verdict = Verdict.model_validate_json(Path(mounted(blessing), VERDICT_FILE).read_bytes())
    version = verdict.baseline if verdict.unchanged else int(pushed.get("pushed_version") or 0) or None
    folder = workdir.runs / pushed["run_id"]
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(Path(mounted(report), REPORT_FILE), folder / REPORT_FILE)
    shared = {"warnings", "metrics", "baseline", "baseline_metrics", "difference", "checks"}
    shared |= {"advice", "not_judged", "withdrawn_files"}
    result = RunResult(
        run_id=pushed["run_id"],
        status="unchanged" if verdict.unchanged else "pushed" if version else "rejected",
        workdir=as_uri(str(workdir.root)),
        decision=pushed.get("decision") or verdict.decision,
        version=version,
        model=as_uri(str(workdir.serving / str(version))) if version else f"{inputs['model']['uri']}/Format-Serving",
        report=as_uri(str(folder / REPORT_FILE)),
        reasons=[*verdict.reasons, *filter(None, [pushed.get("refusal")])],
        **verdict.model_dump(include=shared),
    )
    origin = {"fingerprint": verdict.fingerprint, "model": inputs["model"]["uri"], "blessing": blessing}
    write_atomically(folder / RESULT_FILE, json.dumps({"result": asdict(result), "origin": origin}))
    return result.status


def read_result(workdir: str, run_id: str) -> RunResult | None:
    """None if this machine can't reach it."""
    import tensorflow as tf

    path = f"{workdir.rstrip('/')}/runs/{run_id}/{RESULT_FILE}"
    unmounted_gcs = path.startswith("gs://") and not Path(mounted(workdir)).exists()
    try:
        with tf.io.gfile.GFile(path if unmounted_gcs else mounted(path), "rb") as file:
            return RunResult(**json.loads(file.read())["result"])
    except tf.errors.OpError:
        return None


def read_record(workdir: Workdir, run_id: str) -> RunRecord:
    """Enough of it for `promote`."""
    known = {path.parent.name: path for path in workdir.runs.glob(f"*/{RESULT_FILE}")}
    if run_id not in known:
        raise InputError(f"{run_id} is not a finished run in {workdir.runs}.\nGive the name of a folder there.")
    result, origin = (json.loads(known[run_id].read_bytes())[part] for part in ("result", "origin"))
    places = {("Trainer", "model"): origin["model"], ("Gate", "blessing"): origin["blessing"]}
    return RunRecord(
        run_id,
        started="",
        status=result["status"],
        reasons=result["reasons"],
        metrics=headline(result["metrics"]),
        fingerprint=origin["fingerprint"],
        outputs={place: Path(mounted(uri)) for place, uri in places.items()},
    )
