"""A PNG for each image, in the training masks' own values."""

import csv
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy import ndimage

from maskline.modules.inference.batch.image_writers import in_own_values, of_numbers, write_png
from maskline.modules.labelling.formats import MARK, Classes, Suggestion

HOW = (
    "Correct the files in masks/ with any image editor. If there are none yet, draw one for each file in images/.",
    "Then add this folder to your run with another --data.",
)


def _touching(numbers: np.ndarray) -> np.ndarray:
    """Finds the pixels that have an object of a higher number among their eight neighbours."""
    return (numbers > 0) & (ndimage.maximum_filter(numbers, 3) > numbers)


def write(folder: Path, drafts: Iterable[Suggestion], classes: Classes) -> None:
    is_numbered = False
    for draft in drafts:
        if draft.mask is not None:
            picture = in_own_values(draft.size, [draft.mask], classes.infos)
            if draft.objects is not None and len(classes.infos) == 2:
                picture, is_numbered = of_numbers(draft.size, [draft.objects], int(draft.objects.max())), True
            elif draft.objects is not None:  # the values must say the classes, so a gap parts the objects
                draft.mask = np.where(_touching(draft.objects), np.uint8(classes.empty), draft.mask)
                picture = in_own_values(draft.size, [draft.mask], classes.infos)
            write_png((folder / "masks" / draft.name).with_suffix(".png"), picture, MARK)
    if not is_numbered and any(info.named for info in classes.infos):
        # Not a .csv file, in which a spreadsheet would run a name as a formula.
        with (folder / "classes.txt").open("w", encoding="utf-8", newline="") as file:
            is_grey = isinstance(classes.infos[0].value, int)
            rows = (
                [info.name, *([info.value] if isinstance(info.value, int) else info.value)] for info in classes.infos
            )
            csv.writer(file).writerows([["name", *(["value"] if is_grey else "rgb")], *rows])
