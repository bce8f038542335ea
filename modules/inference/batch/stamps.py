"""Each file that `predict` writes says which model made it, and from what content."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash
from PIL import Image

from maskline.modules.data.decoding.rasters import UnreadableError, decoding
from maskline.modules.inference.unfamiliarity.examination import Unfamiliarity

STAMP_KEY = "maskline"  # a PNG's text field; the first word of a TIFF's description; a GeoJSON file's first member
UNFAMILIARITY_KEY = "maskline-unfamiliarity"  # in a mask, so that an image which is skipped keeps its score


def content_digest(files: Sequence[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in files:
        try:
            with path.open("rb") as file:
                while block := file.read(2**22):
                    digest.update(block)
        except OSError as error:
            raise UnreadableError(f"can't be read: {error.strerror}") from error
    return digest.hexdigest()


def read_unfamiliarity(mask: Path) -> Unfamiliarity | None:
    with decoding(), Image.open(mask, formats=["PNG"]) as image:
        score, ways = json.loads(image.info.get(UNFAMILIARITY_KEY, "[null, []]"))
    return None if score is None else Unfamiliarity(score, tuple(ways))


def read_stamp(path: Path, whole: bool = False) -> str | None:
    """None if the file is not one of ours; with `whole`, also if it is damaged."""
    with suppress(UnreadableError), decoding():
        if path.suffix == ".geojson":
            text = path.read_text("ascii")
            found = re.match(rf'{{"{STAMP_KEY}": "([^"]+)"', text)
            return found[1] if found and (not whole or text.endswith("\n]}\n")) else None
        if path.suffix == ".tif":
            import tifffile

            with tifffile.TiffFile(path) as file:
                page = file.pages.first
                key, _, stamp = page.description.partition(" ")
                cut_short = page.dataoffsets[-1] + page.databytecounts[-1] > file.filehandle.size
                return stamp if key == STAMP_KEY and not (whole and cut_short) else None
        with Image.open(path, formats=["PNG"]) as image:
            if whole:
                image.verify()
            return image.info.get(STAMP_KEY)
    return None
