"""Converts a SavedModel's network with tf2onnx, where our own writer doesn't know one of its layers.

It reads only the SavedModel, so it needs none of the user's code. Its time has no bound, so it runs in a process of
its own, which can be stopped.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from maskline.modules.config.values import format_duration
from maskline.modules.environment import child_environment
from maskline.modules.exports.export_file import ONNX_OPSET, ExportError, in_one_line
from maskline.modules.inference.runtimes import SavedModel


def convert_with_library(model: Path, seconds: float | None = None) -> bytes:
    """The graph has the input and the output that `to_onnx` gives."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "model.onnx")
        command = [sys.executable, "-m", __name__, str(model.absolute()), str(result)]
        variables = os.environ | child_environment() | {"CUDA_VISIBLE_DEVICES": "-1"}
        try:
            done = subprocess.run(command, cwd=scratch, env=variables, capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired as error:
            raise ExportError(
                f"tf2onnx did not finish within {format_duration(error.timeout)} (`maskline export` waits longer)"
            ) from error
        if done.returncode:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ExportError(f"tf2onnx can't convert this network ({in_one_line(last_line)})")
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
