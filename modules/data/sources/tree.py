"""A source folder's files, listed once without litter, and what the names of its folders say."""

import fnmatch
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from maskline.modules.config.data import Split
from maskline.modules.data.decoding.rasters import EXTENSIONS, how_to_convert
from maskline.modules.data.limits import MAX_FOLDER_DEPTH
from maskline.modules.errors import InputError
from maskline.modules.text_files import mentions

_LEAST_KEPT = 60  # letters of a long name, which Django cuts short and ends with seven random ones
_SHORTENED = re.compile(rf"(.{{{_LEAST_KEPT},}})_[a-z0-9]{{7}}\.\w+")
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

_GOOD_WORDS = re.compile(r"(good|ok|okay|defect free|no defects?|non defective)( parts)?")
_BAD_WORDS = re.compile(r"(bad|ng|nok|not ok|not good|defects?|defective|rejects?)( parts)?")

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin"}
TEXT_EXTENSIONS = ("txt", "csv", "tsv", "json", "geojson", "yaml", "yml", "xml", "names", "lst")
PAPERWORK = re.compile(r"(readme|licen[cs]e|citation|changelog).*", re.IGNORECASE)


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
    """Says whether a folder is for images or masks. The deepest name that says anything decides; `mask_images` is for
    masks."""
    for name in reversed(folder.split("/")):
        roles = {_role(word) for word in _words(name)} - {None}
        if roles:
            return "mask" if "mask" in roles else "image"
    return None


def quality_of(folder: str) -> Literal["good", "bad"] | None:
    """Says whether a folder is for good parts or for defective ones. The deepest name that says anything decides."""
    for name in reversed(folder.split("/")):
        words = " ".join(word for word in _words(name) if word.isalpha() and not (word in _SPLIT_WORDS or _role(word)))
        if _GOOD_WORDS.fullmatch(words):
            return "good"
        if _BAD_WORDS.fullmatch(words):
            return "bad"
    return None


def split_of(path: str) -> Split | None:
    """Finds a folder's split. The deepest name that has a word for just one split decides."""
    for name in reversed(path.split("/")):
        splits = {_SPLIT_WORDS[word] for word in _words(name) if word in _SPLIT_WORDS}
        if splits:
            return splits.pop() if len(splits) == 1 else None
    return None


def words_without_splits(name: str) -> list[str]:
    return [word for word in _words(name) if word not in _SPLIT_WORDS]


def subject_of(folder: str) -> set[str]:
    """Gives the words that are left: those that parallel folders of images and masks have in common."""
    return {word for name in folder.split("/") for word in words_without_splits(name) if not _role(word)}


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def is_workdir(names: Iterable[str]) -> bool:
    """Says whether a folder is a workdir, by what it holds."""
    return {"format.json", "runs"} <= set(names)


def list_files(root: Path, names_per_folder: int = 1, skipped: list[str] | None = None) -> tuple[list[str], bool]:
    """Gives the files' sorted paths, and whether a folder was passed over because it had been listed that often.

    Links are followed last, so a folder is listed under its own name before any link's. The litter's paths are added to
    `skipped`; those of folders end in a slash.
    """
    files: list[str] = []
    skipped = [] if skipped is None else skipped
    visits, passed_over = Counter[str](), False
    # Each folder's path, with the real paths of the folders on the way to it.
    waiting: deque[tuple[str, tuple[str, ...]]] = deque([("", (os.path.realpath(root),))])
    while waiting:
        folder, way = waiting.popleft()
        visits[way[-1]] += 1
        if visits[way[-1]] > names_per_folder:
            passed_over = True
            continue
        here = os.path.join(root, folder)
        if len(way) > MAX_FOLDER_DEPTH + 1:
            raise InputError(
                f"{here} lies too deep: past the limit of {MAX_FOLDER_DEPTH} folders inside each other.\n"
                "Move the files into a folder nearer the top."
            )
        entries = _entries(here)
        if folder and is_workdir(entry.name for entry in entries):
            skipped.append(folder)  # a workdir of ours, kept inside the data
            continue
        for entry in entries:
            if is_litter(entry.name):
                skipped.append(folder + entry.name + "/" * entry.is_dir(follow_symlinks=False))
            elif entry.is_dir(follow_symlinks=False):
                waiting.appendleft((f"{folder}{entry.name}/", (*way, os.path.join(way[-1], entry.name))))
            elif entry.is_symlink() and os.path.isdir(entry):
                target = os.path.realpath(entry)
                if not any(Path(passed).is_relative_to(target) for passed in way):  # a link back up is a loop
                    waiting.append((f"{folder}{entry.name}/", (*way, target)))
            elif entry.is_symlink() or entry.is_file():  # a broken link is reported when it is read
                files.append(folder + entry.name)
    return sorted(files), passed_over


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            return sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"The folder {folder} can't be opened: {error.strerror}.\nCheck its permissions.") from error


def fold(text: str) -> str:
    """Makes names equal that differ only in letter case, or in how an accent is stored."""
    return unicodedata.normalize("NFC", text).casefold()


def spelled(name: str) -> str:
    """Makes names equal that differ only as `fold` allows, or in the escapes of a URL."""
    return fold(unquote(name)).replace("+", " ")


def extension(path: str) -> str:
    name, _, ending = path.rpartition("/")[2].rpartition(".")  # splitext takes four times as long
    if ending.lower() == "gz" and name.lower().endswith(".nii"):
        return "nii.gz"
    return ending.lower() if name.strip(".") else ""


def stem(path: str) -> str:
    name, ending = path.rpartition("/")[2], extension(path)
    return name[: -len(ending) - 1] if ending else name


def is_image(path: str) -> bool:
    return extension(path) in EXTENSIONS


def lies_in(path: str, wanted: str) -> bool:
    """Says whether `wanted`, a path that may hold `*`, is any run of this path's parts."""
    pattern = fold(wanted.replace("\\", "/")).strip("/").removeprefix("./").replace("[", "[[]")
    return path == "" if pattern == "." else fnmatch.fnmatchcase(f"/{fold(path)}/", f"*/{pattern}/*")


class Tree:
    """Paths are relative to the root, with forward slashes. A folder that links reach again is listed only once."""

    def __init__(self, root: Path, files: list[str] | None = None) -> None:
        self.root = root
        self.repeats = False  # whether links reach any folder again
        if files is None:
            files, self.repeats = list_files(root)
        self.files = files
        self._by_ending: dict[tuple[str, str | None, str | None], list[str]] = {}

    def unwrapped(self) -> "Tree":
        """Goes down through folders that hold nothing but one other, as archives often do."""
        tops = {file.partition("/")[:2] for file in self.files if "/" in file or not PAPERWORK.match(file)}
        if len(tops) != 1 or not (top := tops.pop())[1]:
            return self
        prefix = "".join(top)
        inner = [file.removeprefix(prefix) for file in self.files if file.startswith(prefix)]
        return Tree(self.root / top[0], inner).unwrapped()

    def without(self, patterns: Iterable[str]) -> "Tree":
        return Tree(self.root, [file for file in self.files if not any(lies_in(file, text) for text in patterns)])

    def path(self, file: str) -> str:
        return os.path.join(self.root, file)

    @cached_property
    def images(self) -> dict[str, list[str]]:
        """Image files, masks among them, by folder."""
        folders = defaultdict(list)
        for file in filter(is_image, self.files):
            folders[posixpath.dirname(file)].append(file)
        return dict(folders)

    def images_in(self, folder: str) -> list[str]:
        """Lists the images in that folder or below it."""
        inside = [name for name in self.images if not folder or f"{name}/".startswith(f"{folder}/")]
        return [file for name in inside for file in self.images[name]]

    def matching(self, pattern: str) -> list[str]:
        """Lists the files whose path ends in this regular expression, in any letter case."""
        ending = re.compile(f"(?:^|/)(?:{pattern})$", re.IGNORECASE)
        return [file for file in self.files if ending.search(file)]

    def mentioning(self, files: list[str], *words: str) -> list[str]:
        """Lists the files that hold all these words: a quick look at what kind of file each is."""
        return [file for file in files if mentions(Path(self.path(file)), *words)]

    def named_by(self, setting: str | None, extensions: tuple[str, ...]) -> list[str]:
        """Gives the files of those kinds that a setting names, or that lie in the folder that it names."""
        files = sorted(file for kind in extensions for file in self._by_extension.get(kind, ()) if setting)
        return [file for file in files if lies_in(file, setting or "")]

    @cached_property
    def _by_extension(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file in self.files:
            files[extension(file)].append(file)
        return dict(files)

    def with_ending(self, name: str) -> str:
        """Adds the file's ending, for lists that name images without one."""
        return name if is_image(name) else name + self._endings.get(fold(posixpath.basename(name)), "")

    @cached_property
    def _endings(self) -> dict[str, str]:
        return {fold(stem(image)): posixpath.basename(image)[len(stem(image)) :] for image in self.images_in("")}

    def unread_twin(self, file: str) -> str:
        """Gives a sentence about a file of the same name whose format is not read, if there is one."""
        twin = self._unread.get(fold(stem(file)))
        finding = how_to_convert(twin or "") or "is in a format that Maskline doesn't read"
        return f" {twin} has its name, but {finding}." if twin else ""

    @cached_property
    def _unread(self) -> dict[str, str]:
        return {
            fold(stem(file)): file
            for file in self.files
            if not is_image(file) and extension(file) not in TEXT_EXTENSIONS
        }

    def name_of(self, path: str) -> str:
        return path.removeprefix(self.path(""))

    @cached_property
    def _by_path(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file in self.files:
            files[f"/{fold(file)}"].append(file)
        return dict(files)

    @cached_property
    def _by_tail(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file in self.files:
            for tail in _tails(f"/{fold(file)}"):
                files[tail].append(file)
        return dict(files)

    @cached_property
    def _by_real_folder(self) -> dict[str, str]:
        return {os.path.realpath(self.path(folder)): folder for folder in {*map(posixpath.dirname, self.files)}}

    def locate(self, written: str, folder: str = "", role: str | None = None, split: str | None = None) -> str | None:
        """Gives the full path of a file that a list in `folder` names, in any slashes and letter case.

        Lists also hold bare names, and paths from another machine. Those are taken if only one file fits.
        """
        written = written.strip().replace("\\", "/")
        relative = posixpath.normpath(posixpath.join(folder, written))
        fits = self._by_path.get(f"/{fold(relative)}", [])
        if relative in fits:
            return self.path(relative)
        if os.path.isfile(self.path(relative)):
            if relative.startswith(("/", "../")):
                return self.path(relative)
            inside, name = posixpath.split(relative)  # a link's name for a folder that is listed under another
            if not fits and (listed := self._by_real_folder.get(os.path.realpath(self.path(inside)))) is not None:
                return self.path(posixpath.join(listed, name))
        ending = "/" + fold(posixpath.normpath(written)).replace("../", "")
        fits = fits or self._by_path.get(ending) or self._ending_alike(ending, role, split)
        return self.path(fits[0]) if len(fits) == 1 else None

    def by_name(self, written: str, role: str | None = None, split: str | None = None) -> str | None:
        """Finds the only file of that name, for a path through folders that the data doesn't have."""
        folder, name = posixpath.split(fold(written.strip().replace("\\", "/")))
        if "/".join(folder.split("/")[-2:]) in self._folder_endings:
            return None  # the folder is here, so the file is missing
        fits = self._ending_alike(f"/{name}", role, split)
        return self.path(fits[0]) if len(fits) == 1 else None

    def by_spelling(self, written: str, role: str | None = None, split: str | None = None) -> str | None:
        """Finds the only file whose name a tool may have turned into this one."""
        name = posixpath.basename(written.strip().replace("\\", "/"))
        others = [
            file for file in self._by_spelling.get(spelled(name), ()) if fold(posixpath.basename(file)) != fold(name)
        ]
        if not others and (cut := _SHORTENED.fullmatch(spelled(name))):
            alike = {file: _as_uploaded(file) for file in self._by_start.get(cut[1][:_LEAST_KEPT], ())}
            others = [file for file, whole in alike.items() if whole.startswith(cut[1]) and len(whole) > len(name)]
        fits = _fitting(others, role, split)
        return self.path(fits[0]) if len(fits) == 1 else None

    @cached_property
    def _by_spelling(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file in self.files:
            for key in {spelled(posixpath.basename(file)), _as_uploaded(file)}:
                files[key].append(file)
        return dict(files)

    @cached_property
    def _by_start(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file in self.files:
            files[_as_uploaded(file)[:_LEAST_KEPT]].append(file)
        return dict(files)

    @cached_property
    def _folder_endings(self) -> set[str]:
        folders = {fold(posixpath.dirname(file)) for file in self.files}
        return {"/".join(folder.split("/")[-parts:]) for folder in folders for parts in (1, 2)}

    def _ending_alike(self, ending: str, role: str | None, split: str | None) -> list[str]:
        """Gives the files whose path ends in this one, or is the end of it. Kept, as every row may give one name."""
        if (ending, role, split) not in self._by_ending:
            shorter = (file for tail in _tails(ending) for file in self._by_path.get(tail, ()))
            self._by_ending[ending, role, split] = _fitting([*self._by_tail.get(ending, ()), *shorter], role, split)
        return self._by_ending[ending, role, split]


def _as_uploaded(file: str) -> str:
    """Gives the name under which Django, and so Label Studio, stores a file."""
    name = unicodedata.normalize("NFC", posixpath.basename(file))
    return spelled(re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_")))


def _tails(path: str) -> list[str]:
    """Gives the ends of a path: of /a/b/c, they are /b/c and /c."""
    return [path[slash.start() :] for slash in re.finditer("/", path)][1:]


def _fitting(files: list[str], role: str | None, split: str | None) -> list[str]:
    """Leaves out the files whose folders are named for another role or split."""
    files = [file for file in files if role_of(posixpath.dirname(file)) in (role, None)]
    return [file for file in files if not split or split_of(posixpath.dirname(file)) in (split, None)]
