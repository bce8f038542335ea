"""Converts a SavedModel's network with tf2onnx, where our own writer doesn't know one of its layers.

It reads only the SavedModel, so it needs none of the user's code. Its time has no bound, so it runs in a process of
its own, which can be stopped.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from maskline.modules.exports.export_file import ONNX_OPSET, ExportError, in_one_line
from maskline.modules.inference.runtimes import SavedModel
from maskline.modules.processes import ChildError, python_command, run_to_end


def convert_with_library(model: Path, seconds: float | None = None) -> bytes:
    """Converts the model. The graph has the input and the output that `to_onnx` gives."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "model.onnx")
        command = python_command(__name__, str(model.absolute()), str(result))
        try:
            run_to_end(command, seconds, variables={"CUDA_VISIBLE_DEVICES": "-1"})
        except ChildError as error:
            if isinstance(error.__cause__, subprocess.TimeoutExpired):
                raise ExportError(f"tf2onnx {error} (`maskline export` waits longer)") from error
            last_line = in_one_line(error.errors[-1] if error.errors else f"it {error}")
            raise ExportError(f"tf2onnx can't convert this network ({last_line})") from error
        return result.read_bytes()


def _convert(path: Path, result: Path) -> None:
    import tensorflow as tf
    import tf2onnx

    model = SavedModel(path)
    geometry = model.card.geometry
    size = geometry.size if geometry.mode == "resize" else (None, None)
    signature = [tf.TensorSpec([None, *size, model.card.channels], name="image")]
    function = tf.function(lambda image: {"logits": model.logits(image)}, signature, autograph=False)
    graph, _ = tf2onnx.convert.from_function(function, signature, opset=ONNX_OPSET)
    result.write_bytes(graph.SerializeToString())


if __name__ == "__main__":
    _convert(*map(Path, sys.argv[1:]))
