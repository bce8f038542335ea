"""Which files `predict` reads and writes, here or in a bucket. All names are settled before the first is written."""

import fnmatch
import glob
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from maskline.modules.config.data import Pages
from maskline.modules.data.decoding.images import read_image
from maskline.modules.data.decoding.rasters import FORMAT_NAMES, SECOND_CHOICES, UnreadableError, how_to_convert
from maskline.modules.data.decoding.scales import scale_of
from maskline.modules.data.decoding.stacks import ENDINGS, open_stack
from maskline.modules.data.sources.buckets import Mirror
from maskline.modules.data.sources.tree import Tree, extension, fold, is_image, is_litter, list_files, stem
from maskline.modules.errors import InputError, one_line
from maskline.modules.events import Listener
from maskline.modules.files import require_reachable, require_writable
from maskline.modules.inference.batch.image_writers import read_stamp
from maskline.modules.inference.scenes import TiffFacts, tiff_facts
from maskline.modules.mounts import is_remote, mounted
from maskline.modules.wording import counted, listed

# Pictures in formats that are not read. Each becomes a job that fails, as a part with no mask must not go unnoticed.
_OTHER_PICTURES = re.compile(
    r"hei[cf]|hif|jxl|jxr|exr|hdr|tga|pcx|psd|pnm|pfm|dib|apng|mpo|btf|tf8"
    r"|raw|dng|cr[23]|nef|arw|orf|raf|rw2"  # cameras
    r"|dcm|dicom|ima|nrrd|mh[ad]|czi|nd2|lif|lsm|oib|ims|dm[34]|mrc|svs|ndpi|mrxs|fits|npz"  # instruments
    r"|ecw|sid|vrt|mp4|mov|avi|mkv|webm"
)
OBJECTS_FOLDER = "objects"
_OUTPUTS = {  # the folder and the ending of each kind
    "overlay": ("overlays", "png"),
    "geojson": ("", "geojson"),
    "probabilities": ("probabilities", "tif"),
    "objects": (OBJECTS_FOLDER, "tif"),
    "rois": ("rois", "zip"),
}
_HIDDEN = "hidden, or of the system or a workdir"


@dataclass(frozen=True)
class ImageJob:
    image: Path
    more_channels: tuple[Path, ...] = ()
    tiff: TiffFacts = field(default_factory=TiffFacts)
    is_stack: bool = False
    # `mask`; and any of `tiff` and the kinds in _OUTPUTS
    outputs: dict[str, Path] = field(default_factory=dict)


def plan_jobs(
    inputs: Sequence[str],
    out: Path,
    channels: int = 1,
    kinds: Collection[str] = (),
    left_out: dict[Path, str] | None = None,
    pages: Pages | None = None,
) -> list[ImageJob]:
    """Gives a job for each image, with these `kinds` of output beside its mask.

    Every other file among the inputs is added to `left_out`, with the reason.
    """
    require_writable(out)
    left_out = {} if left_out is None else left_out
    named = {(image.resolve(), name): image for given in inputs for image, name in _images_in(given, out, left_out)}
    for image in named.values():  # left out of its folder, but also given by name
        left_out.pop(image, None)
    jobs = []
    for (_, name), image in named.items():
        if ending := _ending_of_stack(image, pages):
            outputs = {"mask": out / f"{name}.{ending}"}
            outputs |= {"objects": out / OBJECTS_FOLDER / f"{name}.{ending}"} if "objects" in kinds else {}
            jobs.append(ImageJob(image, is_stack=True, outputs=outputs))
            continue
        tiff, outputs = tiff_facts(image), {"mask": out / f"{name}.png"}
        beside = (out / f"{name}.tif").resolve() == image.resolve()
        if tiff.huge or tiff.georeferencing or (not beside and scale_of(image, None)):
            outputs["tiff"] = out / f"{name}.tif"
        for kind in kinds:
            folder, ending = _OUTPUTS[kind]
            outputs[kind] = out / folder / f"{name}.{ending}"
        jobs.append(ImageJob(image, (), tiff, outputs=outputs))
    jobs = _stack_channel_files(jobs, channels)
    _require_free(jobs, {_identity(image) for image in named.values() if image.exists()})
    return jobs


def _ending_of_stack(image: Path, pages: Pages | None) -> str | None:
    """Gives the ending of a stack's mask, or None for any other file. What is wrong with it shows when it is read."""
    if not image.name.lower().endswith(ENDINGS):
        return None
    with suppress(UnreadableError):
        if not open_stack(str(image), pages):
            return None
    return "nii.gz" if extension(image.name).startswith("nii") else "tif"


def _without_ending(path: Path) -> Path:
    return path.with_name(stem(path.name))


def describe_left_out(left_out: dict[Path, str]) -> list[str]:
    """Gives a sentence for each reason."""
    names = defaultdict(list)
    for path, reason in left_out.items():
        names[reason].append(path.name)
    return [
        one_line(f"Left out: {counted(len(files), 'file')} {reason} ({listed(files, 3)}).")
        for reason, files in names.items()
    ]


def _require_free(jobs: list[ImageJob], inputs: set[tuple[int, int]]) -> None:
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


def _stack_channel_files(jobs: list[ImageJob], channels: int) -> list[ImageJob]:
    """Joins the files of one image: nnU-Net keeps a case's channels in case_0000.png, case_0001.png and so on."""
    stacked, taken = [], set[Path]()
    for job in jobs:
        name, case, ending = stem(job.image.name), *job.image.name.rpartition("_0000.")[::2]
        rest = tuple(job.image.with_name(f"{case}_{index:04}.{ending}") for index in range(1, channels + 1))
        # Numbered frames look the same, but don't stop at the model's channel count.
        if channels > 1 and name == f"{case}_0000" and all(map(Path.exists, rest[:-1])) and not rest[-1].exists():
            with suppress(UnreadableError):
                if job.is_stack or read_image(job.image).pixels.shape[2] == 1:
                    job = replace(job, more_channels=rest[:-1])
                    taken.update(job.more_channels)
        stacked.append(job)
    return [job for job in stacked if job.image not in taken]


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _images_in(given: str, out: Path, left_out: dict[Path, str]) -> list[tuple[Path, Path]]:
    """Lists each image, with its path inside the folder given and without its extension."""
    root = path = Path(given).expanduser()
    require_reachable(path)
    if path.is_file():
        return [(path, Path(stem(path.name)))]
    if path.is_dir():
        files = _below(path, left_out)
    elif glob.has_magic(given):
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        files = []
        for match in sorted(_matches(path)):
            if is_litter(match.name):
                left_out[match] = _HIDDEN
            else:
                files += _below(match, left_out) if match.is_dir() else [match]
    else:
        raise InputError(
            f"{given} does not exist.\nGive image files, folders of them, or a pattern such as 'in/*.jpg'."
        )
    if out.resolve().is_relative_to(root.resolve()):
        inside = (file for file in files if file.resolve().is_relative_to(out.resolve()))
        written = dict.fromkeys(filter(read_stamp, inside), "written by an earlier call")
        left_out.update(written)
        files = [file for file in files if file not in written]
    images = _pictures_among(files, left_out)
    if not images and (finding := next(filter(None, (how_to_convert(str(file)) for file in files)), None)):
        raise InputError(f"{given} {finding}.")
    if not images:
        raise InputError(f"{given} {'holds' if path.is_dir() else 'matches'} no images.\nGive {FORMAT_NAMES} files.")
    names = [_without_ending(Path(os.path.relpath(image, root))) for image in images]
    if any(".." in name.parts for name in names):
        raise InputError(
            f"{given} has `..` after a wildcard, so some masks would be written outside {out}.\nWrite it without `..`."
        )
    return list(zip(images, names, strict=True))


def _pictures_among(files: list[Path], left_out: dict[Path, str]) -> list[Path]:
    """Leaves out what is no picture, and a.npy or a.heic beside a.jpg, whose mask would have the same name."""
    pictures = []
    for file in files:
        if is_image(file.name) or _OTHER_PICTURES.fullmatch(extension(file.name)):
            pictures.append(file)
        else:
            left_out[file] = "with no image's ending"

    def rank(file: Path) -> int:
        return (extension(file.name) in SECOND_CHOICES) if is_image(file.name) else 2

    best = {_without_ending(file): file for file in sorted(pictures, key=rank, reverse=True)}
    copies = [file for file in pictures if rank(file) and file != best[_without_ending(file)]]
    reasons = dict.fromkeys(copies, "with the name of an image in another format")
    left_out.update(reasons)
    return [file for file in pictures if file not in reasons]


def _matches(pattern: Path) -> set[Path]:
    """Finds the paths that match. `glob`'s own `**` would go round a loop of links for ever."""
    if "**" not in pattern.parts:
        return set(map(Path, glob.glob(str(pattern))))
    at, found = pattern.parts.index("**"), set[Path]()
    for top in (match for match in _matches(Path(*pattern.parts[:at])) if match.is_dir()):
        folders = {top / folder for file in Tree(top).files for folder in Path(file).parents}
        found.update(*(_matches(Path(glob.escape(str(folder)), *pattern.parts[at + 1 :])) for folder in folders))
    return found


def _below(folder: Path, left_out: dict[Path, str]) -> list[Path]:
    skipped: list[str] = []
    files, _ = list_files(folder, skipped=skipped)
    left_out.update(dict.fromkeys((folder / path for path in skipped), _HIDDEN))
    return [folder / file for file in files]


def local_input(given: str, listener: Listener) -> str:
    """Fetches an input if need be, and gives it as a file, a folder or a pattern on this machine."""
    if not is_remote(given):
        return mounted(given)
    parts = given.rstrip("/").split("/")
    fixed = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    pattern = parts[len(fixed) :]
    if pattern and Mirror(given, listener).kind():  # a name such as part[1].png
        fixed, pattern = parts, []
    place = Mirror("/".join(fixed), listener)
    if not (kind := place.kind()):
        raise InputError(f"{place} does not exist.\nCheck the bucket's name and the path.")
    if kind == "file":
        return str(place.pull_file())
    leading = list(itertools.takewhile(lambda part: part != "**", pattern))

    def may_match(path: PurePosixPath) -> bool:
        return not is_litter(path.name) and all(map(fnmatch.fnmatchcase, path.parts, leading))

    return str(Path(place.pull(may_match), *pattern))


class OutputFolder:
    def __init__(self, given: str, listener: Listener) -> None:
        """What a bucket already holds is fetched, since it decides what is skipped and what must not be replaced."""
        self._remote = Mirror(given, listener) if is_remote(given) else None
        self.path = self._remote.pull(keep_unsent=True) if self._remote else Path(mounted(given)).expanduser()

    def send(self, files: Iterable[Path]) -> None:
        if self._remote:
            self._remote.push(files)
