import pytest
import tensorflow as tf

from maskline.components.record_files import share_records

pytestmark = pytest.mark.integration


def written(home, number, names, mean):
    folder = home / str(number) / "Split-train"
    folder.mkdir(parents=True)
    with tf.io.TFRecordWriter(str(folder / "data.gz"), "GZIP") as writer:
        for name in names:
            example = tf.train.Example()
            example.features.feature["name"].int64_list.value.append(name)
            example.features.feature["mean"].float_list.value.append(mean)
            writer.write(example.SerializeToString())
    share_records(str(folder.parent), stated_once=["mean"])
    return folder


def read(files):
    records = tf.data.TFRecordDataset(sorted(map(str, files)), "GZIP").as_numpy_iterator()
    return [tf.train.Example.FromString(record).features.feature for record in records]


def test_only_files_with_a_change_are_written_again_and_a_damaged_one_is_not_shared(tmp_path):
    first, names = written(tmp_path, 1, [*range(1000), 7], 0.5), [*range(1, 1010), 7]
    damaged = sorted(first.iterdir())[3]
    damaged.write_bytes(damaged.read_bytes()[:-40])
    second = written(tmp_path, 2, names[::-1], 0.25)
    records = read(second.iterdir())
    assert sorted(record["name"].int64_list.value[0] for record in records) == sorted(names)
    assert [list(record["mean"].float_list.value) for record in records[:2]] == [[0.25], []]
    assert 250 < len(read(file for file in second.iterdir() if file.stat().st_nlink == 1)) < 400
