"""Writes TFRecords in the gzip container that TFX expects, without spending time on compression."""

import apache_beam as beam
import tensorflow as tf
from apache_beam.io.filebasedsink import FileBasedSink


class _StoredRecordSink(FileBasedSink):
    def open(self, temp_path: str) -> tf.io.TFRecordWriter:
        return tf.io.TFRecordWriter(temp_path, tf.io.TFRecordOptions("GZIP", compression_level=0))

    def write_encoded_record(self, writer: tf.io.TFRecordWriter, record: bytes) -> None:
        writer.write(record)


def write_records(prefix: str) -> beam.PTransform:
    return beam.io.Write(_StoredRecordSink(prefix, beam.coders.BytesCoder(), file_name_suffix=".gz"))
