import numpy as np
import pytest
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam

from maskline.modules.data.records import RecordMaker
from maskline.modules.exports.card import Card, Normalisation
from maskline.modules.exports.saved_model import prepare
from maskline.modules.preprocessing.geometry import Geometry
from maskline.modules.preprocessing.transform import preprocessing_fn
from tests.samples import in_values, photo, record_of, save, shapes, survey_of

KINDS = {
    "jpeg": ("jpg", lambda key, size: photo(key, size)),
    "faint 16-bit": ("tif", lambda key, size: photo(key, size, 6).astype(np.uint16) // 16 + 60000),
}


GEOMETRIES = [Geometry(height=24, width=32), Geometry(mode="tiles", height=96, width=96, scale=0.3, overlap=32)]


@pytest.mark.parametrize(("kind", "geometry"), list(zip(KINDS, GEOMETRIES, strict=True)))
def test_the_served_model_prepares_images_as_transform_does(tmp_path, kind, geometry):
    import apache_beam as beam

    suffix, make = KINDS[kind]
    for index in range(6):
        size = (59 + index % 3, 70)
        save(tmp_path / f"data/images/{index}.{suffix}", make(index, size))
        save(tmp_path / f"data/masks/{index}.png", in_values(shapes(index, 2, size), (0, 200)))
    survey = survey_of(tmp_path / "data")
    data, encoder = survey.require_sound(), RecordMaker.of(survey)
    records = [record_of(survey, sample) for sample in survey.samples]
    types = {bytes: tf.string, int: tf.int64, float: tf.float32}
    spec = {name: tf.io.FixedLenFeature([len(values)], types[type(values[0])]) for name, values in records[0].items()}
    settings = {
        "form": [24, 32] if geometry.mode == "resize" else geometry.scale,
        "channels": data.channels,
        "dtype": data.dtype,
        "mask_planes": 1,
    }

    with (
        beam.Pipeline("apache_beam.runners.portability.fn_api_runner.FnApiRunner") as pipeline,
        tft_beam.Context(str(tmp_path / "scratch")),
    ):
        examples = pipeline | beam.Create([{name: record[name] for name in spec} for record in records])
        graph = (examples, tft.DatasetMetadata.from_feature_spec(spec)) | tft_beam.AnalyzeDataset(
            lambda inputs: preprocessing_fn(inputs, settings)
        )
        graph | tft_beam.WriteTransformFn(str(tmp_path / "graph"))
    batch = {name: tf.constant([record[name] for record in records], spec[name].dtype) for name in spec}
    outputs = tft.TFTransformOutput(str(tmp_path / "graph")).transform_raw_features(batch)

    stored = np.stack([tf.io.parse_tensor(image, data.dtype) for image in outputs["image"][:, 0]]).astype(float)
    mean, deviation = outputs["mean"][0].numpy(), outputs["deviation"][0].numpy()
    originals = [encoder.read(sample)[0].pixels.astype(float) for sample in survey.samples]
    true_mean = np.mean([image.mean((0, 1)) for image in originals], axis=0)
    true_variance = np.mean([((image - true_mean) ** 2).mean((0, 1)) for image in originals], axis=0)
    np.testing.assert_allclose(mean, true_mean, rtol=1e-6)
    np.testing.assert_allclose(deviation, true_variance**0.5, rtol=1e-4)
    assert set(np.unique(tf.io.parse_tensor(outputs["mask"][0, 0], tf.uint8))) == {0, 1}

    card = Card.describing(
        data,
        geometry=geometry,
        normalisation=Normalisation(mean=mean.tolist(), deviation=deviation.tolist()),
        fingerprint="",
    )
    for sample, expected in zip(survey.samples, stored, strict=True):
        prepared = prepare(tf.cast(encoder.read(sample)[0].pixels, tf.float32), card)
        np.testing.assert_allclose(prepared, (expected - mean) / deviation, atol=1e-5)
