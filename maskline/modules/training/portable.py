"""Puts a checked ONNX file into the SavedModel's folder, so that every version can predict without TensorFlow."""

from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from maskline.modules.data.rasters import Raster
from maskline.modules.events import Listener
from maskline.modules.exports.checking import ExportError
from maskline.modules.exports.files import ONNX_FILE
from maskline.modules.exports.making import checked_export
from maskline.modules.inference.runtimes import import_onnxruntime
from maskline.modules.preprocessing.pixels import to_working_form
from maskline.modules.serving.saved_model import SavedModel
from maskline.modules.training import records
from maskline.modules.training.job import UNCHECKED_ONNX_FILE, Job

_IMAGES, _PIXELS = 8, 1e6  # at most; `maskline export` checks more


def prepare_check(job: Job) -> list[Raster]:
    """All that needs no model, and so can be done while the workers start."""
    import_onnxruntime()
    return list(_validation_images(job))


def add_onnx(job: Job, images: list[Raster], listener: Listener) -> None:
    """The chief has left a graph. It is checked here, where TensorFlow runs as it does for any client."""
    original, unchecked = SavedModel.shared(Path(job.export_folder)), Path(job.path(UNCHECKED_ONNX_FILE))
    network = unchecked.read_bytes()
    unchecked.unlink()
    try:
        export = checked_export(network, "onnx", original, images)
    except ExportError as error:  # no reason to lose a trained model
        text = f"The model gets no ONNX file, as {error}. `predict` will use TensorFlow, which is slower."
        listener({"kind": "note", "text": text, "style": "yellow"})
    else:
        Path(job.export_folder, ONNX_FILE).write_bytes(export.content)


def _validation_images(job: Job) -> Iterator[Raster]:
    """Transform's copies, brought back to their own scale. Those with foreground come first."""
    scale, pixels = 1 if isinstance(job.stored, tuple) else 1 / job.stored, 0
    side = max(1, int(_PIXELS**0.5 / scale))
    for image in records.first_images(job.validation_files, job.card.dtype, _IMAGES):
        image = to_working_form(tf.cast(image[:side, :side], tf.float32), scale, job.card.dtype)
        yield Raster(image.numpy().astype(job.card.dtype))
        if (pixels := pixels + image.shape[0] * image.shape[1]) >= _PIXELS:
            return
