"""Which files `predict` reads and writes. Every output name is settled before anything is written."""

import glob
import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from maskline.modules.data.decoding.images import read_image
from maskline.modules.data.decoding.rasters import FORMAT_NAMES, SECOND_CHOICES, UnreadableError
from maskline.modules.data.sources.tree import Tree, extension, fold, is_image, is_litter
from maskline.modules.errors import InputError
from maskline.modules.files import require_reachable, require_writable
from maskline.modules.inference.batch.stamps import read_stamp
from maskline.modules.inference.scenes import TiffFacts, tiff_facts


@dataclass(frozen=True)
class Job:
    image: Path
    more_channels: tuple[Path, ...] = ()
    tiff: TiffFacts = field(default_factory=TiffFacts)
    # `mask`; and any of `tiff`, `overlay`, `geojson` and `probabilities`
    outputs: dict[str, Path] = field(default_factory=dict)


def plan_jobs(
    inputs: Sequence[str],
    out: Path,
    channels: int = 1,
    overlays: bool = False,
    probabilities: bool = False,
    geojson: bool = False,
) -> list[Job]:
    require_writable(out)
    named = {(image.resolve(), name): image for given in inputs for image, name in _images_in(given, out)}
    jobs = []
    for (_, name), image in named.items():
        tiff, outputs = tiff_facts(image), {"mask": out / f"{name}.png"}
        if tiff.huge or tiff.georeferencing:
            outputs["tiff"] = out / f"{name}.tif"
        if overlays:
            outputs["overlay"] = out / "overlays" / f"{name}.png"
        if geojson:
            outputs["geojson"] = out / f"{name}.geojson"
        if probabilities:
            outputs["probabilities"] = out / "probabilities" / f"{name}.tif"
        jobs.append(Job(image, (), tiff, outputs))
    jobs = _stack_channel_files(jobs, channels)
    _require_free(jobs, {_identity(image) for image in named.values() if image.exists()})
    return jobs


def _require_free(jobs: list[Job], inputs: set[tuple[int, int]]) -> None:
    claimed: dict[str, Path] = {}
    for job in jobs:
        for path in job.outputs.values():
            if path.exists() and _identity(path) in inputs:
                raise InputError(f"The mask of {job.image} would overwrite the input {path}.\nChoose another --out.")
            # Most often a label, beside its image. An empty file is what a power cut may leave.
            if path.exists() and path.stat().st_size and read_stamp(path) is None:
                raise InputError(
                    f"{path} exists, and is not a mask that Maskline wrote.\nMove it, or choose another --out."
                )
            # Letter case is folded, as Windows and macOS would write both to one file.
            if (other := claimed.setdefault(fold(str(path)), job.image)) != job.image:
                raise InputError(
                    f"{other} and {job.image} would both be written to {path}.\n"
                    "Rename one, or predict them separately, into two folders."
                )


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


def _images_in(given: str, out: Path) -> list[tuple[Path, Path]]:
    """Each image, with its path inside the folder given and without its extension."""
    root = path = Path(given).expanduser()
    require_reachable(path)
    if path.is_file():
        return [(path, Path(path.stem))]
    if path.is_dir():
        images = _below(path)
    elif glob.has_magic(given):
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        matches = sorted(_matches(path))
        images = [
            image
            for match in matches
            if not is_litter(match.name)
            for image in (_below(match) if match.is_dir() else [match] if is_image(match.name) else [])
        ]
    else:
        raise InputError(
            f"{given} does not exist.\nGive image files, folders of them, or a pattern such as 'in/*.jpg'."
        )
    if out.resolve().is_relative_to(root.resolve()):  # what an earlier call wrote there is no input
        images = [own for own in images if not (own.resolve().is_relative_to(out.resolve()) and read_stamp(own))]
    images = _without_copies(images)
    if not images:
        raise InputError(f"{given} {'holds' if path.is_dir() else 'matches'} no images.\nGive {FORMAT_NAMES} files.")
    names = [Path(os.path.relpath(image, root)).with_suffix("") for image in images]
    if any(".." in name.parts for name in names):
        raise InputError(
            f"{given} has `..` after a wildcard, so some masks would be written outside {out}.\nWrite it without `..`."
        )
    return list(zip(images, names, strict=True))


def _without_copies(images: list[Path]) -> list[Path]:
    """Among ordinary images, an array is a cache or something else, and a.avif is a copy of a.jpg."""
    usual = {image.with_suffix("") for image in images if extension(image.name) not in SECOND_CHOICES}

    def is_extra(image: Path) -> bool:
        kind = extension(image.name)
        return bool(usual) if kind == "npy" else kind in SECOND_CHOICES and image.with_suffix("") in usual

    return [image for image in images if not is_extra(image)]


def _matches(pattern: Path) -> set[Path]:
    """As `glob` does, but its `**` would go round a loop of links for ever."""
    if "**" not in pattern.parts:
        return set(map(Path, glob.glob(str(pattern))))
    at, found = pattern.parts.index("**"), set[Path]()
    for top in (own for own in _matches(Path(*pattern.parts[:at])) if own.is_dir()):
        folders = {top / folder for file in Tree(top).files for folder in Path(file).parents}
        found.update(*(_matches(Path(glob.escape(str(own)), *pattern.parts[at + 1 :])) for own in folders))
    return found


def _below(folder: Path) -> list[Path]:
    return [folder / file for file in Tree(folder).images_in("")]
