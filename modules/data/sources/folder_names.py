"""What people's folder names say: images or masks, and which split."""

import re
from functools import lru_cache
from typing import Literal

from maskline.modules.config.data import Split

_MASK_WORDS = re.compile(
    r"masks?|labels?|labell?ed|lbls?|ann(s|o|os|ot|ots|otated|otations?)?|gts?|ground|truths?|groundtruths?"
    r"|seg(s|m|maps?|masks?|mented|mentations?)?|trimaps?|targets?|manual|labelmaps?"
)
_IMAGE_WORDS = re.compile(
    r"images?|imgs?|ims?|jpe?gs?|jpegimages|raw|rgb|photos?|pictures?|pics?|inputs?|originals?|frames?|scans?"
)
_SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "eval", "evaluation", "holdout"), "test"),
}


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+|\d+", spaced):
        glued = re.fullmatch(r"(train|val|test)(.+)", word)  # trainannot
        words += glued.groups() if glued and _role(glued[2]) else [word]
    return tuple(words)


def _role(word: str) -> Literal["mask", "image"] | None:
    return "mask" if _MASK_WORDS.fullmatch(word) else "image" if _IMAGE_WORDS.fullmatch(word) else None


def role_of(folder: str) -> Literal["mask", "image"] | None:
    """The deepest name that says anything decides; `mask_images` holds masks."""
    for name in reversed(folder.split("/")):
        roles = {_role(word) for word in _words(name)} - {None}
        if roles:
            return "mask" if "mask" in roles else "image"
    return None


def split_of(path: str) -> Split | None:
    """The deepest name that has a word for just one split decides."""
    for name in reversed(path.split("/")):
        splits = {_SPLIT_WORDS[word] for word in _words(name) if word in _SPLIT_WORDS}
        if splits:
            return splits.pop() if len(splits) == 1 else None
    return None


def words_without_splits(name: str) -> list[str]:
    return [word for word in _words(name) if word not in _SPLIT_WORDS]


def subject_of(folder: str) -> set[str]:
    """The words that are left: those that parallel folders of images and masks have in common."""
    return {word for name in folder.split("/") for word in words_without_splits(name) if not _role(word)}
