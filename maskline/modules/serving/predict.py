"""From image files to mask files, in the data set's own values."""

import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from maskline.modules.data.description import ClassInfo
from maskline.modules.data.images import read_image
from maskline.modules.data.rasters import UnreadableError
from maskline.modules.data.tree import Tree, fold
from maskline.modules.errors import InputError
from maskline.modules.events import Listener
from maskline.modules.serving.model import Model

_STAMP = "maskline-model"  # a text field in each mask, with the fingerprint of the model that made it


@dataclass(frozen=True)
class Job:
    image: Path
    mask: Path
    more_channels: tuple[Path, ...] = ()


def plan_jobs(inputs: Sequence[str], out: Path, channels: int = 1) -> list[Job]:
    """Settles every output name before anything is written."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file.\nGive --out a folder.")
    jobs = [job for given in inputs for job in _jobs_for(given, out)]
    jobs = list({(job.image.resolve(), job.mask): job for job in jobs}.values())
    images = {_identity(job.image) for job in jobs if job.image.exists()}
    jobs = _stack_channel_files(jobs, channels)
    claimed: dict[str, Path] = {}
    for job in jobs:
        if job.mask.exists() and _identity(job.mask) in images:
            raise InputError(f"The mask of {job.image} would overwrite the input {job.mask}.\nChoose another --out.")
        if job.mask.exists() and not _is_prediction(job.mask):  # most often a label, beside its image
            raise InputError(
                f"{job.mask} exists, and is not a mask that Maskline wrote.\nMove it, or choose another --out."
            )
        # Letter case is folded, as Windows and macOS would write both to one file.
        if (other := claimed.setdefault(fold(str(job.mask)), job.image)) != job.image:
            raise InputError(
                f"{other} and {job.image} would both be written to {job.mask}.\n"
                "Rename one, or predict them separately, into two folders."
            )
    return jobs


def _stack_channel_files(jobs: list[Job], channels: int) -> list[Job]:
    """nnU-Net keeps a case's channels in case_0000.png, case_0001.png and so on."""
    stacked, taken = [], set[Path]()
    for job in jobs:
        case = job.image.stem.removesuffix("_0000")
        rest = tuple(job.image.with_stem(f"{case}_{index:04}") for index in range(1, channels + 1))
        # Numbered frames look the same, but don't stop at the model's channel count.
        if channels > 1 and case != job.image.stem and all(map(Path.exists, rest[:-1])) and not rest[-1].exists():
            with suppress(UnreadableError):
                if read_image(job.image).pixels.shape[2] == 1:
                    job = replace(job, more_channels=rest[:-1])
                    taken.update(job.more_channels)
        stacked.append(job)
    return [job for job in stacked if job.image not in taken]


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _jobs_for(given: str, out: Path) -> list[Job]:
    path = Path(given).expanduser()
    if path.is_file():
        return [Job(path, out / f"{path.stem}.png")]
    if path.is_dir():
        files = Tree(path).images_in("")
        jobs = [Job(path / file, (out / file).with_suffix(".png")) for file in files]
        if not jobs:
            raise InputError(f"{given} holds no images.\nGive PNG, JPEG, BMP, GIF, WebP or TIFF files.")
        if path.resolve() in out.resolve().parents and _holds_only_masks(jobs, out):
            return [job for job in jobs if out.resolve() not in job.image.resolve().parents]
        return jobs
    matches = [match for match in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(match)]
    if not matches:
        raise InputError(f"{given} does not exist.\nGive image files, or folders of them.")
    return [job for match in matches for job in _jobs_for(match, out)]


def _holds_only_masks(jobs: list[Job], out: Path) -> bool:
    """Whether an output folder inside the input folder holds only what an earlier `predict` wrote."""
    inside = [job.image for job in jobs if out.resolve() in job.image.resolve().parents]
    return all(map(_is_prediction, inside)) and len(inside) < len(jobs)


def _is_prediction(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return _STAMP in image.info
    except OSError:
        return False


def predict_files(model: Model, jobs: list[Job], listener: Listener) -> dict[Path, str]:
    """Writes every mask that it can. Returns what is wrong with the other images."""
    failures = {}
    stamp = PngInfo()
    stamp.add_text(_STAMP, model.card.fingerprint)
    for done, job in enumerate(jobs, start=1):
        try:
            mask = model.segment(read_image(job.image, job.more_channels)).mask
        except UnreadableError as error:
            failures[job.image] = f"{job.image} {error}."
        else:
            job.mask.parent.mkdir(parents=True, exist_ok=True)
            partial = job.mask.with_name(f".{job.mask.name}.partial")
            in_own_values(mask, model.card.classes).save(partial, "PNG", compress_level=3, pnginfo=stamp)
            partial.replace(job.mask)
        listener({"kind": "progress", "task": "Predicting", "done": done, "total": len(jobs)})
    return failures


def in_own_values(mask: np.ndarray, classes: Sequence[ClassInfo]) -> Image.Image:
    values = np.array([item.value for item in classes])  # [classes] or [classes, 3]
    image = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[mask])
    if image.mode == "L" and any(item.palette_colour for item in classes):
        palette = np.zeros((256, 3), np.uint8)
        palette[values] = [item.palette_colour or (0, 0, 0) for item in classes]
        image.putpalette(palette.tobytes())
    return image
