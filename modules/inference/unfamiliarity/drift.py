"""Warnings for a batch of images."""

from collections import Counter
from collections.abc import Iterable

from maskline.modules.inference.unfamiliarity.examination import Unfamiliarity
from maskline.modules.wording import counted

_BY_CHANCE, _LEAST_SHARE = 0.05, 0.15  # of the images that are unfamiliar
_WORDS = {"other content": "different in content", "another size": "of another size"}


def drift_warnings(results: Iterable[Unfamiliarity | None]) -> list[str]:
    """A few images in any batch are unfamiliar. This speaks only of more than chance would give."""
    images = [own for own in results if own]
    strange, expected = [own for own in images if own.is_unfamiliar], _BY_CHANCE * len(images)
    if len(strange) > max(expected + 2.5 * expected**0.5, _LEAST_SHARE * len(images)):
        ways = Counter(way for own in strange for way in own.ways).most_common()
        if len(images) == 1:
            how = " and ".join(_WORDS.get(way, way) for way, _ in ways)
            return [f"This image is unlike those that the model was trained on: it is {how}. Its mask may be wrong."]
        how = ", ".join(f"{count:,} {_verb(count)} {_WORDS.get(way, way)}" for way, count in ways)
        return [
            f"{len(strange):,} of {len(images):,} images are unlike those that the model was trained on: {how}. "
            "Their masks may be wrong, however sure the model is. Check the camera and the light. "
            "If these images are as they should be, label some of them and train again."
        ]
    if 2 * (resized := sum("another size" in own.ways for own in images)) > len(images):
        return [
            f"{counted(resized, 'image')} {_verb(resized)} of another size than those that the model was trained on. "
            "If things in them also look larger or smaller, the masks may be wrong."
        ]
    return []


def _verb(count: int) -> str:
    return "is" if count == 1 else "are"
