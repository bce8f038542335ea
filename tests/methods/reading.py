"""What reading gives: from files in a few formats to records, and through Transform's preprocessing."""

import json
from unittest import mock

import numpy as np
import tensorflow as tf
from PIL import Image

from maskline.modules.data.records import RecordMaker, decode_mask, decode_raw_image
from tests.methods.results import approximate, exact
from tests.samples import in_values, photo, record_of, save, shapes, survey_of, with_palette

COLOURS = [(0, 0, 0), (200, 30, 30), (30, 30, 200)]
TRIANGLE = [[4.3, 5.6], [30.2, 9.1], [12.7, 25.4]]
FACTS = ("height", "width", "channels", "needed_channels", "alpha", "dtype", "turned", "tally", "palette", "objects")
FEATURES = ("is_file", "height", "width", "name", "group", "source", "slices", "foreground_share", "ignored_share")


def colour_png(root, name):
    save(root / f"images/{name}.png", photo(name))
    mask = in_values(shapes(name, 3), (0, 1, 2))
    mask[0] = 255
    save(root / f"masks/{name}.png", mask)


def turned_grey_png_with_a_palette(root, name):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    save(root / f"images/{name}.png", photo(name, (40, 32), 1), exif=exif)
    save(root / f"masks/{name}.png", with_palette(shapes(name, 3), COLOURS))


def deep_tiff_with_colour_masks(root, name):
    pixels = photo(name, (140, 150), 5).astype(np.uint16) * 200
    save(root / f"images/{name}.tif", pixels, photometric="minisblack", planarconfig="contig")
    save(root / f"masks/{name}.png", in_values(shapes(name, 3, (140, 150)), COLOURS))


def labelme(root, name):
    save(root / f"{name}.png", photo(name))
    drawn = [("crack", "polygon", TRIANGLE), ("dent", "rectangle", [[20, 3], [28, 12]])]
    outlines = [{"label": label, "shape_type": kind, "points": points} for label, kind, points in drawn]
    content = {"imagePath": f"{name}.png", "imageHeight": 32, "imageWidth": 40, "shapes": outlines}
    save(root / f"{name}.json", json.dumps(content))


def coco(root, name):
    save(root / f"images/{name}.png", photo(name))
    files = dict(enumerate(sorted(path.name for path in root.glob("images/*"))))
    outline = [np.ravel(TRIANGLE).tolist()]
    content = {
        "images": [{"id": at, "file_name": file, "height": 32, "width": 40} for at, file in files.items()],
        "annotations": [{"id": at, "image_id": at, "category_id": 1, "segmentation": outline} for at in files],
        "categories": [{"id": 1, "name": "crack"}],
    }
    save(root / "annotations/instances.json", json.dumps(content))


# Each with the size or the scale at which Transform stores it.
FORMATS = {
    colour_png: [24, 16],
    turned_grey_png_with_a_palette: [48, 48],
    deep_tiff_with_colour_masks: 0.3,
    labelme: None,
    coco: None,
}


def results(folder):
    for write, form in FORMATS.items():
        kind = write.__name__.replace("_", " ")
        for number in range(6):
            write(folder / write.__name__, f"part{number}")
        survey = survey_of(folder / write.__name__)
        data, encoder = survey.require_sound(), RecordMaker.of(survey)
        samples = sorted(survey.samples, key=lambda sample: sample.pair.name)
        records = [record_of(survey, sample) for sample in samples]

        yield f"{kind}: pixels", exact([encoder.read(sample)[0].pixels for sample in samples[:2]])
        yield f"{kind}: classes", exact([(info.name, info.value) for info in data.classes], data.ignored_values)
        yield f"{kind}: facts", exact([[getattr(sample.facts, name) for name in FACTS] for sample in samples])
        yield f"{kind}: digests", exact([record["digest"][0].decode() for record in records])
        yield f"{kind}: splits", exact([sample.split for sample in samples])
        yield f"{kind}: records", exact([_content(record, data) for record in records[:2]])
        if form:
            yield f"{kind}: Transform", _transformed(records, data, form)


def _content(record, data):
    """Without the compressed bytes, which are up to the libraries."""
    shape = record["height"][0], record["width"][0]
    pixels = None if record["is_file"][0] else decode_raw_image(record["image"][0], *shape, data.dtype)
    features = [[item.decode() if isinstance(item, bytes) else item for item in record[name]] for name in FEATURES]
    return pixels, decode_mask(record["mask"][0]), features, np.float32(record["moments"])


def _transformed(records, data, form):
    from maskline.modules.preprocessing import transform

    inputs = {name: tf.constant([record[name] for record in records]) for name in records[0] if name != "slices"}
    inputs = {
        name: tf.cast(tensor, tf.int64) if tensor.dtype == tf.int32 else tensor for name, tensor in inputs.items()
    }
    # This one batch is all the data, so the analyzer needs no Beam job. test_transform.py runs the real one.
    with mock.patch.object(transform.tft, "mean", lambda values, **_: tf.reduce_mean(values, 0)):
        outputs = transform.preprocessing_fn(
            inputs, {"form": form, "channels": data.channels, "dtype": data.dtype, "mask_planes": 1}
        )
    image = tf.io.parse_tensor(outputs["image"][0, 0], data.dtype).numpy()
    mask = tf.io.parse_tensor(outputs["mask"][0, 0], tf.uint8).numpy()
    mean, deviation, top = outputs["mean"][0], outputs["deviation"][0], np.iinfo(data.dtype).max
    return approximate(image / top, np.minimum(mask, len(data.classes)), mean / top, deviation / top)
