"""The mask values of a whole set, added up from the tallies of its files."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from maskline.modules.data import codes
from maskline.modules.data.facts import BETWEEN, BORDER, COLOUR, FLAT, PIXELS, VALUE, Facts


@dataclass(slots=True)
class Count:
    files: int = 0
    pixels: int = 0
    flat: int = 0
    between: int = 0
    border: int = 0


@dataclass
class Census:
    by_index: bool  # whether palette masks are read by index, or by colour
    counts: dict[int, Count] = field(default_factory=lambda: defaultdict(Count))
    palette: dict[int, int] = field(default_factory=dict)  # index -> colour code
    lossy: int = 0

    @classmethod
    def of(cls, facts: Iterable[Facts], by_index: bool) -> "Census":
        census = cls(by_index)
        for item in facts:
            census.add(item)
        return census

    def add(self, facts: Facts) -> None:
        self.lossy += facts.lossy
        for row in facts.tally.tolist():
            count = self.counts[row[VALUE if self.by_index else COLOUR]]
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


def reads_by_index(facts: Iterable[Facts]) -> bool | None:
    """Colour palettes are read by index, and grey ones by value. None if the files disagree."""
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
    if not any(codes.is_colour(colour) for _, colour in uses):
        return False
    telling = [colour for _, colour in uses if colour not in shared_colours]
    consistent = len({index for index, _ in uses}) == len(uses) and len(set(telling)) == len(telling)
    return True if consistent else None
