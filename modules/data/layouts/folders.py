"""Images in one folder and masks in another. It works out which folders belong together."""

import posixpath
from collections import Counter, defaultdict
from pathlib import Path

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import looks_like_mask
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.by_name import make_pair, pair_files, rules_for
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.problems import Problem, Question
from maskline.modules.data.sources.tree import Tree, lies_in, quality_of, role_of, split_of, subject_of

Keys = dict[str, set[str]]  # the pairing keys of each folder's files
Likeness = tuple[int, bool, bool, int]

NAME = "folders"
RANK = Rank.GENERAL


class FolderMatcher:
    def __init__(self, images: Keys, masks: Keys) -> None:
        self._images, self._masks = images, masks
        self._subjects = {folder: subject_of(folder) for folder in (*images, *masks)}
        self._splits = {folder: split_of(folder) for folder in self._subjects}
        self._by_key: dict[str, list[str]] = defaultdict(list)
        self._by_word: dict[str, list[str]] = defaultdict(list)
        for folder in sorted(images, key=lambda folder: len(self._subjects[folder])):  # fewest words first
            for key in images[folder]:
                self._by_key[key].append(folder)
            for word in self._subjects[folder]:
                self._by_word[word].append(folder)

    def partners(self) -> dict[str, list[str]]:
        """Finds, for each mask folder, the image folders that share file names with it and are named most like it."""
        partners = {}
        for mask, keys in self._masks.items():
            leaders = self._leaders(mask)
            # Any other folder that holds a name which these have taken would lose to them.
            taken = set[str]().union(*(keys & self._images[folder] for folder in self._choose(mask, leaders)))
            others = {folder for key in keys - taken for folder in self._by_key.get(key, ())}
            if chosen := self._choose(mask, leaders | others):
                partners[mask] = chosen
        return partners

    def _leaders(self, mask: str) -> set[str]:
        """Finds image folders that are surely named more like it than all the rest are, found by its rarest words.

        Without this, thousands of folders that each hold a 0.png would all be compared with each other.
        """
        keys, words = self._masks[mask], sorted(self._subjects[mask], key=lambda word: len(self._by_word[word]))
        holders = [self._by_key[key] for key in keys if key in self._by_key]
        fewest_words = min((len(self._subjects[folders[0]]) for folders in holders), default=0)
        seen: set[str] = set()
        for tried, word in enumerate(words, start=1):
            if len(self._by_word[word]) > sum(map(len, holders)):
                break
            seen.update(f for f in self._by_word[word] if self._fits(mask, f) and not keys.isdisjoint(self._images[f]))
            shared = len(words) - tried  # at most, with a folder that has not been seen
            best_unseen = shared - tried - max(0, fewest_words - shared)
            if leaders := {folder for folder in seen if self._likeness(mask, folder)[0] > best_unseen}:
                return leaders
        return set()

    def _choose(self, mask: str, folders: set[str]) -> list[str]:
        """Chooses a mask folder's partners. It may serve several image folders, if their files differ. Equals are all
        chosen."""
        ranks = defaultdict(list)
        for folder in folders:
            if self._fits(mask, folder):
                ranks[self._likeness(mask, folder)].append(folder)
        chosen: list[str] = []
        taken: set[str] = set()
        for place, likeness in enumerate(sorted(ranks, reverse=True), start=1):
            free = [folder for folder in ranks[likeness] if taken.isdisjoint(self._images[folder])]
            chosen += free
            if place < len(ranks):
                taken.update(*(self._images[folder] for folder in free))
        return chosen

    def _fits(self, mask: str, image: str) -> bool:
        return self._splits[mask] == self._splits[image] or None in (self._splits[mask], self._splits[image])

    def _likeness(self, mask: str, image: str) -> Likeness:
        mask_subjects, other = self._subjects[mask], self._subjects[image]
        return (
            len(mask_subjects & other) - len(mask_subjects ^ other),
            self._splits[mask] == self._splits[image],
            role_of(image) == "image",
            len(posixpath.commonpath([mask, image])),
        )


def linked_groups(partners: dict[str, list[str]]) -> list[tuple[list[str], list[str]]]:
    """Groups image folders and mask folders that are partners, directly or through others."""
    masks_of = defaultdict(list)
    for mask, folders in partners.items():
        for folder in folders:
            masks_of[folder].append(mask)
    groups, grouped = [], set[str]()
    for last in reversed(partners):
        images, masks, waiting = [], [], [last]
        while waiting:
            if (mask := waiting.pop()) not in grouped:
                grouped.add(mask)
                masks.append(mask)
                for folder in filter(masks_of.__contains__, partners[mask]):
                    images.append(folder)
                    waiting += masks_of.pop(folder)
        if masks:
            groups.append((sorted(images), sorted(masks)))
    return groups[::-1]


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    return read_folders(tree, settings, Discovery([]))


def read_folders(tree: Tree, settings: LayoutSettings, found: Discovery) -> Discovery | None:
    image_key, mask_key = rules_for(settings)[-1]
    roles = {folder: _role(tree, folder, settings) for folder in tree.images}
    images: Keys = {f: {*filter(None, map(image_key, tree.images[f]))} for f in roles if roles[f] == "image"}
    names = set() if settings.mask_pattern else set().union(*images.values())

    def key(mask: str) -> str | None:  # an image's own name may look marked, as in eye_L or mask_01
        return subject if (subject := image_key(mask)) in names else mask_key(mask)

    masks: Keys = {f: {*filter(None, map(key, tree.images[f]))} for f in roles if roles[f] == "mask"}
    partners = FolderMatcher(images, masks).partners()
    if not partners:
        return None

    clusters = linked_groups(partners)
    for image_folders, mask_folders in clusters:
        _ask_if_rivals(tree, mask_folders, masks, "masks")
        _ask_if_rivals(tree, image_folders, images, "images")
        files = [[file for f in folders for file in tree.images[f]] for folders in (image_folders, mask_folders)]
        pair_files(tree, files[0], files[1], settings, found)
    for image_folders, mask_folders in clusters[:3]:
        found.inferences.append(f"Images in {image_folders[0] or '.'}/ pair with masks in {mask_folders[0]}/.")

    paired = {folder for cluster in clusters for folders in cluster for folder in folders}
    paired_keys = set().union(*(images[folder] for folder in images.keys() & paired))
    parents = {posixpath.dirname(folder) for folder in images.keys() & paired} - {""}
    for folder in sorted(roles.keys() - paired):
        kin = posixpath.dirname(folder) in parents  # a sibling, as parts/good is of parts/cracked
        other_view = not kin and folder in images and images[folder] <= paired_keys
        if folder in images and not other_view and (kin or role_of(folder) == "image" or quality_of(folder) == "good"):
            found.unmasked += [make_pair(tree, image, None) for image in tree.images[folder]]
        elif roles[folder]:
            path = tree.path(folder)
            finding = f"{path} is left out: its {len(tree.images[folder])} image files pair with nothing."
            fix = "If they belong to the data, name the folders with data.images and data.masks."
            found.problems.append(Problem("folder not used", path, finding, fix, "warning"))
    return found


def _role(tree: Tree, folder: str, settings: LayoutSettings) -> str | None:
    if settings.masks and lies_in(folder, settings.masks):
        return "mask"
    if settings.images and lies_in(folder, settings.images) and (settings.masks or role_of(folder) != "mask"):
        return "image"
    role = role_of(folder)
    if role is None:  # a name such as `vessels` says nothing, so look inside
        role = "mask" if all(looks_like_mask(Path(tree.path(f))) for f in tree.images[folder][:3]) else "image"
    return None if (settings.masks if role == "mask" else settings.images) else role


def _ask_if_rivals(tree: Tree, folders: list[str], keys: Keys, setting: str) -> None:
    holders = Counter(key for folder in folders for key in keys[folder])
    rivals = [f for f in folders if 2 * sum(holders[key] > 1 for key in keys[f]) > len(keys[f])]
    if len(rivals) < 2:
        return
    # Without the part in common, the setting holds for every split.
    common = posixpath.commonpath(rivals)
    names = [posixpath.relpath(folder, common or ".") if folder != common else folder for folder in rivals]
    answers = {f"For {name}": f"data.{setting}={name}" for name in names}
    answers |= {"If each holds the masks of one class": "data.layout=class-masks"} if setting == "masks" else {}
    raise Question(f"In {tree.path(common)}, {' and '.join(names)} could each be the {setting}.", answers).error()
