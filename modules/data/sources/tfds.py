"""Writes a TensorFlow Datasets set into the cache, as split folders of images and masks."""

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Any

from maskline.modules.cache import cached_data
from maskline.modules.data.sources.folder_names import role_of
from maskline.modules.digests import file_digest
from maskline.modules.environment import tensorflow_silenced
from maskline.modules.errors import InputError
from maskline.modules.events import Listener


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
    """A set that is already prepared is opened from its folder, since a look-up by name asks the network."""
    home = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    path, _, version = name.partition(":")
    prepared = list((home / path).glob(f"{version or '*.*.*'}/dataset_info.json"))
    prepared = [info.parent for info in prepared if info.parent.name.replace(".", "").isdigit()]
    if prepared:
        return tfds.builder_from_directory(max(prepared, key=lambda folder: [*map(int, folder.name.split("."))]))
    if path.partition("/")[0] not in tfds.list_builders(with_community_datasets=False):
        raise InputError(f"tfds:{name} is neither in TFDS's catalog nor prepared in {home}.\nCheck the name.")
    listener({"kind": "note", "text": f"Downloading and preparing tfds:{name} in {home}"})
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
