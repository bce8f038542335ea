"""Ultralytics' layout for mask files: data.yaml names their folder and their classes, and may map their values."""

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.layouts import Rank, folders
from maskline.modules.data.pairing.listed import in_format
from maskline.modules.data.pairing.pairs import DEFECTS, ClassTable, Discovery, TableEntry
from maskline.modules.data.pairing.ultralytics import DataYaml, apply_splits, find_yaml
from maskline.modules.data.sources.tree import Tree

NAME = "yolo-semantic"
RANK = Rank.PUBLISHED

_IGNORED = ("255", "ignore_label")


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    files = tree.named_by("*", ("yaml", "yml"))
    if not (settings.layout or any(tree.mentioning(files, key) for key in ("masks_dir", "label_mapping"))):
        return None
    found = Discovery([])
    if not (data := find_yaml(tree, settings, found)):
        return None
    masks = settings.masks or data.content.get("masks_dir")
    if not folders.read_folders(tree, settings.model_copy(update={"masks": masks and str(masks)}), found):
        return None
    with in_format(data.path, "Ultralytics' format", "In `label_mapping`, map each mask value to a number in `names`."):
        found.table = _table(data) if data.names else None
    apply_splits(tree, data, found)
    return found


def _table(data: DataYaml) -> ClassTable:
    names, mapping = (
        data.names,
        {int(value): target for value, target in (data.content.get("label_mapping") or {}).items()},
    )
    if len(names) == 1 and not mapping:
        return ClassTable(data.path, (DEFECTS.entries[0], TableEntry(min(names.values()), 255)), binary=True)
    ignored = [value for value, target in mapping.items() if target in _IGNORED]
    # A value that is not mapped stays as it is.
    classes = {index: index for index in names} | {
        value: int(target) for value, target in mapping.items() if target not in _IGNORED
    }
    kept = sorted((value not in mapping, index, value) for value, index in classes.items() if value not in ignored)
    entries = [TableEntry(names[index], value) for _, index, value in sorted(kept, key=lambda item: item[1])]
    return ClassTable(data.path, (*entries, *(TableEntry("ignore_label", value, ignored=True) for value in ignored)))
