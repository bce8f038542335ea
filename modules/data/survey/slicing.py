"""Turns each pair of stacks into a pair for each slice, and decides for the whole set how a model sees slices."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from maskline.modules.config.data import DataConfig
from maskline.modules.data.decoding.masks import MaskFile
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.decoding.stacks import ENDINGS, UNNAMED, Stack, open_stack, why_not_aligned
from maskline.modules.data.decoding.volumes import MaskSlice, Volume, VolumeSlice
from maskline.modules.data.description import Slicing
from maskline.modules.data.limits import MAX_CHANNELS
from maskline.modules.data.pairing.pairs import Discovery, Pair
from maskline.modules.data.problems import SKIP_FIX, Problem, Question
from maskline.modules.data.sources.tree import split_of, stem
from maskline.modules.data.survey.splits import BLOCKS
from maskline.modules.wording import counted

PLANE_NAMES = {"Z": "axial", "Y": "coronal", "X": "sagittal"}
_DISTANCES = (1, 2, 4, 8)  # in slices, of the neighbours on each side
_REACH = 5  # in pixels; a neighbour that lies further off shows too little of the same things
_MOST_NEIGHBOURS = ((256**2, 3), (512**2, 2), (np.inf, 1))  # by a slice's area, since each is stored with them
_THICK = 1.5  # times the thinnest side of a voxel
_LONG = 1.25  # times the next longest side of a scan
_AIR = -500  # only CT has values below this
_ALIKE = 1.5  # the ratio of deviations up to which volumes have one range
_LOOKED_AT = 5  # volumes
_MOST_COLOURS = 4

_PAGE_ANSWERS = {
    "If they are slices through a volume": "data.pages=depth",
    "If they are time points, or separate images": "data.pages=time",
    "If they are the channels of one image": "data.pages=channels",
}


@dataclass(frozen=True)
class _Case:
    pair: Pair
    stacks: tuple[Stack, ...]
    mask: Stack | None
    digest: bytes
    mask_digest: bytes

    def volumes(self, axis: str) -> list[Volume]:
        return [Volume(self.stacks, time, axis) for time in range(self.stacks[0].size_of("T"))]


def cut_into_slices(sources: Sequence[Discovery], config: DataConfig, earlier: Slicing | None) -> None:
    """Replaces the pairs of stacks. `earlier` is how the model that they are compared with sees slices."""
    by_source = [list(_cases_in(found, config)) for found in sources]
    if not (cases := [case for of_source in by_source for case in of_source]):
        return
    others = [pair for found in sources for pair in found.pairs]
    slicing = earlier or _choose_slicing(cases, config, bool(others))
    if config.neighbours is not None and not others:
        slicing = slicing.model_copy(update={"offsets": _offsets(config.neighbours)})
    free = {pair.group or pair.name for pair in (*others, *(case.pair for case in cases)) if not _is_held_out(pair)}
    in_blocks = len(free) < (2 if any(_is_held_out(case.pair) for case in cases) else 3)
    for found, of_source in zip(sources, by_source, strict=True):
        for case in of_source:
            try:
                found.pairs += list(_slices_of(case, slicing, in_blocks and not _is_held_out(case.pair)))
            except UnreadableError as error:
                _refuse(found, case.pair, case.pair.image, f"{case.pair.image} {error}.")
        found.inferences += _describe(slicing, cases, bool(earlier)) if of_source else []


def _is_held_out(pair: Pair) -> bool:
    return split_of(pair.split or "") in ("validation", "test")


def _refuse(found: Discovery, pair: Pair, file: str, finding: str, fix: str = "Correct or replace the file,") -> None:
    found.problems.append(Problem("unusable stack", file, finding, f"{fix} {SKIP_FIX}"))
    found.leave_out([pair], "unusable stack")
    found.left_out |= dict.fromkeys(pair.mask.files() if pair.mask else (), "unusable stack")


def _cases_in(found: Discovery, config: DataConfig) -> Iterator[_Case]:
    """Takes the pairs of stacks out of those that were found."""
    pairs, found.pairs = found.pairs, []
    for pair in () if config.pages else pairs[:_LOOKED_AT]:
        _require_true_channels(pair)
    for pair in pairs:
        file, stacks = pair.image, list[tuple[Stack, bytes] | None]()
        try:
            for file in (
                pair.image,
                *pair.more_channels,
                *([pair.mask.path] if isinstance(pair.mask, MaskFile) else ()),
            ):
                is_open = file.lower().endswith(ENDINGS) and (file == pair.image or stacks[0])
                stack = open_stack(file, config.pages) if is_open else None
                stacks.append((stack, stack.digest()) if stack else None)
        except UnreadableError as error:
            _refuse(found, pair, file, f"{file} {error}.")
            continue
        if not stacks[0]:
            found.pairs.append(pair)
            continue
        mask, mask_digest = (stacks.pop() if isinstance(pair.mask, MaskFile) else None) or (None, b"")
        images = [stack for stack, _ in filter(None, stacks)]
        try:
            images, mask = _with_named_axes(images, mask)
        except UnreadableError as error:
            _refuse(found, pair, pair.image, f"{pair.image} {error}.")
            continue
        if misfit := _misfit(pair, images, mask):
            fix = "Save the mask as a stack on its image's grid, such as by resampling it to the image,"
            _refuse(found, pair, misfit[0], f"{misfit[0]} does not fit {pair.image}: {misfit[1]}.", fix)
        else:
            yield _Case(pair, tuple(images), mask, b"".join(digest for _, digest in filter(None, stacks)), mask_digest)


def _require_true_channels(pair: Pair) -> None:
    """Asks if a mask has as many channels as its image. Unless it is told otherwise, tifffile calls slices channels."""
    if not isinstance(pair.mask, MaskFile):
        return
    with suppress(UnreadableError):  # which is reported when the files are read
        mask, image = (open_stack(file, "depth") for file in (pair.mask.path, pair.image))
        if not (mask and image and image.calls_pages_channels and mask.shape == image.shape):
            return
        if (count := image.shape[0]) > _MOST_COLOURS:
            finding = (
                f"{pair.image} says that its {count:,} pages are channels. "
                f"But {pair.mask.path} has {count:,} pages too, so they may be slices."
            )
            raise Question(finding, _PAGE_ANSWERS).error()


def _with_named_axes(images: list[Stack], mask: Stack | None) -> tuple[list[Stack], Stack | None]:
    first = images[0]
    if first.is_nifti:  # a mask has no channels, so a fourth axis that it shares is time
        axis = "T" if mask and UNNAMED in mask.axes and UNNAMED in first.axes else "C"
    elif UNNAMED in first.axes:
        finding = f"{first.path} has {first.size_of(UNNAMED):,} pages, and does not say what they are."
        raise Question(finding, _PAGE_ANSWERS).error()
    else:
        axis = "Z" if "Z" in first.axes else "T" if "T" in first.axes else "C"
    return [stack.named(axis) for stack in images], mask and mask.named(axis)


def _misfit(pair: Pair, images: list[Stack], mask: Stack | None) -> tuple[str, str] | None:
    """Gives a file that is not on the image's grid, and the reason."""
    if len(images) <= len(pair.more_channels):
        return " or ".join(pair.more_channels), "it is a single image"
    if pair.mask and not mask and images[0].size_of("Z") * images[0].size_of("T") > 1:
        return pair.mask.path, "it marks a single image, and the image is a stack"
    reasons = ((other.path, why_not_aligned(images[0], other)) for other in (*images[1:], *filter(None, [mask])))
    return next(((path, reason) for path, reason in reasons if reason), None)


def _choose_slicing(cases: list[_Case], config: DataConfig, has_pictures: bool) -> Slicing:
    """With `has_pictures`, the set has ordinary images too, and slices must look like those."""
    axis, is_nifti = _choose_axis(cases), all(case.stacks[0].is_nifti for case in cases)
    volumes = [case.volumes(axis)[0] for case in cases]
    depth, height, width = np.median([volume.shape for volume in volumes], axis=0)
    channels = int(np.median([volume.channels for volume in volumes]))
    plain = Slicing(axis=axis, channels=channels, pages=config.pages, has_depth=depth > 1, is_oriented=is_nifti)
    if has_pictures or not (plain.has_depth or is_nifti):
        return plain
    spacings = [volume.spacing for volume in volumes if volume.spacing]
    spacing = tuple(float(f"{side:.4g}") for side in np.median(spacings, axis=0)) if spacings else None
    thickness = spacing[0] / min(spacing[1:]) if spacing else np.median([*map(_thickness, volumes[:_LOOKED_AT])])
    most = min(
        next(most for area, most in _MOST_NEIGHBOURS if height * width <= area), (MAX_CHANNELS // channels - 1) // 2
    )
    count = sum(distance * thickness <= _REACH and 2 * distance < depth for distance in _DISTANCES[:most])
    return plain.model_copy(
        update={"spacing": spacing, "offsets": _offsets(int(count)), "values": _values(volumes, is_nifti)}
    )


def _offsets(neighbours: int) -> tuple[int, ...]:
    return (0, *(side * distance for distance in _DISTANCES[:neighbours] for side in (-1, 1)))


def _choose_axis(cases: list[_Case]) -> str:
    """Cuts a scan as it was labelled, if only some slices are; or else across its voxels' thickest side.

    If those are about cubic, a long scan is cut across its length. It was cropped round something long, whose
    cross-sections are more alike than its lengthwise cuts are, and so easier to learn.
    """
    if not all(case.stacks[0].is_nifti for case in cases):
        return "Z"
    if sparse := [axis for case in cases[:_LOOKED_AT] if case.mask and (axis := _labelled_axis(case.mask))]:
        return min(sparse)
    volumes = [Volume(case.stacks) for case in cases]
    sides = np.median([volume.spacing or () for volume in volumes], axis=0)
    if sides.max() > _THICK * sides.min():
        return "ZYX"[sides.argmax()]
    lengths = sides * np.median([volume.shape for volume in volumes], axis=0)
    return "ZYX"[lengths.argmax()] if lengths.max() > _LONG * np.median(lengths) else "Z"


def _labelled_axis(mask: Stack) -> str | None:
    """Finds the one axis along which no slice with something drawn has a neighbour with something drawn."""
    volume = Volume((mask,))
    lows, highs = ([np.full(side, start) for side in volume.shape] for start in (np.inf, -np.inf))
    for index in range(volume.shape[0]):
        values = volume.stored([index])[0].max(axis=2)
        for ends, extreme in ((lows, np.minimum), (highs, np.maximum)):
            ends[0][index] = extreme.reduce(values, axis=None)
            ends[1], ends[2] = extreme(ends[1], extreme.reduce(values, 1)), extreme(ends[2], extreme.reduce(values, 0))
    drawn = dict(zip("ZYX", (low != high for low, high in zip(lows, highs, strict=True)), strict=True))
    lone = [axis for axis, marks in drawn.items() if marks.any() and not (marks[1:] & marks[:-1]).any()]
    return lone[0] if len(lone) == 1 else None


def _thickness(volume: Volume) -> float:
    """Estimates a slice's thickness in pixels: the shift within it that changes as much as a step to the next does."""
    depth = volume.shape[0]
    first, second = volume.stored([max(0, depth // 2 - 1), depth // 2])[:, :512, :512].astype(np.float32)
    step = np.abs(first - second).mean()
    shifts = (
        shift
        for shift in range(1, min(_REACH + 1, len(first)))
        if np.abs(first[shift:] - first[:-shift]).mean() >= step
    )
    return next(shifts, np.inf)


def _values(volumes: list[Volume], is_nifti: bool) -> str:
    """Decides whether each volume is normalised by itself. Only CT's values mean the same in every scan."""
    try:
        means, deviations, lowest = np.stack([volume.moments[:, 0] for volume in volumes], axis=1)
    except UnreadableError:  # which is reported with the file's name when its slices are read
        return "normalised"
    if is_nifti:
        return (
            "hounsfield"
            if np.median(lowest) < _AIR and all(volume.channels == 1 for volume in volumes)
            else "normalised"
        )
    differ = deviations.max() > _ALIKE * deviations.min() or np.ptp(means) > np.median(deviations)
    return "normalised" if differ or len({volume.stacks[0].dtype[1:] for volume in volumes}) > 1 else "stored"


def _slices_of(case: _Case, slicing: Slicing, in_blocks: bool) -> Iterator[Pair]:
    pair, volumes = case.pair, case.volumes(slicing.axis)
    group = pair.group or posixpath.join(posixpath.dirname(pair.name), stem(pair.name))
    for volume in volumes:
        depth, labels = volume.shape[0], case.mask and Volume((case.mask,), volume.time, volume.axis)
        volume.zoom(slicing)  # refuses a spacing that is far off, once for the whole file
        if slicing.values == "normalised":
            _ = volume.moments  # found here, or each worker would find them again for each slice
        for index in range(depth):
            cut = VolumeSlice(volume, index, slicing, pair.name, case.digest)
            if in_blocks:
                cut = replace(cut, block=BLOCKS * cut.place // (depth if depth > 1 else len(volumes)))
            yield replace(
                pair,
                name=pair.name
                + f"@{volume.time + 1}" * (len(volumes) > 1)
                + f"#{volume.number_of(index)}" * (depth > 1),
                mask=MaskSlice(labels.stacks[0].path, labels, index, case.mask_digest) if labels else pair.mask,
                group=group if cut.block is None else f"{group} block {cut.block + 1}",
                in_volume=cut,
            )


def _describe(slicing: Slicing, cases: list[_Case], is_earlier: bool) -> list[str]:
    if not slicing.has_depth:
        is_series = any(case.stacks[0].size_of("T") > 1 for case in cases)
        return ["Each time point is an image of its own. Those of one file stay in one split."] * is_series
    kind, neighbours = f"{PLANE_NAMES[slicing.axis]} " * slicing.is_oriented, len(slicing.offsets) // 2
    seen = f"with {counted(neighbours, 'neighbour')} on each side" if neighbours else "by itself"
    why = ", as the model does" if is_earlier else ""
    lines = [f"Each {kind}slice is seen {seen}{why}. To change that, set data.neighbours."]
    if slicing.values == "normalised":
        lines.append("Each volume is normalised by its own mean and deviation, so their ranges need not agree.")
    spacings = [spacing for case in cases if (spacing := case.volumes(slicing.axis)[0].spacing)]
    if slicing.spacing and not np.allclose(spacings, slicing.spacing, 0.1, 0):
        lines.append(
            f"Volumes are resampled to voxels of {'x'.join(f'{side:g}' for side in slicing.spacing[::-1])} mm."
        )
    return lines
