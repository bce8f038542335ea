"""TensorFlow Model Garden's TFRecords. They are unpacked into the cache, and then read as any files are."""

import gzip
import hashlib
import os
import zlib
from functools import partial
from pathlib import Path

from maskline.modules.cache import cached_data
from maskline.modules.config.data import LayoutSettings
from maskline.modules.data.decoding.masks import MaskFile
from maskline.modules.data.layouts import Rank
from maskline.modules.data.pairing.pairs import ClassTable, Discovery, Pair, TableEntry
from maskline.modules.data.sources.tree import Tree, lies_in, split_of
from maskline.modules.environment import tensorflow_silenced
from maskline.modules.errors import InputError
from maskline.modules.files import file_digest

NAME = "tfrecords"
RANK = Rank.GENERAL

_IMAGE, _MASK = "image/encoded", "image/segmentation/class/encoded"
_TABLE = ClassTable("Model Garden's format", (TableEntry("255", 255, ignored=True),))


def discover(tree: Tree, settings: LayoutSettings) -> Discovery | None:
    files = tree.matching(r"[^/]+\.(tfrecords?|record|tfrec)([-.][^/]*)?|[^/.]+-\d{5}-of-\d{5}(\.gz)?")
    files = [file for file in files if not settings.masks or lies_in(file, settings.masks)]
    if not files:
        return None
    found = Discovery([], _TABLE, listing=True)
    for file in files:
        path = Path(tree.path(file))
        found.used[tree.path(file)] = "records"
        folder = cached_data("records", file_digest(path) + path.name, partial(_unpack, path))
        for number in range(len(os.listdir(folder)) // 3):
            record = folder / _record_name(path, number)
            name = record.with_suffix(".name").read_text("utf-8", "replace")
            mask = MaskFile(str(record.with_suffix(".mask")))
            found.pairs.append(Pair(name, str(record.with_suffix(".image")), mask, split_of(file)))
    return found


def _record_name(path: Path, number: int) -> str:
    """Problems name the unpacked file, so its name says where it came from."""
    return f"{path.name.replace('.', '-')}-record-{number}"


def _unpack(path: Path, folder: Path) -> None:
    with tensorflow_silenced():
        import tensorflow as tf
        from google.protobuf.message import DecodeError

        with path.open("rb") as file:
            compression = "GZIP" if file.read(3) == b"\x1f\x8b\x08" else ""
        try:
            with gzip.open(path) if compression else path.open("rb") as stream:
                unread = stream.seek(0, os.SEEK_END)
            for number, record in enumerate(tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator()):
                unread -= len(record) + 16  # its length, and two checksums
                features = tf.train.Example.FromString(record).features.feature
                image, mask, name = (
                    b"".join(features[key].bytes_list.value) for key in (_IMAGE, _MASK, "image/filename")
                )
                if not image or not mask:
                    raise InputError(
                        f"Record {number} of {path} lacks {_MASK if image else _IMAGE}.\n"
                        "Write the records with both keys, as Model Garden's converters do."
                    )
                # Without a name the content decides the split, since positions change when shards do.
                name = name or hashlib.sha256(image).hexdigest()[:16].encode()
                for suffix, content in (("image", image), ("mask", mask), ("name", name)):
                    (folder / f"{_record_name(path, number)}.{suffix}").write_bytes(content)
            if unread:  # TensorFlow takes some files that are cut short for whole ones
                raise EOFError
        except (tf.errors.OpError, DecodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is damaged, or is not a TFRecord file.\nWrite it again.") from error
