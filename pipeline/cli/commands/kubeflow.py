"""`maskline kubeflow`"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from maskline.modules.errors import InputError
from maskline.modules.files import require_reachable, require_writable
from maskline.pipeline.cli.commands.training import REJECTED
from maskline.pipeline.cli.options import Shared, data_option, shared_options, time_budget_option, unlabelled_option

if TYPE_CHECKING:
    from maskline.modules.config.cloud import CloudConfig
    from maskline.pipeline.cluster.following import Platform


@click.command()
@click.option(
    "--target", type=click.Choice(["vertex", "kfp"]), required=True, help="Vertex AI, or Kubeflow Pipelines 2."
)
@click.option("--image", metavar="IMAGE", help="The container that every step runs in.")
@click.option("--pipeline-root", metavar="URI", help="Where the platform keeps the steps' outputs; it is optional.")
@data_option
@unlabelled_option
@time_budget_option
@click.option("--out", metavar="FILE", help="Write the compiled spec here.")
@click.option("--project", help="Vertex: the Google Cloud project.")
@click.option("--region", help="Vertex: its region.")
@click.option("--host", metavar="URL", help="Kubeflow: the address of the Pipelines API.")
@click.option("--submit", is_flag=True, help="Start a run.")
@click.option("--wait", is_flag=True, help="Start a run, and follow it to its verdict.")
@click.option("--schedule", metavar="CRON", help='Run it regularly, such as "0 3 * * 1" for Mondays at 03:00 UTC.')
@click.option("--cancel", metavar="RUN", help="Stop a run, and do nothing else.")
@shared_options
def kubeflow(
    shared: Shared,
    target: Literal["vertex", "kfp"],
    data: tuple[str, ...],
    time_budget: str | None,
    out: str | None,
    submit: bool,
    wait: bool,
    schedule: str | None,
    cancel: str | None,
    **named: str | None,
) -> int:
    """Compile the pipeline for a cluster, and run or schedule it there.

    --workdir is where the cluster keeps served models, checkpoints and reports; by default the pipeline root.
    """
    flags = {f"cloud.{name}": value for name, value in (named | {"workdir": shared.workdir}).items() if value}
    config = replace(shared, overrides=[*shared.overrides, flags]).config(data, time_budget)
    cloud, sending = config.cloud, submit or wait or schedule

    from maskline.modules.environment import tensorflow_silenced
    from maskline.pipeline.cli.display import print_json, say
    from maskline.pipeline.cluster import requirements

    def tell(result: dict[str, Any], text: str) -> None:
        print_json(result) if shared.as_json else say(text)

    if cancel:
        requirements.require_address(cloud, target)
        _connect(cloud, target).cancel(cancel)
        tell({"status": "cancelled", "run_id": cancel}, f"Run {cancel} is being cancelled.")
        return 0
    if not (out or sending):
        raise InputError("There is nothing to do.\nGive --out FILE, --submit, --wait or --schedule CRON.")
    if schedule and not re.fullmatch(r"[\w*,/?-]+( +[\w*,/?-]+){4}", schedule.strip()):
        raise InputError(
            f'--schedule is {schedule!r}, which is no schedule.\nGive the five fields of cron, such as "0 3 * * 1".'
        )
    requirements.require_compilable(cloud, target)
    if out:
        require_reachable(Path(out).expanduser())
        require_writable(Path(out).expanduser().parent)
    if sending:
        requirements.require_runnable(config, target)
    for fault in () if sending else requirements.obstacles(config, target):
        say(f"Before it runs on a cluster: {fault}", "yellow", stderr=True)
    for doubt in requirements.unset_variables(config):
        say(doubt, "yellow", stderr=True)

    if sending and cloud.shared_workdir.startswith("gs://"):  # on a Google VM, its rights come from the metadata server
        os.environ.setdefault("NO_GCE_CHECK", "false")
    with tensorflow_silenced():
        from maskline.pipeline.cluster.compiling import as_text, compile_job

        job = compile_job(config, target)
    result: dict[str, Any] = {"status": "compiled", "spec": out, "run_id": None, "schedule": None}
    if out:
        file = Path(out).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(as_text(job, cloud, target, file), "utf-8")
        say(f"Compiled {out}", stderr=shared.as_json)
    platform = _connect(cloud, target) if sending else None
    if platform and schedule:
        result |= {"status": "scheduled", "schedule": platform.schedule(job, schedule.strip())}
        say(f"Scheduled {result['schedule']}", stderr=shared.as_json)
    if platform and (submit or wait):
        result |= {"status": "submitted", "run_id": platform.submit(job)}
        say(f"Started run {result['run_id']}", stderr=shared.as_json)
    if platform and wait:
        result |= _follow(platform, result["run_id"], cloud, shared.verbose)
        lines = [f"{result['status'].capitalize()}.", *result.get("reasons", ())]
        lines += [f"The {name} is {result[name]}" for name in ("model", "report") if result.get(name)]
        say("\n  ".join(lines), stderr=shared.as_json)
    if shared.as_json:
        print_json(result)
    return REJECTED if result["status"] == "rejected" else 0


def _connect(cloud: "CloudConfig", target: str) -> "Platform":
    from maskline.modules.environment import tensorflow_silenced

    with tensorflow_silenced():
        if target == "vertex":
            from maskline.pipeline.cluster.vertex import Vertex

            return Vertex(cloud)
        from maskline.pipeline.cluster.kubeflow import Kubeflow

        return Kubeflow(cloud)


def _follow(platform: "Platform", run_id: str, cloud: "CloudConfig", verbose: bool) -> dict[str, Any]:
    from maskline.pipeline.cli.display import say
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.cluster.following import follow

    try:
        with ProgressDisplay(verbose) as progress:
            result = follow(platform, run_id, cloud, progress)
            progress.warn(result.get("warnings", ()))
            return result
    except (KeyboardInterrupt, SystemExit):
        say(f"The run goes on. To stop it, give the same command --cancel {run_id}", stderr=True)
        raise
