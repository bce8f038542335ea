"""The mask values of a whole set, and which of them people drew, as against those that resizing or JPEG blended."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.pair_facts import BETWEEN, BORDER, COLOUR, FLAT, PIXELS, VALUE, Facts
from maskline.modules.data.problems import Question

_NOISE = 24  # of 255: values this near a commoner one are its compression noise
_MOST_TWINNED = 32  # among more classes, some two are always close


@dataclass(slots=True)
class Count:
    files: int = 0
    pixels: int = 0
    flat: int = 0
    between: int = 0
    border: int = 0


@dataclass
class ValueHistogram:
    by_index: bool  # whether palette masks are read by index, or by colour
    counts: dict[int, Count] = field(default_factory=lambda: defaultdict(Count))
    palette: dict[int, int] = field(default_factory=dict)  # index -> colour code
    lossy: int = 0
    pixels: int = 0  # with those of the rare values that a tally leaves out
    planes: int = 0
    nodata: set[int] = field(default_factory=set)  # codes that masks hold, and call nodata

    @classmethod
    def of(cls, facts: Iterable[Facts], by_index: bool) -> "ValueHistogram":
        histogram = cls(by_index)
        for item in facts:
            histogram.add(item)
        return histogram

    def add(self, facts: Facts) -> None:
        self.lossy += facts.lossy
        self.pixels += facts.height * facts.width - facts.missing if facts.mask_digest else 0
        self.planes = max(self.planes, facts.planes)
        for row in facts.tally.tolist():
            code = row[VALUE if self.by_index else COLOUR]
            if row[VALUE] == facts.nodata:
                self.nodata.add(code)
            count = self.counts[code]
            count.files += 1
            count.pixels += row[PIXELS]
            count.flat += row[FLAT]
            count.between += row[BETWEEN]
            count.border += row[BORDER]
            if facts.palette and self.by_index:
                self.palette.setdefault(row[VALUE], row[COLOUR])

    @property
    def found(self) -> list[int]:
        return sorted(self.counts)

    @property
    def coloured(self) -> bool:
        return any(codes.is_colour(code) for code in self.counts)


def reads_by_index(facts: Sequence[Facts]) -> bool | None:
    """Says whether palettes are read by index: colour ones are, and grey ones if values would merge. None if files
    differ."""
    uses: set[tuple[int, int]] = set()  # (index, colour)
    shared_colours: set[int] = set()  # those that one file gives to two indices
    for item in facts:
        indices, colours = item.tally[:, VALUE].tolist(), item.tally[:, COLOUR].tolist()
        if item.palette:
            uses.update(zip(indices, colours, strict=True))
            if len(set(colours)) < len(colours):
                shared_colours.update(colour for colour in colours if colours.count(colour) > 1)
        elif colours and codes.is_colour(max(colours)):
            return False  # beside RGB masks, only colours can be compared
    if not shared_colours and not any(codes.is_colour(colour) for _, colour in uses):
        return None if uses and _some_are_inverted(facts) else False
    telling = [colour for _, colour in uses if colour not in shared_colours]
    consistent = len({index for index, _ in uses}) == len(uses) and len(set(telling)) == len(telling)
    return True if consistent else None


def _some_are_inverted(facts: Sequence[Facts]) -> bool:
    """Says whether all masks store one number at their borders, but some palettes show it as black and others as
    white."""
    tallies = [item.tally for item in facts if len(item.tally) > 1]
    if not any((tally[:, VALUE] + tally[:, COLOUR] == 255).all() for tally in tallies):
        return False
    rims = [tally[tally[:, BORDER].argmax()] for tally in tallies]
    return len({rim[VALUE] for rim in rims}) == 1 < len({rim[COLOUR] for rim in rims})


def twin_values(facts: Sequence[Facts], drawn: list[int], histogram: ValueHistogram) -> tuple[int, int] | None:
    """Finds two values that look alike or are one level at two bit depths, and that no mask has together."""
    if len(drawn) > _MOST_TWINNED or histogram.palette:
        return None
    for first, second in itertools.combinations(drawn, 2):
        look_alike = (
            first > 2 * _NOISE and _distances([first], [second])[0, 0] <= 2 and (histogram.coloured or second <= 255)
        )
        if (look_alike or second == 257 * first) and not any({first, second} <= {*item.codes(False)} for item in facts):
            return first, second
    return None


def _is_solid(count: Count) -> bool:
    return count.flat >= max(4, 0.3 * count.pixels)


def has_blends(histogram: ValueHistogram) -> bool:
    """Blends are many values that form no areas, and that lie on slopes. Thin classes form none either."""
    found = histogram.found
    if histogram.lossy and len(found) > 2 and found[-1] > 2 * _NOISE:
        return True
    loose = [count for count in histogram.counts.values() if not _is_solid(count)]
    solid = len(found) - len(loose)
    loose_pixels = sum(count.pixels for count in loose)
    if found[-1:] <= [2 * _NOISE] or 2 * loose_pixels > sum(count.pixels for count in histogram.counts.values()):
        return False  # small indices leave no room for blends between them
    on_slopes = 2 * sum(count.between for count in loose) > loose_pixels
    if solid == 2 and on_slopes:  # a mask halved in size has as few as one blend
        return (
            (_is_solid(histogram.counts[found[0]]) and _is_solid(histogram.counts[found[-1]]))
            or histogram.coloured
            or len(loose) > 2
        )
    return len(loose) >= max(3, solid) and (len(loose) > 64 or on_slopes)


def solid_values(histogram: ValueHistogram) -> list[int]:
    return [code for code in histogram.found if _is_solid(histogram.counts[code])]


def is_painted(histogram: ValueHistogram) -> bool:
    """Says whether flat areas lie on a photograph: much of the rest is no blend of them."""
    solid = solid_values(histogram)
    if not solid or len(histogram.found) <= max(32, 2 * len(solid)):
        return False
    drawn = drawn_values(histogram)[:16]
    targets = np.array([codes.to_rgb(code) for code in drawn], float)
    if histogram.coloured:  # any grey lies between black and white, so there only its amount can tell
        steps = np.linspace(0, 1, 9)[:, None]
        targets = np.concatenate([one + steps * (other - one) for one, other in itertools.combinations(targets, 2)])
    tolerance = _NOISE if histogram.coloured or histogram.found[-1] <= 255 else _NOISE * 257
    explained = sum(
        count.pixels
        for code, count in histogram.counts.items()
        if _is_solid(count) or np.square(targets - codes.to_rgb(code)).mean(axis=1).min() <= tolerance**2
    )
    return explained < (0.95 if histogram.coloured else 0.6) * histogram.pixels


def doubt_about(histogram: ValueHistogram) -> Question | None:
    """Gives a doubt about files from which no rule could recover the classes."""
    if is_painted(histogram):
        return Question(
            f"The masks seem to be painted over photographs: {codes.show_some(solid_values(histogram))} "
            f"fill flat areas, but the rest has {len(histogram.found):,} values. "
            "If these files are not the masks, name the right folder with data.masks.",
            {
                "If what is not painted is the background": "data.other_values=background",
                "If it is not labelled": "data.other_values=ignore",
                "If the other values are only very soft edges": "data.blended_edges=nearest",
            },
        )
    found, counts = histogram.found, histogram.counts
    pixels = sum(count.pixels for count in counts.values())
    middling = sum(
        count.pixels for code, count in counts.items() if code > 2 * _NOISE and not 255 - 2 * _NOISE < code <= 255
    )
    if len(found) > 32 and 4 * sum(count.flat for count in counts.values()) < pixels < 3 * middling:
        return Question(
            f"These files may not be masks: they have {len(found):,} values and no flat areas, as photographs do. "
            "Name the folder of the real masks with data.masks.",
            {"If they are masks with very soft edges": "data.blended_edges=nearest"},
        )
    if histogram.lossy and len(found) > 2 and found[-1] <= 2 * _NOISE:
        return Question(
            "The masks were saved as JPEG or in another lossy format, which has changed their class numbers. "
            f"They now hold {codes.show_some(found)}. It is best to export them again, as PNG.",
            {"If you can't, and have listed the true values in data.classes": "data.blended_edges=nearest"},
        )
    return None


def drawn_values(histogram: ValueHistogram) -> list[int]:
    """Gives the values that blends lie between."""
    top = 255 if histogram.coloured or histogram.found[-1] <= 255 else 65535
    tolerance = _NOISE * top / 255
    usual = statistics.median(count.pixels for count in histogram.counts.values())
    drawn: list[int] = []
    for code, count in sorted(histogram.counts.items(), key=lambda item: -item[1].pixels):
        thin_line = count.pixels > max(50, 20 * usual) and count.between < 0.2 * count.pixels
        # Without loss, a nearby value that fills areas of its own was drawn so.
        certain = not histogram.lossy and count.flat > max(64, 0.6 * count.pixels)
        distance = _distances([code], drawn).min(initial=np.inf)
        if (_is_solid(count) or thin_line) and distance > (tolerance / 6 if certain else tolerance):
            drawn.append(code)
    if len(drawn) < 2:  # a soft foreground too thin to have a core
        drawn = drawn or [histogram.found[0]]
        farthest = histogram.found[int(_distances(histogram.found, drawn[:1]).argmax())]
        drawn.append(top if not histogram.coloured and farthest > top / 2 else farthest)
    if len(drawn) == 2 and _distances(sorted(drawn), [0, top]).diagonal().max() <= tolerance:
        return [0, top]
    return sorted(drawn)


def nearest(found: Sequence[int], targets: Sequence[int]) -> np.ndarray:
    """Gives, for each code, the position of the nearest target; the first of two that are as near."""
    starts = range(0, len(found), 4096)
    return np.concatenate([_distances(found[at : at + 4096], targets).argmin(axis=1) for at in starts])


def _distances(some: Sequence[int], others: Sequence[int]) -> np.ndarray:  # [some, others]
    first, second = (np.array([codes.to_rgb(c) for c in side], float).reshape(-1, 3) for side in (some, others))
    return np.sqrt(np.square(first[:, None] - second[None]).mean(axis=2))
