"""A PNG for each image, in the training masks' own values."""

import csv
from collections.abc import Iterable
from pathlib import Path

from maskline.modules.inference.batch.image_writers import in_own_values, write_png
from maskline.modules.labelling.formats import MARK, Classes, Suggestion

HOW = (
    "Correct the files in masks/ with any image editor. If there are none yet, draw one for each file in images/.",
    "Then add this folder to your run with another --data.",
)


def write(folder: Path, drafts: Iterable[Suggestion], classes: Classes) -> None:
    for draft in drafts:
        if draft.mask is not None:
            picture = in_own_values(draft.size, [draft.mask], classes.infos)
            write_png((folder / "masks" / draft.name).with_suffix(".png"), picture, MARK)
    if any(info.named for info in classes.infos):
        # Not a .csv file, in which a spreadsheet would run a name as a formula.
        with (folder / "classes.txt").open("w", encoding="utf-8", newline="") as file:
            is_grey = isinstance(classes.infos[0].value, int)
            rows = (
                [info.name, *([info.value] if isinstance(info.value, int) else info.value)] for info in classes.infos
            )
            csv.writer(file).writerows([["name", *(["value"] if is_grey else "rgb")], *rows])
