"""A contact sheet of images with their masks laid over them, as training will see them."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from maskline.modules.data.decoding import codes
from maskline.modules.data.labels.mapping import IGNORE
from maskline.modules.data.labels.objects import classes_of, numbers_of
from maskline.modules.data.overlays import OBJECT_COLOURS, by_object, class_colours, thumbnail_overlay, to_rgb
from maskline.modules.data.records import RecordMaker
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.errors import InputError
from maskline.modules.files import require_reachable

_TILES, _COLUMNS, _SIDE, _LINE = 12, 3, 240, 20


def write_preview(survey: Survey, path: Path) -> None:
    _require_free(path, survey)
    encoder = RecordMaker.of(survey)
    data = encoder.description
    samples = _choose(survey)
    colours = class_colours(len(data.classes), data.background)
    tiles, shown = [], set[int]()
    for sample in samples:
        image, packed = encoder.read_labels(sample)
        mask = classes_of(packed)
        if data.has_objects:
            mask = np.where(mask == IGNORE, mask, by_object(numbers_of(packed)))
        tiles.append(
            _tile(
                image.pixels[..., : data.own_channels],
                mask,
                *((OBJECT_COLOURS, 0) if data.has_objects else (colours, data.background)),
            )
        )
        shown.update(np.unique(mask).tolist())

    font = ImageFont.load_default(13)
    labels = {
        index: f"{item.name} = {codes.show_value(item.value)}"
        for index, item in enumerate(data.classes)
        if index in shown and not data.has_objects
    }
    labels |= {data.background: "each object has its own colour"} if data.has_objects else {}
    labels |= {IGNORE: "ignored (hatched)"} if IGNORE in shown else {}
    cell = (2 * _SIDE + 12, max(tile.height for tile in tiles) + _LINE + 8)
    top = _LINE * (1 + (len(labels) - 1) // (2 * _COLUMNS)) + 12
    sheet = Image.new("RGB", (_COLUMNS * cell[0], top + cell[1] * -(-len(tiles) // _COLUMNS)), "white")
    draw = ImageDraw.Draw(sheet)
    for place, (index, text) in enumerate(labels.items()):
        x, y = 6 + place % (2 * _COLUMNS) * cell[0] // 2, 6 + place // (2 * _COLUMNS) * _LINE
        draw.rectangle((x, y, x + 14, y + 14), tuple(colours[index].tolist()), "black")
        draw.text((x + 20, y), _fit(text, 34), "black", font)
    for place, (sample, tile) in enumerate(zip(samples, tiles, strict=True)):
        x, y = 6 + place % _COLUMNS * cell[0], top + place // _COLUMNS * cell[1]
        draw.text((x, y), f"{sample.split}: {_fit(sample.pair.name, 56)}", "black", font)
        sheet.paste(tile, (x, y + _LINE))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} can't be written: {error}.\nGive --preview a name such as preview.png.") from error


def _require_free(path: Path, survey: Survey) -> None:
    """Refuses a preview that would replace one of the data's own files."""
    require_reachable(path)
    files = (file for s in survey.samples for file in (s.pair.image, s.pair.mask.path if s.pair.mask else s.pair.image))
    if path.exists() and any(
        os.path.samefile(path, file) for file in (*files, *(p.file for p in survey.problems if os.path.isfile(p.file)))
    ):
        raise InputError(f"{path} is part of the data.\nGive --preview another name.")


def _fit(text: str, length: int) -> str:
    text = " ".join(text.encode("utf-8", "replace").decode().split())
    return text if len(text) <= length else "..." + text[3 - length :]


def _choose(survey: Survey) -> list[Sample]:
    """Chooses a picture of each class, rarest first, and then a spread of those that show something."""
    holders: dict[int, list[int]] = {}
    for at, sample in enumerate(survey.samples):
        for index in set(survey.class_indices(sample).tolist()):
            holders.setdefault(index, []).append(at)
    chosen: list[int] = []
    for having in sorted(holders.values(), key=len):
        chosen += [] if set(having) & set(chosen) else [having[len(having) // 2]]
    busy = [at for at, sample in enumerate(survey.samples) if len(sample.facts.tally) > 1] or range(len(survey.samples))
    by_stack = defaultdict(list)
    for at in busy:
        by_stack[survey.samples[at].pair.source, survey.samples[at].pair.image].append(at)
    if len(by_stack) >= _TILES:  # or else several slices of each are shown
        busy = [places[len(places) // 2] for places in by_stack.values()]
    chosen += [busy[int(at)] for at in np.linspace(0, len(busy) - 1, _TILES)]
    return [survey.samples[at] for at in sorted(list(dict.fromkeys(chosen))[:_TILES])]


def _tile(pixels: np.ndarray, mask: np.ndarray, colours: np.ndarray, background: int) -> Image.Image:
    """Draws the image, and beside it the same with its classes."""
    scale = _SIDE / max(mask.shape)
    size = (max(1, round(mask.shape[1] * scale)), max(1, round(mask.shape[0] * scale)))
    stride = max(1, int(0.5 / scale))
    image = np.asarray(Image.fromarray(to_rgb(pixels[::stride, ::stride])).resize(size, Image.Resampling.BILINEAR))
    return Image.fromarray(np.concatenate([image, thumbnail_overlay(image, mask, colours, background)], axis=1))
