"""One run, from checking the data to the verdict. It may be one of several ranks that mpirun or srun started."""

import importlib.util
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from typing import Any, Literal

from ml_metadata.errors import StatusError

from maskline.modules.config.data import Source
from maskline.modules.config.loading import load_config
from maskline.modules.config.passwords import reveal
from maskline.modules.config.runtime import ONE_PROCESS, RuntimeConfig, launched_hosts, parameter_server_count
from maskline.modules.config.schema import Config, without_needless_images
from maskline.modules.config.train import DEFAULT_BATCH_SIZE
from maskline.modules.config.user_code import code_folders
from maskline.modules.data.demo import write_demo
from maskline.modules.data.sources.fetching import absolute
from maskline.modules.data.survey.check import FactsCache, check
from maskline.modules.data.survey.inventory import Findings, inventory
from maskline.modules.environment import usable_cores
from maskline.modules.errors import InputError, RunError
from maskline.modules.events import Event, Listener, Warnings, ignore, warning
from maskline.modules.files import write_atomically
from maskline.modules.models.pretrained import RANDOM, is_hub_model
from maskline.modules.mounts import mounted
from maskline.modules.planning.fingerprint import recipe_digest, without_cloud_machines
from maskline.modules.planning.planner import is_timed, require_fit
from maskline.modules.releases.data_history import data_history
from maskline.modules.training.distribution.cluster import Cluster, Membership, detect_membership
from maskline.modules.training.distribution.roster import Roster
from maskline.pipeline.beam_options import require_reachable, uses_dataflow
from maskline.pipeline.local.tfx_process import run_in_child
from maskline.pipeline.metadata.history import History
from maskline.pipeline.runs import RunResult, begin, result_of
from maskline.pipeline.workdir import DEFAULT_WORKDIR, DEMO_WORKDIR, Workdir, find_model

RANKS_FOLDER = "ranks"
_NO_QUICK_MODEL = (
    "The unlabelled images are not used. They help only a quick model, which a strong one can teach. "
    "To get one, set model.max_latency."
)
_MORE_CORES = {"srun": "Give sbatch or srun --cpus-per-task=N.", "mpirun": "Give mpirun --bind-to none."}


def run(
    config: Config | None = None,
    workdir: str | os.PathLike[str] | None = None,
    listener: Listener = ignore,
    gate: bool = True,
    runner: Literal["local", "beam"] = "local",
) -> RunResult:
    """Runs the pipeline; with no data, on the demo. A rejection is a result, not an exception."""
    started = time.monotonic()
    config = with_full_paths(config or load_config())
    place = Workdir(workdir or (DEFAULT_WORKDIR if config.data.all_sources else DEMO_WORKDIR))
    if uses_dataflow(config.runtime.beam_options):
        require_reachable([str(place.root), *(source.path for source in config.data.sources_to_read)])
    place.require_local()
    place.require_fit_mount()
    membership = None if config.runtime.strategy in ONE_PROCESS else detect_membership(os.environ)
    if membership and membership.rank:
        follow_chief(membership, config.runtime, place, listener)
        return RunResult(None, "assisted", str(place.root))

    warnings = Warnings(listener)
    with leading(membership, config.runtime, place, warnings) as (listener, tf_config):
        _require_runnable(config, membership)
        config = config if config.data.all_sources else _with_demo(config, place)
        if config != (config := without_needless_images(config)):
            listener(warning(_NO_QUICK_MODEL))
        known, remembered = FactsCache(place.known_facts), data_history(place.root)
        survey = check(config.data, listener, remembered, known)
        require_fit(config, survey.require_sound())
        listener({"kind": "survey", "survey": survey, "with_splits": True})
        seconds = {"Check": round(time.monotonic() - started, 2)}

        with place.create().one_run_at_a_time(listener):
            history = History(place, config.runtime.metadata_store)
            if remembered != (remembered := data_history(place.root)):  # another run has had its turn
                survey = check(config.data, listener, remembered, known)
            if known.changed:
                write_atomically(place.known_facts, known.as_text())
            run_id = f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
            data = survey.require_sound()
            for text in survey.warnings:
                listener(warning(text))
            if begin(run_id, config, data, inventory(survey), history, warnings, gate):
                sources = tuple(absolute(config.data.settings_for(source)) for source in config.data.sources)
                others = {
                    f"data.{key}": tuple(map(absolute, getattr(config.data, key))) for key in ("good", "unlabelled")
                }
                config = config.with_settings({"data.sources": sources, **others})
                request = {
                    "run_id": run_id,
                    "workdir": str(place.root),
                    "config": config.model_dump(mode="json", exclude_defaults=True),
                    "data_digest": data.digest,
                    "warnings": warnings.texts,
                    "gate": gate,
                    "runner": runner,
                }
                seconds |= _run_steps(request, place, listener, tf_config)
                history = History(place)  # a server drops a connection that has been idle for hours
            seconds["total"] = round(time.monotonic() - started, 2)
            return result_of(history, run_id, config, seconds, Findings.of(survey), warnings.texts)


def _run_steps(request: dict[str, Any], place: Workdir, listener: Listener, tf_config: str) -> dict[str, float]:
    run_id = request["run_id"]
    try:
        return run_in_child(request, place.runs / run_id, listener, tf_config)
    except RunError as error:
        with suppress(InputError, StatusError):  # the store may be what failed
            history = History(place)
            status = history.run(run_id).status
            if status in ("pushed", "rejected"):
                listener(warning(f"The verdict stands, but {error}"))
                return {}
            if status != "failed":  # TFX had no chance to say so
                history.note(run_id, status="failed", reasons=[str(error).partition("\n")[0]])
        raise


def with_full_paths(config: Config) -> Config:
    """Makes the config's paths absolute, since the pipeline and its workers run in other folders."""

    def full(path: str | None) -> str | None:
        return path and os.path.abspath(os.path.expanduser(mounted(path)))

    initial, store = config.train.initial_weights, config.runtime.mlflow or ""
    if initial and initial != "live":
        initial = str(find_model(full(initial)))
    if store.startswith("sqlite:///"):
        store = f"sqlite:///{full(store.removeprefix('sqlite:///'))}"
    elif store and ":" not in store and store != "databricks":
        store = f"sqlite:///{full(store)}/mlflow.db"
    weights = config.model.encoder_weights
    if weights and weights != RANDOM and (os.path.exists(weights) or not is_hub_model(weights)):
        weights = full(weights)
    paths = {
        "model.encoder_weights": weights,
        "train.initial_weights": initial,
        "runtime.hostfile": full(config.runtime.hostfile),
        "runtime.mlflow": store or None,
        "runtime.code_folders": code_folders(config),
    }
    return without_cloud_machines(config).with_settings(paths)


def _require_runnable(config: Config, membership: Membership | None) -> None:
    """Refuses now what would otherwise stop the Trainer a minute later."""
    recipe_digest(config)
    for text in (config.runtime.mlflow or "", *config.runtime.environment.values()):
        reveal(text)
    processes = membership.size if membership else len(launched_hosts(config.runtime))
    cluster = membership and membership.cluster
    servers = cluster.parameter_servers if cluster else parameter_server_count(config.runtime)
    workers = processes - (servers + 1 if servers else 0)
    batch_size = config.train.batch_size or (workers if is_timed(config) else DEFAULT_BATCH_SIZE)
    if batch_size < workers:
        raise InputError(
            f"train.batch_size is {batch_size}, for {workers} workers together.\nMake it {workers} or more."
        )
    if config.runtime.mlflow and not importlib.util.find_spec("mlflow"):
        raise InputError("runtime.mlflow needs MLflow.\nInstall Maskline with its `mlflow` extra.")


def _with_demo(config: Config, place: Workdir) -> Config:
    folder = place.create().root / "demo-data"
    with place.one_run_at_a_time(ignore):
        write_demo(folder)
    preset, train = load_config("demo"), config.train
    if not (train.steps or train.epochs or train.time_budget):
        train = train.model_copy(update=preset.train.model_dump(exclude_defaults=True))
    model = config.model  # the demo downloads nothing, unless an encoder is asked for
    if not (model.asks_for_encoder or model.depth or model.architecture != "unet"):
        model = model.model_copy(update=preset.model.model_dump(exclude_defaults=True))
    return config.with_settings({"data.sources": (Source(path=str(folder)),), "train": train, "model": model})


def _roster(membership: Membership, runtime: RuntimeConfig, workdir: Workdir) -> Roster:
    if runtime.hostfile or runtime.workers not in (1, membership.size):
        raise InputError(
            f"{membership.launcher} has already started {membership.size} processes to train, but runtime.workers or "
            "runtime.hostfile asks Maskline to start its own.\nLeave out both settings."
        )
    return Roster(workdir.create().root / RANKS_FOLDER / membership.launch, membership, runtime)


def follow_chief(membership: Membership, runtime: RuntimeConfig, workdir: Workdir, listener: Listener) -> None:
    roster = _roster(membership, runtime, workdir)
    with roster.attending():
        roster.follow(listener)


def _idle_cores(membership: Membership, cluster: Cluster) -> str | None:
    """Gives a warning if the launcher has left this rank one core, as srun and mpirun do by default."""
    cores, fix = os.cpu_count() or 1, _MORE_CORES.get(membership.launcher)
    if not fix or usable_cores() > 1 or cores < 2 * len(cluster.neighbours(0)):
        return None
    return f"{membership.launcher} gave this worker 1 of the machine's {cores} cores, so training will be slow. {fix}"


@contextmanager
def leading(
    membership: Membership | None, runtime: RuntimeConfig, workdir: Workdir, listener: Listener
) -> Iterator[tuple[Listener, str]]:
    """Gives a listener that also watches the other ranks, and the TF_CONFIG for the pipeline's process."""
    if membership is None:
        yield listener, ""
        return
    roster = _roster(membership, runtime, workdir)

    def watching(event: Event) -> None:
        roster.lead(event)
        listener(event)

    with roster.attending():
        cluster = roster.gather()
        if advice := _idle_cores(membership, cluster):
            listener(warning(advice))
        tf_config = cluster.tf_config(0)
        try:
            yield watching, tf_config
        except RunError:
            roster.blame()
            raise
