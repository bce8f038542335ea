"""The programs that can run a model. Each is imported only when it is used."""

import importlib.util
import io
import os
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maskline.modules.cache import plain_path
from maskline.modules.data.decoding.images import conform
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.data.overlays import OBJECT_COLOURS, by_object, class_colours
from maskline.modules.environment import first_call_alone, tensorflow_environment, usable_cores
from maskline.modules.errors import InputError
from maskline.modules.exports.card import Card, read_card
from maskline.modules.exports.export_file import FEATURES_NAME, Export
from maskline.modules.tasks import task_of
from maskline.modules.tasks.decoding import PartScore, count_regions

_TINY = np.finfo(np.float32).tiny
Runtime = Literal["onnxruntime", "openvino", "openvino-bf16", "litert", "tensorflow"]
# Raw float32 pixels at the working size, [1, height, width, channels] -> logits [1, height, width, classes].
# Threads may share one.
Network = Callable[[np.ndarray], np.ndarray]
# The same, but the logits are followed by the deepest features, [1, rows, columns, channels], if the model keeps them.
Outputs = Callable[[np.ndarray], list[np.ndarray]]
# Appended to an ONNX file, this makes its features an output too. It is the protocol buffer for a model whose graph
# has an output of that name, spelled out because the onnx package is slow to import.
_FEATURES_AS_OUTPUT = b"\x3a\x15\x62\x13\x0a\x11" + FEATURES_NAME.encode()


@dataclass(frozen=True)
class Prediction:
    mask: NDArray[np.uint8]  # [height, width], positions in class_names
    probabilities: NDArray[np.float32]  # [height, width, classes]
    class_names: tuple[str, ...]
    background: int = 0
    objects: NDArray[np.int32] | None = None  # [height, width]: 0, or an object's id. Only a model of objects has it.
    score_area: float | None = None  # the card's

    @classmethod
    def by(cls, card: Card, mask: np.ndarray, probabilities: np.ndarray, objects: np.ndarray | None) -> "Prediction":
        return cls(mask, probabilities, card.class_names, card.background, objects, card.score_area)

    @property
    def verdict(self) -> Literal["flagged", "clean"]:
        return "flagged" if self.count else "clean"

    @property
    def score(self) -> float:
        """Higher for a part that is more likely defective."""
        score = PartScore(self.background, self.score_area)
        score.add(np.log(np.maximum(self.probabilities, _TINY)).transpose(2, 0, 1))
        return score.value

    @property
    def count(self) -> int:
        """Of the objects, or else of the regions."""
        return count_regions([self.mask], self.background) if self.objects is None else int(self.objects.max())

    def _repr_png_(self) -> bytes:
        """Draws the mask for a notebook, in colours, with the commonest class white."""
        background, file = int(np.bincount(self.mask.ravel()).argmax()), io.BytesIO()
        mask, colours = self.mask, class_colours(len(self.class_names), background)
        if self.objects is not None:
            mask, colours = by_object(self.objects), OBJECT_COLOURS
        Image.fromarray(colours[mask]).save(file, "PNG")
        return file.getvalue()


class Segmenter(Protocol):
    card: Card

    @property
    def network(self) -> Callable[[np.ndarray], np.ndarray]: ...  # raw pixels at the working size -> logits

    def segment(self, raster: Raster) -> Prediction: ...


def has_openvino() -> bool:
    return importlib.util.find_spec("openvino") is not None


def has_bfloat16() -> bool:
    return "BF16" in _import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def require_available(runtime: Runtime | None) -> None:
    """Refuses a runtime that can run no model on this machine."""
    if runtime in ("openvino", "openvino-bf16") and not has_openvino():
        raise InputError(
            "OpenVINO is not installed.\nInstall Maskline with its `openvino` extra, or use --runtime onnxruntime."
        )
    if runtime == "openvino-bf16" and not has_bfloat16():
        raise InputError("This processor can't compute in bfloat16.\nLeave out --runtime, or use --runtime openvino.")


def load_network(export: Export, runtime: Runtime, lanes: int = 1) -> Outputs:
    """Loads an exported network. `lanes` is how many calls will be made at once; they share the cores."""
    require_available(runtime)
    threads, graph = max(1, usable_cores() // lanes), export.content
    if runtime == "litert":
        return first_call_alone(_litert(export, threads))
    # Quantised features would not be those that the card knows.
    if export.card.keeps_features and export.card.export.format == "onnx" and FEATURES_NAME.encode() in graph:
        graph += _FEATURES_AS_OUTPUT
    if runtime == "onnxruntime":
        run = _onnxruntime(graph, threads)
    else:
        run = _openvino(graph, export.card, lanes, "bf16" if runtime == "openvino-bf16" else "f32")

    def outputs(images: np.ndarray) -> list[np.ndarray]:
        logits, *features = run(images)
        return [logits, *(feature.transpose(0, 2, 3, 1) for feature in features)]

    return first_call_alone(outputs)


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def onnxruntime_network(graph: bytes, threads: int) -> Network:
    run = _onnxruntime(graph, threads)
    return lambda images: run(images)[0]


def _onnxruntime(graph: bytes, threads: int) -> Outputs:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4  # errors are raised, too
    options.add_session_config_entry("session.force_spinning_stop", "1")  # other threads need the cores between calls
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda images: session.run(None, {"image": images})


def _import_openvino() -> Any:
    """Imports OpenVINO without its converter, which is not needed here, and which reports to Intel as it is
    imported."""
    if "openvino" not in sys.modules:
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("openvino")
        finally:
            del sys.modules["openvino.tools.ovc"]
    return importlib.import_module("openvino")


def _openvino(content: bytes, card: Card, lanes: int, precision: str) -> Outputs:
    core = _import_openvino().Core()
    graph = core.read_model(content)
    if card.geometry.mode == "resize":  # known sizes get quicker kernels
        graph.reshape([1, *card.geometry.size, card.channels])
    # Left alone, it would take bfloat16 wherever it can.
    options = {"INFERENCE_PRECISION_HINT": precision, "NUM_STREAMS": lanes, "INFERENCE_NUM_THREADS": usable_cores()}
    request = _for_each_thread(
        core.compile_model(graph, "CPU", options | {"ENABLE_CPU_PINNING": False}).create_infer_request
    )
    return lambda images: list(request().infer([images], share_inputs=True).to_tuple())


def _litert(export: Export, threads: int) -> Outputs:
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

    def run(images: np.ndarray) -> list[np.ndarray]:
        of_thread = interpreter()
        (entry,), (result,) = of_thread.get_input_details(), of_thread.get_output_details()
        if tuple(entry["shape"]) != images.shape:
            of_thread.resize_tensor_input(entry["index"], images.shape)
        of_thread.allocate_tensors()
        of_thread.set_tensor(entry["index"], images)
        of_thread.invoke()
        return [of_thread.get_tensor(result["index"])]

    return run


def _for_each_thread(make: Callable[[], Any]) -> Callable[[], Any]:
    local = threading.local()

    def of_this_thread() -> Any:
        if not hasattr(local, "value"):
            local.value = make()
        return local.value

    return of_this_thread


class SavedModel:
    def __init__(self, path: Path) -> None:
        self.path, self.card = path, read_card(path)

        os.environ.update(tensorflow_environment() | os.environ)
        import tensorflow as tf  # only now, so that a wrong path is refused at once

        try:
            self._loaded = tf.saved_model.load(str(plain_path(path)))
        except Exception as error:  # TensorFlow raises many kinds for a damaged folder
            raise InputError(
                f"{path} can't be loaded, so its files may be damaged: {error}\n"
                "Restore it from a backup, or choose another version with --model."
            ) from error
        self.logits = self._loaded.logits  # the network alone, as exports/saved_model.py describes it

    def network(self, images: np.ndarray) -> np.ndarray:
        """Runs the network. It is a method, so that whoever holds it keeps the model's variables alive."""
        return self.logits(images).numpy()

    def outputs(self, images: np.ndarray) -> list[np.ndarray]:
        if not self.card.keeps_features:
            return [self.network(images)]
        return [output.numpy() for output in self._loaded.outputs(images)]

    def segment(self, raster: Raster) -> Prediction:
        pixels = conform(raster, self.card.channels, self.card.dtype).astype(np.float32)
        outputs = self._loaded.signatures["pixels"](image=pixels)
        mask, probabilities = outputs["mask"].numpy().astype(np.uint8), outputs["probabilities"].numpy()
        objects = None
        if self.card.objects:  # as a client would, from the signature's answers
            builder, logits = task_of(self.card).decoder(self.card), np.log(np.maximum(probabilities, _TINY))
            builder.add(np.dstack([logits, outputs["maps"]]).transpose(2, 0, 1).copy())
            objects = builder.objects()
        return Prediction.by(self.card, mask, probabilities, objects)
