"""Lists the files below a folder, in linear time however its folders are linked."""

import os
from collections import Counter, deque
from pathlib import Path

from maskline.modules.data.limits import MAX_FOLDER_DEPTH
from maskline.modules.errors import InputError

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin"}


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def list_files(root: Path, names_per_folder: int = 1) -> tuple[list[str], bool]:
    """The files' sorted paths, and whether a folder was passed over because it had been listed that often.

    Links are followed last, so a folder is listed under its own name before any link's.
    """
    files: list[str] = []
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
        if folder and {"format.json", "runs"} <= {entry.name for entry in entries}:
            continue  # a workdir of ours, kept inside the data
        for entry in (entry for entry in entries if not is_litter(entry.name)):
            if entry.is_dir(follow_symlinks=False):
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
