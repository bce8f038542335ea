"""What is common to the layouts in which one file lists many images and their shapes."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import Annotation, RawMask
from maskline.modules.data.decoding.polygons import Outlines, Runs, painted, smaller_on_top
from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.data.limits import MAX_CLASSES
from maskline.modules.data.pairing.by_name import make_pair
from maskline.modules.data.pairing.pairs import BACKGROUND_NAME, ClassTable, Discovery, Pair, TableEntry
from maskline.modules.data.pairing.tables import heading
from maskline.modules.data.problems import SKIP_FIX, Authority, Claim, Decisions, Problem, Question, set_problem
from maskline.modules.data.sources.tree import Tree, fold, split_of
from maskline.modules.errors import InputError, suggestion
from maskline.modules.wording import counted

_USUAL = ("classification", "classname", "class", "label", "category", "classid", "categoryid", "labelid")
_ONE_CLASS, _NO_CLASS = "foreground", "unclassified"

Shape = tuple[str, Any]  # its label, and what the format says of its outline
_HAS_OTHER_SHAPES = "the image has a shape that is no outline"
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)


def labels_of(shapes: Sequence[dict[str, Any]], settings: LayoutSettings, origin: str, found: Decisions) -> list[str]:
    """Takes each shape's properties."""
    values: dict[str, set[str]] = defaultdict(set)
    for properties in shapes:
        for key, value in properties.items():
            values[key].add(_as_name(value))
    values = {key: seen - {""} for key, seen in values.items() if seen != {""}}
    field = found.settle(_by_setting(values, settings, origin), *_by_data(values, len(shapes)))
    return [(_as_name(properties.get(field)) or _NO_CLASS) if field else _ONE_CLASS for properties in shapes]


def _by_setting(values: dict[str, set[str]], settings: LayoutSettings, origin: str) -> Claim[str]:
    if (typed := settings.class_field) is None:
        return Claim(Authority.SETTING, None)
    fields = {"none": ""} | {key.casefold(): key for key in values}
    if typed.casefold() not in fields:
        raise InputError(
            f"data.class_field is {typed}, but no shape in {origin} has that property.\n"
            + suggestion(typed, [*values, "none"])
        )
    return Claim(Authority.SETTING, typed if typed in values else fields[typed.casefold()])


def _by_data(values: dict[str, set[str]], shapes: int) -> list[Claim[str]]:
    def claim(authority: Authority, field: str | None) -> Claim[str]:
        shown = f"Each shape's class is its property {field}. To choose another, set data.class_field."
        return Claim(authority, field, shown)

    # Not those that differ in nearly every shape, such as an id or an area.
    dividing = [key for key, seen in values.items() if 1 < len(seen) <= min(MAX_CLASSES, max(2, shapes // 3))]
    dividing = [
        key for key in dividing if heading(key) not in ("id", "fid", "osmid", "objectid", "objecttype", "islocked")
    ]
    usual = next((key for name in _USUAL for key in values if heading(key) == name), None)
    only = next(iter(values)) if len(values) == 1 else None
    is_word = only and not any(name[0].isdigit() for name in values[only]) and len(values[only]) <= MAX_CLASSES
    answers = {f"If it is {key} ({', '.join(sorted(values[key])[:3])})": f"data.class_field={key}" for key in dividing}
    question = Question(
        "The shapes have properties that may be their classes.",
        answers | {"If all shapes are one class": "data.class_field=none"},
    )
    one_class = "All shapes are one class, as no property seems to name one. "
    return [
        claim(Authority.CONVENTION, usual),
        claim(Authority.GUESS, only if is_word or dividing == [only] else None),
        Claim(Authority.GUESS, "", one_class + "If one does, set data.class_field.", question if dividing else None),
    ]


def _as_name(value: Any) -> str:
    if isinstance(value, dict):  # QuPath's classification, or VIA's check boxes
        ticked = [key for key, on in value.items() if on is True]
        return _as_name(value.get("name") or value.get("names") or ticked)
    if isinstance(value, list):
        return ": ".join(map(_as_name, value))
    return (
        "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    )


@dataclass(frozen=True, slots=True)
class Shapes(Annotation):
    """One image's shapes. A format's subclass says how one is drawn."""

    in_order: ClassVar[bool] = True  # later shapes lie on top; otherwise smaller ones do
    empty_is_stated: ClassVar[bool] = False  # the format tells an image with no objects from an unfinished one
    may_hold_several: ClassVar[bool] = False  # a shape is often all of a class, and not one object
    path: str
    image: str
    size: tuple[Any, Any]  # height and width, as the file states them
    shapes: str  # JSON: as objects, a large set's polygons take ten times the memory
    number: int
    values: dict[str, int]  # by label; shared by the pairs, and filled once every label is known

    def measure(self, shape: Any, outlines: Outlines) -> Callable[[], Runs]:
        """Checks the shape against the limits, and gives the function that draws it."""
        raise NotImplementedError

    def count(self) -> int:
        return self.number

    def read(self, height: int, width: int) -> RawMask:
        try:
            require_size(self.size, height, width)
            outlines = Outlines(height, width)
            shapes = [(self.values[label], self.measure(shape, outlines)) for label, shape in json.loads(self.shapes)]
            regions = ((value, draw()) for value, draw in shapes)
            return painted(regions if self.in_order else smaller_on_top(regions), height, width, self.may_hold_several)
        except UnreadableError as error:
            raise UnreadableError(f"{error} (in the annotations for {self.image})") from error
        except _MALFORMED as error:
            raise UnreadableError(f"has a shape for {self.image} that can't be drawn: {_cause(error)}") from error


def require_size(stated: tuple[Any, Any], height: int, width: int) -> None:
    if not all(stated) or (size := tuple(map(float, stated))) == (height, width):
        return
    finding = f"gives the size {stated[1]}x{stated[0]}, but the image is {width}x{height}"
    if size == (width, height):
        finding += (
            ". The usual cause is an EXIF tag that turns the photo. If the shapes were drawn on the upright photo, "
            "swap the stated width and height; if not, remove the photo's EXIF tag"
        )
    raise UnreadableError(finding)


def _cause(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


@contextmanager
def in_format(path: str, name: str, fix: str = "Export it again.") -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise InputError(f"{path} is not in {name}: {_cause(error)}.\n{fix}") from error


class Locator:
    """Finds the files that a list names. A path from another machine is known by its file's name, if that is unique."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._by_name = tree, dict[str, str]()
        self._spellings: dict[str, set[str]] = defaultdict(set)

    def find(self, written: str, folder: str, role: str, split: str | None = None) -> str | None:
        path = self._tree.locate(written, folder, role, split)
        if path is None and (
            path := self._tree.by_name(written, role, split) or self._tree.by_spelling(written, role, split)
        ):
            self._by_name[path] = written
        if path:
            self._spellings[path].add(written)
        return path

    def report(self, found: Discovery) -> None:
        for path in self._by_name:
            if len(self._spellings[path]) > 1:
                finding = f"{' and '.join(sorted(self._spellings[path]))} are both listed, but only {path} is here."
                found.problems.append(set_problem("listed but missing", path, finding, "Add the missing file."))
        for path, written in list(self._by_name.items())[:1]:
            found.inferences.append(
                f"Found by name alone, as the listed paths are not here: {counted(len(self._by_name), 'file')}. "
                f"For example, {written} is taken to be {path}."
            )


class Listing:
    """Gathers the images of annotation files, each with its shapes."""

    def __init__(self, tree: Tree, settings: LayoutSettings, kind: type[Shapes]) -> None:
        self.found = Discovery([], listing=bool(settings.masks))
        self.values: dict[str, int] = {}
        self._tree, self._settings, self._kind, self._locator = tree, settings, kind, Locator(tree)
        self._files: dict[str, str] = {}  # by image
        self._labels: Counter[str] = Counter()
        self._no_area: dict[str, Counter[str]] = defaultdict(Counter)  # by file
        self._can_skip = True

    def locate(self, file: str, *spellings: str, split: str | None = None, shapes: int = 0) -> str | None:
        """Gives the image that a file lists. If it is missing, that is noted as a problem."""
        folder, path = self._settings.images or posixpath.dirname(file), self._tree.path(file)
        self.found.used[path] = "annotations"
        places = (self._locator.find(written, folder, "image", split or split_of(file)) for written in spellings)
        if image := next(filter(None, places), None):
            return image
        finding = f"{path} lists {spellings[0]}, which can't be found, or fits more than one file."
        missing = self._tree.path(spellings[0])
        self.found.problems.append(Problem("listed but missing", missing, finding, f"Add it, {SKIP_FIX}"))
        self.found.unused_annotations["the image is missing"] += shapes
        return None

    def pair_of(self, file: str, image: str, split: str | None = None) -> Pair:
        """Makes a pair with no mask yet. Its split is the stated one, or that of the annotation file or of its
        folders."""
        pair = make_pair(self._tree, self._tree.name_of(image), None)
        return replace(pair, image=image, split=split or split_of(file) or pair.split)

    def add(
        self,
        file: str,
        image: str,
        shapes: Sequence[Shape] | None,
        size: tuple[Any, Any] = (None, None),
        split: str | None = None,
        no_area: Sequence[str] = (),
    ) -> None:
        """Adds an image's shapes, which are None if nobody has labelled it. `no_area` has the kinds of its other
        shapes."""
        if image in self._files:
            rivals = dict.fromkeys((self._files[image], file))
            finding = f"{image} is listed twice, in {' and in '.join(rivals)}."
            question = Question(finding, {f"For {rival}": f"data.masks={rival}" for rival in rivals})
            raise question.error() if len(rivals) > 1 else InputError(f"{finding}\nList each image once.")
        self._files[image], path, name = file, self._tree.path(file), self._tree.name_of(image)
        self.found.used[path] = "annotations"
        self._no_area[path].update(no_area)
        pair = self.pair_of(file, image, split)
        if no_area and self._settings.other_shapes == "skip":
            self.found.left_out[image] = _HAS_OTHER_SHAPES
            self.found.unused_annotations[_HAS_OTHER_SHAPES] += len(shapes or ())
            return
        if shapes is None or (no_area and not shapes):  # a point on a defect doesn't make the image clean
            self.found.unlabelled.append(pair)
            return
        self._labels.update(label for label, _ in shapes)
        pair = replace(pair, mask=self._kind(path, name, size, json.dumps(shapes), len(shapes), self.values))
        (self.found.pairs if shapes or self._kind.empty_is_stated else self.found.unmasked).append(pair)

    def note_no_area(self, file: str, kinds: Sequence[str]) -> None:
        """Counts shapes that belong to no one image, so that no image can be left out for them."""
        self._no_area[self._tree.path(file)].update(kinds)
        self._can_skip = self._can_skip and not kinds

    def _settle_no_area(self) -> None:
        """Asks about lines and points. A crack that is drawn as a line would be learned as background."""
        kinds = sum(self._no_area.values(), Counter[str]())
        if not kinds:
            return
        self.found.unused_annotations.update({f"it is no outline ({kind})": count for kind, count in kinds.items()})
        path = next(path for path, in_file in self._no_area.items() if in_file)
        counts = ", ".join(f"{count:,} of the kind {kind}" for kind, count in kinds.items())
        answers = {"To leave out the images that have them": "data.other_shapes=skip"} if self._can_skip else {}
        question = Question(
            f"Some shapes, such as in {path}, do not enclose an object: {counts}. "
            "If they mark things to find, draw them again as polygons or with a brush.",
            answers | {"If they mark nothing to find": "data.other_shapes=drop"},
            "shape that is no outline",
        )
        given = self._settings.other_shapes
        shown = f"Left out: {'the images with ' * (given == 'skip')}shapes that enclose no object ({counts})."
        self.found.settle(
            Claim(Authority.SETTING, given if self._can_skip or given == "drop" else None, shown),
            Claim(Authority.GUESS, "drop", loss=question),
        )

    def finish(self, origin: str, declared: Iterable[str] = ()) -> Discovery:
        """Numbers the classes, if the format doesn't: in the declared order, and then by the alphabet."""
        found = self.found
        if found.table is None:
            found.table = self._number(origin, list(declared))
        self._locator.report(found)
        self._settle_no_area()
        pairs = (*found.pairs, *found.unlabelled)
        taken = {*self._files, *(path for pair in pairs for path in (pair.image, pair.mask and pair.mask.path))}
        taken |= found.left_out.keys()
        if unlisted := [path for path in map(self._tree.path, self._tree.images_in("")) if path not in taken]:
            found.left_out |= dict.fromkeys(unlisted, "it is in no annotation file")
            found.inferences.append(f"Left out: {counted(len(unlisted), 'image file')} in no annotation file.")
        return found

    def _number(self, origin: str, declared: list[str]) -> ClassTable:
        """Numbers the labels. One that was typed in another letter case is the declared one, or else the commonest."""
        usual = {fold(label): label for label in reversed([*declared, *dict(self._labels.most_common())])}
        strays = {label: usual[fold(label)] for label in self._labels if label not in (*declared, usual[fold(label)])}
        table = number_labels(
            origin, [*declared, *sorted(self._labels.keys() - strays.keys(), key=by_alphabet)], self.values
        )
        for stray, label in strays.items():
            self.values[stray] = self.values[label]
            self.found.problems.append(spelled_two_ways([label, stray], origin))
        return table


def spelled_two_ways(labels: list[str], place: str) -> Problem:
    finding = f"The labels {' and '.join(labels)} differ only in letter case or in how accents are stored."
    fix = "They are read as one class. If they are two, rename one."
    return Problem("label spelled two ways", place, finding, fix, "warning")


def by_alphabet(label: str) -> tuple[int, str, str]:
    """Gives a key for sorting by the alphabet, in which numbers go by their value."""
    return len(label) if label.isdigit() or not label else 10**9, fold(label), label


def number_labels(origin: str, labels: Iterable[str], values: dict[str, int]) -> ClassTable:
    """Fills `values`. Shapes labelled as background get their own, so that what no shape covers can be ignored."""
    names = list(dict.fromkeys(labels))
    are_numbers = all(re.fullmatch(r"[1-9]\d?", name, re.ASCII) for name in names)
    values.update({name: int(name) if are_numbers else value for value, name in enumerate(names, start=1)})
    entries = (TableEntry("background" if BACKGROUND_NAME.fullmatch(name) else name, values[name]) for name in values)
    return ClassTable(origin, (TableEntry("background", 0), *entries), shapes=True)
