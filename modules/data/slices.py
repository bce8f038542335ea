"""The parts of a data set that are scored by themselves, each named `key=value`."""

from collections.abc import Iterable

from maskline.modules.data.decoding.pair_facts import Facts
from maskline.modules.data.pairing.pairs import Pair

_MOST_VALUES = 100  # a column with more is an id or a time, and its slices would be single images


def slices_of(pair: Pair, facts: Facts) -> list[str]:
    longest = max(256, 1 << (max(facts.height, facts.width) - 1).bit_length())
    size = f"{longest // 2 + 1 if longest > 256 else 1}-{longest}"
    return [item.encode("utf-8", "backslashreplace").decode() for item in (*pair.slices, f"image_size={size}")]


def key_of(name: str) -> str:
    return name.partition("=")[0]


def telling_keys(slices: Iterable[list[str]]) -> tuple[str, ...]:
    """Those that divide these images into parts. Takes each image's slices."""
    by_image = list(slices)
    values: dict[str, dict[str, int]] = {}
    for name in (name for own in by_image for name in set(own)):
        counts = values.setdefault(key_of(name), {})
        counts[name] = counts.get(name, 0) + 1
    dividing = {key: counts for key, counts in values.items() if min(counts.values()) < len(by_image)}
    return tuple(sorted(key for key, counts in dividing.items() if len(counts) <= _MOST_VALUES))
