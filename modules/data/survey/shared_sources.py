"""Shows workers on other machines the sources that were unpacked or downloaded into this machine's cache."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from maskline.modules.cache import cache_root
from maskline.modules.config.data import DataConfig
from maskline.modules.data.pairing.pairs import Pair
from maskline.modules.data.survey.discovery import FoundSource, discover, fetch_sources, read_sources
from maskline.modules.events import Listener
from maskline.modules.files import copy_folder

SOURCES_FOLDER = "sources"  # in the workdir


@contextmanager
def discovered_for_workers(config: DataConfig, shared: str | None, listener: Listener) -> Iterator[list[FoundSource]]:
    """With a `shared` folder, they are read from copies there, which last until the block ends."""
    if shared is None:
        yield discover(config, listener)
        return
    home, cache = Path(shared, secrets.token_hex(4)), cache_root()

    def copy_of(folder: Path) -> Path:
        if not folder.is_relative_to(cache):
            return folder
        if not (copy := home / folder.relative_to(cache)).exists():
            copy_folder(folder, copy)
        return copy

    def with_shared_image(pair: Pair) -> Pair:
        """An image that was inside its annotation file has a folder of its own in the cache."""
        image = Path(pair.image)
        is_embedded = image.is_relative_to(cache) and not image.is_relative_to(home)
        return replace(pair, image=str(copy_of(image.parent) / image.name)) if is_embedded else pair

    try:
        sources = read_sources([(own, copy_of(folder)) for own, folder in fetch_sources(config, listener)], config)
        for source in sources:
            source.found.pairs = list(map(with_shared_image, source.found.pairs))
        yield sources
    finally:
        shutil.rmtree(home, ignore_errors=True)
