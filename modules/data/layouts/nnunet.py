"""nnU-Net and the Medical Decathlon: imagesTr/case_0000.png, with a file for each channel, and labelsTr/case.png."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import pair_files
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, TableEntry
from maskline.modules.data.problems import SKIP_FIX, Problem
from maskline.modules.data.sources.tree import Tree, fold
from maskline.modules.text_files import read_json

NAME = "nnunet"
RANK = Rank.PUBLISHED

_CHANNEL = r"(.+?)(?:_\d{4})?(?:\.nii)?\.\w+$"


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    folders = {fold(folder): files for folder, files in tree.images.items()}
    if "imagestr" not in folders or "labelstr" not in folders:
        return None

    described = tree.locate("dataset.json")
    found = Discovery([], _table(read_json(Path(described)), described) if described else None)
    channels: dict[str, list[str]] = {}  # by the first channel's file
    for ending, split in (("tr", "train"), ("ts", "test")):
        cases = defaultdict(list)
        for file in folders.get(f"images{ending}", []):
            cases[re.sub(_CHANNEL, r"\1", file)].append(file)
        channels |= {files[0]: files for files in cases.values()}
        firsts = [files[0] for files in cases.values()]
        part = pair_files(tree, firsts, folders.get(f"labels{ending}", []), LayoutSettings(image_pattern=_CHANNEL))
        found.pairs += [replace(pair, split=split) for pair in part.pairs]
        found.unmasked += [replace(pair, split=split) for pair in part.unmasked]
        found.problems += part.problems
        found.left_out |= part.left_out

    usual = Counter(map(len, channels.values())).most_common(1)[0][0]
    pairs, found.pairs = found.pairs, []
    for pair in pairs:
        files = channels[pair.name]
        if len(files) == usual:
            found.pairs.append(replace(pair, more_channels=tuple(map(tree.path, files[1:]))))
        else:
            finding = f"{pair.image} is one of {len(files)} channel files, but most cases have {usual}."
            found.problems.append(
                Problem("missing channel", pair.image, finding, f"Give this case one file for each channel, {SKIP_FIX}")
            )
    return found


def _table(content: Any, origin: str) -> ClassTable | None:
    labels = content.get("labels") if isinstance(content, dict) else None
    if not isinstance(labels, dict):
        return None
    if all(name.isdigit() for name in labels) and not all(str(value).isdigit() for value in labels.values()):
        labels = {name: value for value, name in labels.items()}  # version 1 has them the other way round
    if not all(str(value).isdigit() for value in labels.values()):
        # Regions overlap, so their names fit no single value.
        labels = {name: value for name, value in labels.items() if name == "ignore" and str(value).isdigit()}
    entries = (TableEntry(name, int(value), ignored=name == "ignore") for name, value in labels.items())
    return ClassTable(origin, tuple(sorted(entries, key=lambda entry: entry.value or 0))) if labels else None
