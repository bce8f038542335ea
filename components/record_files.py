"""Writes a step's records, and lets runs share those of unchanged pairs, so that a workdir grows slowly.

TFX's executors write every record anew. Afterwards the records are regrouped into small files. A file of an earlier
run whose records are all still wanted becomes a hard link, so each artifact stays whole when `clean` removes another.
"""

import gzip
import os
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import apache_beam as beam
import tensorflow as tf
import xxhash
from apache_beam.io.filebasedsink import FileBasedSink

from maskline.modules.mounts import bucket_driver
from maskline.modules.training.input.records import record_writer

_MOST_RECORDS, _MOST_BYTES = 128, 2**23  # in a file, all of which one changed pair makes a run write again
_PREFIX = "shared-"


class _StoredRecordSink(FileBasedSink):
    def open(self, temp_path: str) -> tf.io.TFRecordWriter:
        return record_writer(temp_path)

    def write_encoded_record(self, writer: tf.io.TFRecordWriter, record: bytes) -> None:
        writer.write(record)


def write_records(prefix: str) -> beam.PTransform:
    return beam.io.Write(_StoredRecordSink(prefix, beam.coders.BytesCoder(), file_name_suffix=".gz"))


def share_records(artifact: str, copy_of: str | None = None, stated_once: Collection[str] = ()) -> None:
    """Does nothing in a bucket. `copy_of` is an artifact with the same records.

    The features `stated_once` are alike in all records, but differ between runs, so only the first record keeps them.
    """
    home = Path(artifact)
    if not home.is_dir() or bucket_driver(home):
        return
    earlier = [folder for folder in home.parent.iterdir() if folder != home and any(folder.glob(f"Split-*/{_PREFIX}*"))]
    source = Path(copy_of) if copy_of else max(earlier, key=lambda path: path.stat().st_mtime, default=home)
    for split in home.glob("Split-*"):
        _regroup(split, sorted((source / split.name).glob(f"{_PREFIX}*")), stated_once)


def _regroup(split: Path, candidates: list[Path], stated_once: Collection[str]) -> None:
    written, names = sorted(split.glob("*.gz")), (split / f"{_PREFIX}{number:06}.gz" for number in range(10**6))
    wanted, first = Counter[bytes](), None
    for record in _read(written):
        wanted[digest := _digest(_without(stated_once, record))] += 1
        first = min(first or (digest, record), (digest, record))  # by digest, so that it seldom changes
    if first is None:
        return
    if stated_once:
        _write([first[1]], names)
        wanted[first[0]] -= 1
    for file in candidates:
        with suppress(tf.errors.OpError, OSError, EOFError, zlib.error):  # damage, or a disk with no hard links
            gzip.decompress(file.read_bytes())  # TensorFlow reads a file that is cut short without a word
            if (in_file := Counter(map(_digest, _read([file])))) <= wanted:
                os.link(file, next(names))
                wanted.subtract(in_file)

    def new_records() -> Iterator[bytes]:
        for record in (_without(stated_once, record) for record in _read(written)):
            if wanted[digest := _digest(record)]:
                wanted[digest] -= 1
                yield record

    _write(new_records() if wanted.total() else (), names)
    for file in written:
        file.unlink()


def _read(files: Iterable[Path]) -> Iterator[bytes]:
    for file in files:
        yield from tf.data.TFRecordDataset(str(file), "GZIP").as_numpy_iterator()


def _without(features: Collection[str], record: bytes) -> bytes:
    """Removes these features from a record. The same content always gives the same bytes."""
    example = tf.train.Example.FromString(record)
    for name in features:
        del example.features.feature[name]
    return example.SerializeToString(deterministic=True)


def _digest(record: bytes) -> bytes:
    return xxhash.xxh3_128_digest(record)


def _write(records: Iterable[bytes], names: Iterator[Path]) -> None:
    records = iter(records)
    for record in records:
        with record_writer(str(next(names))) as writer:
            writer.write(record)
            count, size = 1, len(record)
            while count < _MOST_RECORDS and size < _MOST_BYTES and (more := next(records, None)):
                writer.write(more)
                count, size = count + 1, size + len(more)
