"""Accounts for every file, annotation and labelled pixel of a data set: used as what, or left out for which reason."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.pair_facts import PIXELS
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.sources.tree import extension, is_image, list_files
from maskline.modules.data.survey.samples import Survey
from maskline.modules.errors import InputError

_LITTER = "it is hidden, or belongs to the system or to a workdir"
_UNREAD = "the data can't be read as it is"


@dataclass
class Account:
    used: Counter[str] = field(default_factory=Counter)  # by what as
    left_out: Counter[str] = field(default_factory=Counter)  # by reason


@dataclass(frozen=True, slots=True)
class FileEntry:
    file: str
    used_as: str | None = None
    left_out: str | None = None  # the reason


@dataclass
class Ledger:
    files: list[FileEntry]
    annotations: Account
    pixels: Account

    @property
    def accounts(self) -> dict[str, Account]:
        uses, reasons = (
            Counter(filter(None, (getattr(file, key) for file in self.files))) for key in ("used_as", "left_out")
        )
        return {"files": Account(uses, reasons), "annotations": self.annotations, "pixels": self.pixels}


def ledger_of(survey: Survey) -> Ledger:
    real_folder = cache(os.path.realpath)

    def place(path: str) -> tuple[str, str]:
        """Gives one key for all the names that links give a file."""
        folder, _, name = path.rpartition("/")
        return real_folder(folder), name

    uses, reasons, annotations = dict[str, str](), dict[str, str](), Account()
    kept = {(sample.pair.source, sample.pair.image) for sample in (*survey.samples, *survey.unlabelled)}
    faults = {problem.file: problem.kind for problem in reversed(survey.problems)}
    faults |= {sample.pair.image: "no split takes it" for sample in survey.set_aside}
    for found in survey.discoveries:
        uses |= found.used
        reasons |= found.left_out
        annotations.left_out.update(found.unused_annotations)
        for pair in found.pairs:
            roles, count = dict(_roles(pair)), pair.mask.count() if pair.mask else 0
            if (pair.source, pair.image) in kept:
                uses |= roles
                annotations.used["mask" if "mask" in roles.values() else "shape"] += count
            else:
                usual = _UNREAD if pair.source < len(survey.layouts) else "it is unlabelled, and of no use"
                reason = next((faults[path] for path in roles if path in faults), usual)
                reasons |= dict.fromkeys(roles, reason)
                annotations.left_out[reason] += count
    use_at, reason_at = ({place(path): text for path, text in texts.items()} for texts in (uses, faults | reasons))

    entries = {}
    for path, is_litter in (item for root in survey.roots for item in _all_files(root)):
        use, why = use_at.get(key := place(path)), _LITTER if is_litter else reason_at.get(key)
        entries[key] = FileEntry(path, use, None if use else why or _why_unused(path, survey))
    return Ledger(list(entries.values()), Account(+annotations.used, +annotations.left_out), _pixels(survey))


def _roles(pair: Pair) -> Iterator[tuple[str, str]]:
    yield from ((path, "image") for path in (pair.image, *pair.more_channels))
    for path in pair.mask.files() if pair.mask else ():
        yield path, "mask" if is_image(path) or extension(path) == "mask" else "annotations"


def _why_unused(path: str, survey: Survey) -> str:
    if not survey.discoveries:
        return _UNREAD
    if is_image(path):
        return "it is an image file that belongs to no pair"
    return "this layout has no use for it" + (f" (.{extension(path)})" if extension(path) else "")


def _all_files(root: Path) -> Iterator[tuple[str, bool]]:
    """Lists every file, with whether it is litter."""
    skipped: list[str] = []
    try:
        files, _ = list_files(root, skipped=skipped)
    except InputError:  # the survey has said why
        return
    yield from ((os.path.join(root, file), False) for file in files)
    for path in (os.path.join(root, litter) for litter in skipped):
        inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
        yield from ((file, True) for file in (inside if path.endswith("/") else [path]))


def _pixels(survey: Survey) -> Account:
    """Counts the pixels of the pairs that are used. A pixel counts once more for each class that another covers
    there."""
    account = Account()
    if not (data := survey.description):
        return account
    account.used.update(dict(zip(data.class_names, data.pixels, strict=True)))
    ignored = 0
    for sample in survey.samples:
        facts, labels = sample.facts, survey.labels[sample.pair.source]
        account.left_out["the image has nodata there"] += facts.missing
        account.left_out["another class lies on top"] += facts.covered
        ignored += facts.missing
        for code, pixels in zip(facts.codes(labels.by_index), facts.tally[:, PIXELS].tolist(), strict=True):
            if code in labels.ignored:
                account.left_out[f"the value {codes.show(code)} is ignored"] += pixels
                ignored += pixels
    account.left_out["the value belongs to no class"] += data.ignored_pixels - ignored
    return Account(+account.used, +account.left_out)
