"""Finds the folders of images that each folder of masks belongs to."""

import posixpath
from collections import defaultdict

from maskline.modules.data.sources.folder_names import role_of, split_of, subject_of

Keys = dict[str, set[str]]  # the pairing keys of each folder's files
Likeness = tuple[int, bool, bool, int]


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
        """For each mask folder, the image folders that share file names with it and are named most like it."""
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
        """Image folders that are surely named more like it than all the rest are, found by its rarest words.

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
        """One mask folder may serve several image folders, if their files differ. Equals are all chosen."""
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
        own, other = self._subjects[mask], self._subjects[image]
        return (
            len(own & other) - len(own ^ other),
            self._splits[mask] == self._splits[image],
            role_of(image) == "image",
            len(posixpath.commonpath([mask, image])),
        )


def linked_groups(partners: dict[str, list[str]]) -> list[tuple[list[str], list[str]]]:
    """Image folders and mask folders that are partners, directly or through others."""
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
