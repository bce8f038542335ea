"""What a layout finds: pairs of image and annotation, and what the data says of its classes."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from maskline.modules.data.decoding.masks import Annotation
from maskline.modules.data.decoding.volumes import VolumeSlice
from maskline.modules.data.problems import SKIP_FIX, Decisions, Problem
from maskline.modules.data.sources.tree import quality_of

BACKGROUND_NAME = re.compile(r"_*(background|backgroud|bg)_*", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Pair:
    name: str  # the image's path inside its source; its split is hashed from this
    image: str
    mask: Annotation | None  # None: the whole image is background
    split: str | None = None  # in the data's own word
    group: str | None = None  # pairs of one group stay in one split
    slices: tuple[str, ...] = ()  # key=value
    more_channels: tuple[str, ...] = ()
    source: int = 0
    scene: str | None = None  # shared by near-duplicates and the rest of their groups; it is the first one's name
    in_volume: VolumeSlice | None = None  # where `image` is a stack

    @property
    def is_in_good_folder(self) -> bool:
        return quality_of(posixpath.dirname(self.name)) == "good"

    def unit(self, sources: int) -> str:
        """Names the pairs that count as one in an interval, since they are not independent."""
        return self.scene or self.group or self.file_name(sources)

    def spellings(self, sources: int) -> set[str]:
        """Gives the names by which a setting may mean this pair. A stack's name means each of its slices."""
        names = {self.name, self.in_volume.stack_name if self.in_volume else self.name}
        return names | {replace(self, name=name).file_name(sources) for name in names}

    def file_name(self, sources: int) -> str:
        """Names the pair for people. Among several sources, the name begins with that of its source."""
        return f"{self.slices[0].partition('=')[2]}/{self.name}" if sources > 1 else self.name


@dataclass(frozen=True, slots=True)
class TableEntry:
    name: str
    value: int | None = None
    colour: int | None = None  # a code
    ignored: bool = False


@dataclass(frozen=True, slots=True)
class ClassTable:
    """The classes that a data set names. Entries with one name are one class."""

    origin: str
    entries: tuple[TableEntry, ...]
    binary: bool = False  # whatever isn't 0 is the second class
    in_order: bool = False  # it gives no values, so the entries have those of their positions
    lines: tuple[str, ...] = ()  # of a file with no header, each of which may be a name as it stands
    shapes: bool = False  # the masks are drawn from shapes, and 0 is what none covers
    copies: tuple[str, ...] = ()  # other files that list the same classes
    by_layout: bool = False  # no file states it: it is what data in such folders usually has
    header: str = ""  # a first line that was taken for one, and may be a name
    maybe_objects: bool = False  # the values come from file names, and may number objects


DEFECTS = ClassTable("the layout", (TableEntry("background", 0), TableEntry("defect", 255)), binary=True)


@dataclass
class Discovery(Decisions):
    pairs: list[Pair]
    table: ClassTable | None = None
    unmasked: list[Pair] = field(default_factory=list)  # images for which no mask or shape was found
    unmasked_are_empty: bool = False  # the layout says that those have no foreground
    unlabelled: list[Pair] = field(default_factory=list)  # as unmasked, but never empty by the layout
    listing: bool = False  # data.masks, if given, named the file that lists the pairs
    problems: list[Problem] = field(default_factory=list)
    # For the ledger, by full path. It knows of the pairs' own files, and of those in problems.
    used: dict[str, str] = field(default_factory=dict)  # as what
    left_out: dict[str, str] = field(default_factory=dict)  # why
    unused_annotations: Counter[str] = field(default_factory=Counter)  # by reason

    def leave_out(self, pairs: list[Pair], reason: str) -> None:
        self.left_out |= dict.fromkeys((path for pair in pairs for path in (pair.image, *pair.more_channels)), reason)
        self.unused_annotations[reason] += sum(pair.mask.count() for pair in pairs if pair.mask)

    def require_masks(self, needs_one: Callable[[Pair], bool], reason: str) -> None:
        """Keeps a lost mask from turning a defective part into a good one."""
        for pair in filter(needs_one, self.unmasked):
            finding = f"{pair.image} has no mask, but {reason}."
            self.problems.append(Problem("image with no mask", pair.image, finding, f"Add the mask, {SKIP_FIX}"))
        self.unmasked = [pair for pair in self.unmasked if not needs_one(pair)]
