"""The Trainer's run_fn. TFX reloads this module, so it holds no classes and no state."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from maskline.modules.events import Warnings, relay
from maskline.modules.files import write_atomically
from maskline.modules.planning.plan import PLAN_FILE, as_config
from maskline.modules.training.distribution.cluster import detect_membership
from maskline.modules.training.distribution.launcher import launch
from maskline.modules.training.export import add_onnx, export_again, job_with_earlier_weights
from maskline.modules.training.job import FINISHED_FILE, JOB_FILE, LOG_FILE, warnings_file
from maskline.modules.training.setup.job_planner import make_job
from maskline.modules.training.teaching import after_lesson, is_given


def run_fn(arguments: Any) -> None:
    """Plans, trains and exports. Training runs in fresh processes, since Transform has started TensorFlow in this
    one."""
    member = detect_membership({"TF_CONFIG": os.environ.get("TF_CONFIG", "")})
    is_chief = not member or member.rank == 0
    place = (member.cluster, member.rank) if member and member.cluster else None
    listener, workers = Warnings(relay), place and place[0].as_workers()
    job = job_with_earlier_weights(arguments) or make_job(arguments, is_chief, listener, workers)
    if not is_chief:
        if not job.reused_model:
            launch(job, listener, place)
        return
    Path(job.path(FINISHED_FILE)).unlink(missing_ok=True)
    write_atomically(job.path(PLAN_FILE), as_config(job.plan, job.reasons, job.remarks))
    write_atomically(job.path(JOB_FILE), job.model_dump_json())
    if job.reused_model:
        export_again(job, listener)
    else:
        relay({"kind": "job", "path": job.path(JOB_FILE), "reasons": job.reasons, "remarks": job.remarks})
        if (teacher := job.teacher) and teacher.lesson:
            if not is_given(teacher.lesson):
                launch(teacher, listener)
            shutil.rmtree(teacher.folder, ignore_errors=True)
            job = after_lesson(job, teacher.lesson)
            write_atomically(job.path(JOB_FILE), job.model_dump_json())
        launch(job, listener, place)
    add_onnx(job, listener)
    write_atomically(warnings_file(Path(job.export_folder)), json.dumps(listener.texts))
    for name in (PLAN_FILE, JOB_FILE, LOG_FILE, FINISHED_FILE):
        shutil.copyfile(job.path(name), Path(arguments.model_run_dir, name))
