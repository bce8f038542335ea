"""`suggest`: what to label next, with the model's masks as a start."""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from maskline.modules import events
from maskline.modules.config.schema import Config
from maskline.modules.data.decoding.images import read_image
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.description import ClassInfo
from maskline.modules.data.labels.mapping import match_classes
from maskline.modules.data.survey.check import FactsCache, check
from maskline.modules.data.survey.samples import Survey
from maskline.modules.environment import in_threads
from maskline.modules.errors import InputError
from maskline.modules.events import Listener, Warnings, ignore, with_progress
from maskline.modules.files import require_writable
from maskline.modules.inference.batch.jobs import ImageJob, describe_left_out, plan_jobs
from maskline.modules.inference.batch.runner import fastest_model, lanes_for
from maskline.modules.inference.model import Model, StoredModel
from maskline.modules.inference.predictor import segment_in_bands
from maskline.modules.labelling import selection
from maskline.modules.labelling.formats import IMAGES_FOLDER, Classes, Suggestion
from maskline.modules.labelling.selection import AlreadyLabelled, Impression, select
from maskline.modules.preprocessing.geometry import RARE_SHARE
from maskline.modules.releases.data_history import data_history, pictures_seen_by, remember_suggestion
from maskline.modules.wording import counted, listed
from maskline.pipeline.model_data import Location, config_with, newest_model, training_config
from maskline.pipeline.workdir import DEFAULT_WORKDIR, Workdir, find_model, workdir_of

FORMATS = ("masks", "label-studio", "cvat", "labelme", "coco")
_LABELLED_LOOKED_AT = 200
_SHOWN = 24  # in a notebook

_UNFINISHED = ".partial"  # in --out, until all is written


@dataclass(frozen=True)
class Suggestions:
    images: list[dict[str, Any]]  # best first
    out: str
    format: str
    model: str | None
    how: list[str]
    warnings: list[str]

    def _repr_html_(self) -> str:
        from maskline.modules.report.views import images_view

        shown = [(Path(image["image"]), image["reason"]) for image in self.images[:_SHOWN]]
        return images_view(
            f"{counted(len(self.images), 'image')} to label, in {self.out}", shown, self.how + self.warnings
        )


def suggest(
    images: Location | Sequence[Location],
    count: int,
    out: Location,
    format: str = "masks",
    *,
    model: Location | int | None = None,
    data: Location | Sequence[Location] | None = None,
    config: Config | None = None,
    workdir: Location | None = None,
    listener: Listener = ignore,
) -> Suggestions:
    """Picks the images to label next. `data` is what is labelled already; by default, the model's own data."""
    config, folder, listener = config_with(config, data), Path(out).expanduser(), Warnings(listener)
    if format not in FORMATS or count < 1:
        raise InputError(f"The count is {count}, and the format {format!r}.\nUse 1 or more, and {', '.join(FORMATS)}.")
    require_writable(folder)
    if folder.is_dir() and any(entry.name != _UNFINISHED for entry in folder.iterdir()):
        raise InputError(f"{folder} is not empty, and may hold someone's corrections.\nChoose a new --out.")
    path = newest_model(workdir, config) if model is None else find_model(str(model), workdir)
    stored = StoredModel.read(path).deciding_by(config.model) if path else None
    if stored and stored.card.slicing and not stored.card.slicing.is_plain:
        raise InputError(
            f"{path} has learned from volumes, and `suggest` takes only single images.\n"
            "Use `maskline predict`, and correct some slices of its masks."
        )
    home = workdir_of(path, workdir) if path else Workdir(workdir or DEFAULT_WORKDIR)
    inputs = [os.fspath(given) for given in ([images] if isinstance(images, str | os.PathLike) else images)]
    left_out: dict[Path, str] = {}
    jobs = plan_jobs(inputs, folder, stored.card.channels if stored else 1, left_out=left_out)
    for line in describe_left_out(left_out):
        listener(events.note(line))
    if stored:
        home.create()
    survey = _labelled_data(config, stored, home, listener)

    lanes = lanes_for(jobs)
    loaded = fastest_model(stored, jobs, lanes) if stored else None
    look = selection.by_model(loaded) if loaded else _without_a_model(config, listener)
    seen = _look_at(jobs, look, lanes + 1, "Looking", listener)
    warnings = listener.texts
    if problems := [found for found in seen if isinstance(found, str)]:
        warnings.append(
            f"Left out, as they can't be used: {counted(len(problems), 'image')}. {listed(problems, 3, ' ')}"
        )
    jobs = [job for job, found in zip(jobs, seen, strict=True) if isinstance(found, Impression)]
    if not (pool := [impression for impression in seen if isinstance(impression, Impression)]):
        raise InputError(f"{problems[0]}\nNone of the images can be used. Give images like the training images.")
    labelled = _known(survey, stored, home, look, len(pool[0].embedding), listener)
    only_oddest = bool(stored and stored.card.task == "anomalies")
    chosen = select(pool, labelled, _rare_classes(loaded, survey, pool), count, only_oddest)
    if len(chosen) < count:
        warnings.append(
            f"Only {counted(len(chosen), 'image')} could be picked. The others are labelled, or duplicates."
        )

    writer = import_module(f"maskline.modules.labelling.formats.{format.replace('-', '_')}")
    picks = [(jobs[at], reason) for at, reason in chosen]
    shutil.rmtree(staged := folder / _UNFINISHED, ignore_errors=True)
    staged.mkdir(parents=True)
    drafts = with_progress(_drafts(picks, folder, loaded, home), "Writing", len(picks), listener)
    writer.write(staged, drafts, _classes(loaded, survey, config))
    (staged / "README.md").write_text("\n\n".join(writer.HOW) + "\n")
    for entry in list(staged.iterdir()):
        entry.rename(folder / entry.name)
    staged.rmdir()
    entries = [{"image": str(job.image), "reason": reason, "copy": str(_copy_of(job, folder))} for job, reason in picks]
    return Suggestions(entries, str(folder), format, str(path) if path else None, list(writer.HOW), warnings)


def _labelled_data(config: Config, stored: StoredModel | None, home: Workdir, listener: Listener) -> Survey | None:
    if config.data.all_sources:
        survey = check(config.data, listener, known=FactsCache(home.known_facts))
        if not survey.samples:
            survey.require_sound()
        return survey
    data = training_config(stored, home, config).data if stored else config.data
    is_here = data.all_sources and all(os.path.exists(source.path) for source in data.all_sources)
    return check(data, listener, known=FactsCache(home.known_facts)) if is_here else None


def _without_a_model(config: Config, listener: Listener) -> selection.Look:
    if config.model.encoder == "none":
        return selection.by_thumbnail
    return selection.by_encoder(config.model, listener)


def _look_at(
    jobs: list[ImageJob], look: selection.Look, threads: int, task: str, listener: Listener
) -> list[Impression | str]:
    def attempt(job: ImageJob) -> Impression | str:
        try:
            return look(read_image(job.image, job.more_channels))
        except UnreadableError as error:
            return f"{job.image} {error}."

    is_huge = any(job.tiff.huge for job in jobs)
    return list(with_progress(in_threads(attempt, jobs, 1 if is_huge else threads), task, len(jobs), listener))


def _known(
    survey: Survey | None,
    stored: StoredModel | None,
    home: Workdir,
    look: selection.Look,
    width: int,
    listener: Listener,
) -> AlreadyLabelled:
    samples, history = survey.samples if survey else [], data_history(home.root, stored)
    digests = {sample.facts.image_digest for sample in samples} | history.tested | history.splits.keys()
    digests |= set(map(bytes.fromhex, pictures_seen_by(stored, home.root) if stored else ()))
    summary = stored.card.training_summary if stored else None
    if summary and summary.neighbours and summary.neighbours.channels == width:
        embeddings = summary.neighbours.matrix
    else:
        some = samples[:: 1 + len(samples) // _LABELLED_LOOKED_AT]
        jobs = [ImageJob(Path(sample.pair.image), tuple(map(Path, sample.pair.more_channels))) for sample in some]
        seen = _look_at(jobs, look, 2, "Looking at the labelled images", listener)
        embeddings = np.array(
            [impression.embedding for impression in seen if isinstance(impression, Impression)], np.float32
        )
    thumbnails = [sample.facts.thumbnail for sample in samples]
    return AlreadyLabelled(frozenset(digests), thumbnails, embeddings if len(embeddings) else None)


def _rare_classes(model: Model | None, survey: Survey | None, pool: list[Impression]) -> dict[int, str]:
    """Finds the classes that most images lack. Without labelled data, it goes by the model's predictions."""
    if not model:
        return {}
    card, data = model.card, survey.description if survey else None
    if card.min_score is not None:  # every class is a defect, and many good parts have marks below that score
        is_rare = np.ones(len(card.classes), bool)
    elif data and None not in (matches := match_classes(card.classes, data.classes)):
        images = np.sum(list(data.class_images.values()), axis=0) / sum(data.splits.values())
        is_rare = ((images < 2 / 3) & (np.array(data.pixels) < RARE_SHARE * sum(data.pixels)))[np.array(matches)]
    else:
        is_rare = (
            np.mean([impression.presence > 0 for impression in pool if impression.presence is not None], axis=0) < 0.5
        )
    return {at: name for at, name in enumerate(card.class_names) if is_rare[at] and at != card.background}


def _classes(model: Model | None, survey: Survey | None, config: Config) -> Classes:
    if known := model.card if model else survey and survey.description:
        return Classes.of(known.classes, known.background)
    return Classes(tuple(ClassInfo(name=declared.name, value=at) for at, declared in enumerate(config.data.classes)), 0)


def _copy_of(job: ImageJob, folder: Path) -> Path:
    return (folder / IMAGES_FOLDER / job.outputs["mask"].relative_to(folder)).with_suffix(job.image.suffix)


def _drafts(
    picks: list[tuple[ImageJob, str]], folder: Path, model: Model | None, home: Workdir
) -> Iterator[Suggestion]:
    for job, reason in picks:
        inside = _copy_of(job, folder).relative_to(folder / IMAGES_FOLDER)
        image, copy = read_image(job.image, job.more_channels), folder / _UNFINISHED / IMAGES_FOLDER / inside
        copy.parent.mkdir(parents=True, exist_ok=True)
        for file in (job.image, *job.more_channels):
            shutil.copyfile(file, copy.with_name(file.name))
        name, size = inside.as_posix(), (len(image.pixels), image.pixels.shape[1])
        draft = Suggestion(name, size, reason, None)
        if model:
            draft = Suggestion.of(segment_in_bands(model, image), model.card.background, name, reason)
        yield draft
        if draft.mask is not None:  # as it was written
            remember_suggestion(home.root, image, draft.mask)
