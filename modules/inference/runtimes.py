"""The programs that can run an exported network. Each is imported only when it is chosen."""

import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from maskline.modules.environment import tensorflow_environment
from maskline.modules.errors import InputError
from maskline.modules.exports.export_file import Export
from maskline.modules.threads import first_call_alone, usable_cores

Runtime = Literal["onnxruntime", "openvino", "litert", "tensorflow"]
# Raw float32 pixels at the working size, [1, height, width, channels] -> logits [1, height, width, classes].
# Threads may share one.
Network = Callable[[np.ndarray], np.ndarray]


def has_openvino() -> bool:
    return importlib.util.find_spec("openvino") is not None


def load_network(export: Export, runtime: Runtime, lanes: int = 1) -> Network:
    """`lanes` is how many calls will be made at once; they share the cores."""
    threads = max(1, usable_cores() // lanes)
    if runtime == "openvino":
        return first_call_alone(_openvino(export, lanes))
    return first_call_alone(
        _litert(export, threads) if runtime == "litert" else onnxruntime_network(export.content, threads)
    )


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def onnxruntime_network(graph: bytes, threads: int) -> Network:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4  # errors are raised, too
    options.add_session_config_entry("session.force_spinning_stop", "1")  # other threads need the cores between calls
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda images: session.run(None, {"image": images})[0]


def _import_openvino() -> Any:
    """Without its converter, which is not needed here, and which reports to Intel as it is imported."""
    if "openvino" not in sys.modules:
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("openvino")
        finally:
            del sys.modules["openvino.tools.ovc"]
    return importlib.import_module("openvino")


def _openvino(export: Export, lanes: int) -> Network:
    if not has_openvino():
        raise InputError(
            "OpenVINO is not installed.\nInstall Maskline with its `openvino` extra, or use --runtime onnxruntime."
        )
    openvino = _import_openvino()
    core, card = openvino.Core(), export.card
    graph = core.read_model(export.content)
    if card.geometry.mode == "resize":  # known sizes get quicker kernels
        graph.reshape([1, *card.geometry.size, card.channels])
    # Left alone, it computes in bfloat16 where it can, and then gives other masks.
    options = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": lanes, "INFERENCE_NUM_THREADS": usable_cores()}
    request = _for_each_thread(
        core.compile_model(graph, "CPU", options | {"ENABLE_CPU_PINNING": False}).create_infer_request
    )
    return lambda images: request().infer([images], share_inputs=True)[0]


def _litert(export: Export, threads: int) -> Network:
    if importlib.util.find_spec("ai_edge_litert"):
        from ai_edge_litert.interpreter import Interpreter
    else:
        os.environ.update(tensorflow_environment() | os.environ)
        import tensorflow as tf

        Interpreter = tf.lite.Interpreter

    def make() -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TensorFlow's copy advertises the separate package
            return Interpreter(model_content=export.content, num_threads=threads)

    interpreter = _for_each_thread(make)
    interpreter()  # so that a faulty file fails now

    def run(images: np.ndarray) -> np.ndarray:
        own = interpreter()
        (entry,), (result,) = own.get_input_details(), own.get_output_details()
        if tuple(entry["shape"]) != images.shape:
            own.resize_tensor_input(entry["index"], images.shape)
        own.allocate_tensors()
        own.set_tensor(entry["index"], images)
        own.invoke()
        return own.get_tensor(result["index"])

    return run


def _for_each_thread(make: Callable[[], Any]) -> Callable[[], Any]:
    local = threading.local()

    def own() -> Any:
        if not hasattr(local, "value"):
            local.value = make()
        return local.value

    return own
