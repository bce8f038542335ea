"""Finds what a workdir no longer needs, and removes it. History, reports and logs always stay."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from maskline.modules.config.gate import GateConfig
from maskline.modules.data.survey.discovery import SOURCES_FOLDER
from maskline.modules.exports.export_file import GRAPH_FILE
from maskline.modules.releases.publishing import holding
from maskline.modules.releases.serving_folder import live_release, releases_in, rollback_targets, uses_claims
from maskline.modules.training.folds.predictions import FOLDS_FOLDER
from maskline.modules.training.job import (
    ANOMALY_FILE,
    ENCODER_FILE,
    FEATURES_FOLDER,
    FINISHED_FILE,
    JOB_FILE,
    MEASUREMENTS_FILE,
    TEACHER_LABELS_FILE,
    TEACHER_OUTCOME_FILE,
    UNCHECKED_ONNX_FILE,
)
from maskline.pipeline.local.runner import RANKS_FOLDER
from maskline.pipeline.metadata.history import History
from maskline.pipeline.steps import STEPS
from maskline.pipeline.workdir import Workdir

_LARGE_OUTPUTS = {
    ("Ingest", "records"): "records",
    ("ImportExampleGen", "examples"): "records",
    ("Transform", "transformed_examples"): "records",
    ("Trainer", "model"): "candidate models",
}
_COPIES = (("LiveModel", "model"), ("LiveModel", "reference"), ("Pusher", "pushed_model"))
# A plan's measurements and its pretrained weights belong together, so a later start finds them all anew.
_PLANNED = (MEASUREMENTS_FILE, ENCODER_FILE, ANOMALY_FILE)
_VERSIONS = "served versions"
_TRASH = ".trash"
_DAY = 24 * 3600


@dataclass(frozen=True)
class Removal:
    path: Path
    kind: str
    size: int


def plan_removals(history: History, rules: GateConfig, keep_runs: int, keep_versions: int | None) -> list[Removal]:
    """Lists what can be removed. The caller holds the workdir, so that no run is under way."""
    workdir = history.workdir
    found = [*_outputs(history, keep_runs), *_training(workdir), (workdir.root / _TRASH, "leftovers")]
    found.append((workdir.root / SOURCES_FOLDER, "leftovers"))
    # A launch that is waiting for its turn keeps its files fresh.
    launches = (workdir.root / RANKS_FOLDER).glob("*")
    found += [(path, "leftovers") for path in launches if path.stat().st_mtime < time.time() - _DAY]
    found.append((workdir.root / FOLDS_FOLDER, "cross-validation"))
    found += [(path, _VERSIONS) for path in _old_versions(workdir, rules, keep_versions)]
    removals = [Removal(path, kind, _size(path)) for path, kind in found if path.exists()]
    return [removal for removal in removals if removal.size]


def _outputs(history: History, keep_runs: int) -> Iterator[tuple[Path, str]]:
    runs = history.runs()
    # The newest runs that got as far as a model, and any that came after: those may yet be resumed.
    trained = [at for at, run in enumerate(runs) if run.candidate]
    first_kept = (trained[-keep_runs:] or [0])[0] if keep_runs else len(runs)
    kept = {path for run in runs[first_kept:] for path in run.outputs.values()}
    known = {path for run in runs for path in run.outputs.values()}
    root = history.workdir.root
    places = {
        path: (step, path.parent.name) for step in STEPS for path in history.workdir.artifacts.glob(f"{step}/*/*")
    }
    # A cluster chooses its own places. Those outside the workdir are the platform's to clear.
    places |= {
        path: place
        for run in runs
        for place, path in run.outputs.items()
        if place[0] in STEPS and path.is_relative_to(root)
    }
    for path, place in sorted(places.items(), key=lambda item: (STEPS.index(item[1][0]), item[0])):
        if path not in known:
            yield path, "leftovers"
        elif place in _COPIES:
            yield path, "copies of served models"
        elif place in _LARGE_OUTPUTS and path not in kept:
            yield path, _LARGE_OUTPUTS[place]


def _training(workdir: Workdir) -> Iterator[tuple[Path, str]]:
    """Lists old checkpoints and features. The newest unfinished training keeps its own, so that it can resume."""
    jobs = sorted(workdir.training.glob(f"*/{JOB_FILE}"), key=lambda path: path.stat().st_mtime)
    unfinished = [job for job in jobs if not job.with_name(FINISHED_FILE).exists()]
    for job in jobs:
        if job not in unfinished[-1:]:
            names = [*_PLANNED, UNCHECKED_ONNX_FILE, "checkpoints", TEACHER_OUTCOME_FILE, TEACHER_LABELS_FILE]
            yield from ((job.with_name(name), "checkpoints") for name in names)
    # The next run needs the features that were used last. The others are of another encoder or other settings.
    features = sorted(workdir.training.glob(f"{FEATURES_FOLDER}/*"), key=lambda path: path.stat().st_mtime)
    yield from ((path, "encoded images") for path in features[:-1])
    for folder in sorted({weights.parent for weights in workdir.training.glob("*/*.safetensors")}):
        if not (folder / JOB_FILE).exists():  # it was planned, but its run never reached the Trainer
            yield from ((folder / name, "leftovers") for name in _PLANNED)


def _old_versions(workdir: Workdir, rules: GateConfig, keep: int | None) -> list[Path]:
    live, releases = live_release(workdir.serving), releases_in(workdir.serving)
    if keep is None or live is None:
        return []
    kept = [*releases[-keep:], *rollback_targets(releases, live)[:1]]
    needed = {*(release.version for release in kept), live.reference, *(live.references or ()), rules.reference}
    return [workdir.serving / str(release.version) for release in releases if release.version not in needed]


def _size(path: Path) -> int:
    """Adds up the bytes. A file that several runs share counts in part for each."""
    files = (file.lstat() for file in (path, *path.rglob("*")) if not file.is_dir())
    return sum(file.st_size // max(1, file.st_nlink) for file in files)


def remove(history: History, removals: list[Removal], rules: GateConfig, keep_versions: int | None) -> list[Removal]:
    """Gives what it removed. Files go before the store is written to, so that this works on a full disk."""
    workdir = history.workdir
    done = [removal for removal in removals if removal.kind != _VERSIONS]
    if is_shared := uses_claims(workdir.serving):  # there a folder goes file by file, and the cache must not find half
        history.mark_removed({removal.path for removal in done})
    for removal in done:
        _discard(removal.path, None if is_shared else workdir.root / _TRASH)
    history.catch_up()
    if len(done) < len(removals):
        with nullcontext() if is_shared else holding(workdir.serving) as scratch:
            still_old = _old_versions(workdir, rules, keep_versions)  # a rollback may have come in between
            for removal in (removal for removal in removals if removal.path in still_old):
                _discard(removal.path, scratch and scratch / _TRASH)
                done.append(removal)
    history.mark_removed({removal.path for removal in done})
    return done


def _discard(path: Path, trash: Path | None) -> None:
    """Removes a path. A folder is renamed first, so that nobody finds half of it; with no trash, its graph goes
    first."""
    if trash:
        shutil.rmtree(trash, ignore_errors=True)
    if path.is_symlink() or path.is_file():
        path.unlink()
    elif path.exists() and not trash:
        for graph in list(path.rglob(GRAPH_FILE)):
            graph.unlink()
        shutil.rmtree(path)
    elif path.exists() and trash:
        if os.stat(path).st_dev != os.stat(trash.parent).st_dev:  # a folder that is linked to another disk
            trash = path.with_name(_TRASH)
            shutil.rmtree(trash, ignore_errors=True)
        path.rename(trash)
        shutil.rmtree(trash)
