"""Decides what kind of source a path is, and brings it to this machine."""

import hashlib
import os
import re
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from maskline.modules import events
from maskline.modules.cache import cached_data, require_checksum
from maskline.modules.config.data import Source
from maskline.modules.data.sources.archives import is_archive, unpack
from maskline.modules.data.sources.buckets import Mirror
from maskline.modules.data.sources.tree import TEXT_EXTENSIONS, extension, is_image, is_litter, role_of
from maskline.modules.environment import tensorflow_silenced
from maskline.modules.errors import InputError, one_line
from maskline.modules.events import Listener
from maskline.modules.files import file_digest, require_reachable
from maskline.modules.mounts import is_remote, mounted, why_unmounted

TFDS_PREFIX = "tfds:"
# Each name's archives, with their SHA-256.
CATALOG: dict[str, dict[str, str | None]] = {
    "oxford-pets": {
        "https://thor.robots.ox.ac.uk/~vgg/data/pets/images.tar.gz": (
            "67195c5e1c01f1ab5f9b6a5d22b8c27a580d896ece458917e61d459337fa318d"
        ),
        "https://thor.robots.ox.ac.uk/~vgg/data/pets/annotations.tar.gz": (
            "52425fb6de5c424942b7626b428656fcbd798db970a937df61750c0f1d358e91"
        ),
    },
}


def export_tfds(name: str, image_key: str | None, mask_key: str | None, listener: Listener) -> Path:
    try:
        with tensorflow_silenced():
            import tensorflow  # noqa: F401  (now, while it is silenced)
            import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(f"tfds:{name} needs TensorFlow Datasets.\nInstall Maskline with its `tfds` extra.") from error

    builder = _builder(tfds, name, listener)
    pictures = [key for key, feature in builder.info.features.items() if isinstance(feature, tfds.features.Image)]
    keys = []
    for setting, role, stated in (("images", "image", image_key), ("masks", "mask", mask_key)):
        fits = [key for key in pictures if (key == stated if stated else role_of(key) == role)]
        if len(fits) != 1:
            choices = "\n".join(f"For {key}, use --set data.{setting}={key}" for key in fits or pictures)
            raise InputError(f"tfds:{name} has {len(fits)} features that could be the {setting}.\n{choices}")
        keys += fits
    shards = [file_digest(path) for path in sorted(Path(builder.data_dir).iterdir()) if path.is_file()]
    return cached_data("tfds", repr((shards, keys)), partial(_write, tfds, builder, keys))


def _builder(tfds: Any, name: str, listener: Listener) -> Any:
    """Opens a data set. One that is already prepared is opened from its folder, since a look-up by name asks the
    network."""
    home = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    path, _, version = name.partition(":")
    prepared = list((home / path).glob(f"{version or '*.*.*'}/dataset_info.json"))
    prepared = [info.parent for info in prepared if info.parent.name.replace(".", "").isdigit()]
    if prepared:
        return tfds.builder_from_directory(max(prepared, key=lambda folder: [*map(int, folder.name.split("."))]))
    if path.partition("/")[0] not in tfds.list_builders(with_community_datasets=False):
        raise InputError(f"tfds:{name} is neither in TFDS's catalog nor prepared in {home}.\nCheck the name.")
    listener(events.note(f"Downloading and preparing tfds:{name} in {home}"))
    try:
        builder = tfds.builder(name, data_dir=home)
        builder.download_and_prepare()
    except Exception as error:  # TFDS raises many kinds, a plain AssertionError for a manual download among them
        raise InputError(f"tfds:{name} can't be prepared: {error}\nPrepare it with `tfds build {name}`.") from error
    return builder


def _write(tfds: Any, builder: Any, keys: list[str], folder: Path) -> None:
    undecoded = {key: tfds.decode.SkipDecoding() for key in keys}
    for split in builder.info.splits:
        for kind in ("images", "masks"):
            (folder / split / kind).mkdir(parents=True)
        for example in builder.as_dataset(split=split, decoders=undecoded).as_numpy_iterator():
            # Named by content, so that a pair keeps its split however the set is sharded.
            name = hashlib.sha256(example[keys[0]] + example[keys[1]]).hexdigest()[:16]
            for kind, key in zip(("images", "masks"), keys, strict=True):
                (folder / split / kind / f"{name}.png").write_bytes(example[key])
    names = getattr(builder.info.features[keys[1]], "names", None)
    if names:
        (folder / "classes.txt").write_text("\n".join(names), "utf-8")


def _is_url(path: str) -> bool:
    return bool(re.match(r"https?://", path, re.IGNORECASE))


def _is_local(path: str) -> bool:
    """Says whether the source is on this machine. A folder wins over a catalog entry of the same name."""
    elsewhere = _is_url(path) or is_remote(path) or path.startswith(TFDS_PREFIX) or path in CATALOG
    return os.path.exists(path) or not elsewhere


def source_name(source: Source) -> str:
    path = urlsplit(source.path).path if _is_url(source.path) else absolute(source).path.rstrip("/")
    return source.name or os.path.basename(path)


def absolute(source: Source) -> Source:
    """Gives the same source, for a process that runs in another folder."""
    if not _is_local(source.path):
        return source
    paths = {"path": os.path.abspath(os.path.expanduser(mounted(source.path)))}
    for key, given in (("images", source.images), ("masks", source.masks)):
        # A folder may be named from the current one; inside the source it is looked for first.
        if given and os.path.exists(given) and not os.path.exists(os.path.join(paths["path"], given)):
            paths[key] = os.path.abspath(given)
    return source.model_copy(update=paths)


def fetch(source: Source, listener: Listener) -> Path:
    """Brings a source to this machine, as a folder, or a file that lists pairs."""
    if _is_local(source.path):
        return _from_disk(source, listener)
    if is_remote(source.path):
        return _from_disk(source.model_copy(update={"path": str(_from_bucket(source.path, listener))}), listener)
    if source.path.startswith(TFDS_PREFIX):
        return export_tfds(source.path.removeprefix(TFDS_PREFIX), source.images, source.masks, listener)
    from maskline.modules.data.sources.downloads import download  # only now: urllib is slow to import

    urls = CATALOG.get(source.path) or {source.path: source.sha256}
    return unpack([download(url, checksum, listener) for url, checksum in urls.items()], listener)


def _from_bucket(address: str, listener: Listener) -> Path:
    place = Mirror(address, listener)
    if not (kind := place.kind()):
        raise InputError(f"{place} does not exist, or is empty.\nCheck the bucket's name and the path.")
    if kind == "file" and extension(address) not in TEXT_EXTENSIONS:
        return place.pull_file()
    # A file that lists pairs needs the folder that it lies in.
    (place.parent if kind == "file" else place).pull(lambda path: not is_litter(path.name))
    return place.local


def _from_disk(source: Source, listener: Listener) -> Path:
    if fault := why_unmounted(source.path):
        raise InputError(fault)
    path = Path(mounted(source.path)).expanduser()
    require_reachable(path)
    if not path.exists():
        raise InputError(
            f"{one_line(source.path)} does not exist.\nGive --data a folder of images and masks, an archive, "
            f"an http(s) URL, a bucket's address, {', '.join(CATALOG)} or {TFDS_PREFIX}NAME."
        )
    if source.sha256:
        if path.is_dir():
            raise InputError(f"{path} is a folder, which has no checksum.\nRemove its sha256 setting.")
        require_checksum(str(path), file_digest(path), source.sha256)
    if path.is_file():
        if is_image(path.name):
            raise InputError(f"{path} is one image.\nGive --data the folder that holds the images and masks.")
        return unpack([path], listener) if is_archive(path) else path
    # A folder of nothing but archives, such as images.tar.gz and annotations.tar.gz.
    with os.scandir(path) as listing:
        inside = sorted(entry.path for entry in listing if not is_litter(entry.name))
    if inside and all(is_archive(Path(file)) for file in inside):
        return unpack([Path(file) for file in inside], listener)
    return path
