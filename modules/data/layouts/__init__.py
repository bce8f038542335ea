"""One module for each way of laying data out. A new module here is found by itself.

It defines NAME, RANK and `discover(tree, settings)`, which returns None if the tree isn't in that layout.
"""

import pkgutil
from enum import IntEnum
from importlib import import_module
from typing import Protocol, cast

from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.pairing.pairs import Discovery
from maskline.modules.data.sources.tree import Tree


class Rank(IntEnum):
    """The first rank with a match decides. Two matches of one rank are a question for the user."""

    STATED = 0  # a file lists the pairs
    PUBLISHED = 1  # the folders of one tool or data set, which a general layout would also match
    MERGED = 2  # several masks for one image, which a general layout would take for rivals
    GENERAL = 3
    DRAWN = 4  # a labelling tool's own file. Masks that were made from it come first, and it is named in a warning.
    UNLABELLED = 5  # no masks at all


class Layout(Protocol):
    NAME: str
    RANK: Rank

    def discover(self, tree: Tree, settings: LayoutSettings) -> Discovery | None: ...


def all_layouts() -> dict[str, Layout]:
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {module.NAME: cast(Layout, module) for module in modules}
