"""The Open Inference Protocol of KServe and Triton, with its extension for binary tensors."""

import json
import math
from importlib.metadata import version
from typing import Any

import numpy as np
from starlette.responses import JSONResponse, Response

from maskline.modules.server import answers
from maskline.modules.server.answers import Answers
from maskline.modules.server.json_bodies import Numbers, bad_request, parse_json, to_json
from maskline.modules.server.live_model import Served

LENGTH_HEADER = "Inference-Header-Content-Length"  # of the JSON, after which the binary tensors follow
_TYPES = {
    f"{name}{8 * size}": f"<{kind}{size}"
    for name, kind in (("UINT", "u"), ("INT", "i"), ("FP", "f"))
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}


def server_metadata() -> dict[str, Any]:
    return {"name": "maskline", "version": version("maskline"), "extensions": ["binary_tensor_data"]}


def metadata(served: Served, name: str) -> dict[str, Any]:
    def tensors(**described: tuple[str, list[int]]) -> list[dict[str, Any]]:
        return [{"name": key, "datatype": kind, "shape": shape} for key, (kind, shape) in described.items()]

    card = served.model.card
    return {
        "name": name,
        "versions": [str(served.version)],
        "platform": "maskline",
        "inputs": tensors(image_bytes=("BYTES", [-1]), image=("FP32", [-1, -1, card.channels])),
        "outputs": tensors(
            mask_bytes=("BYTES", [-1]),
            mask=("INT32", [-1, -1]),
            probabilities=("FP32", [-1, -1, len(card.classes)]),
            **({"objects": ("INT32", [-1, -1])} if card.objects else {}),
        ),
    }


def infer(model: Answers, body: bytes, name: str, length: str | None) -> Response:
    try:
        end = len(body) if length is None else int(length)
        request = parse_json(body[:end])
        (tensor,) = request["inputs"]
        binary = "binary_data_size" in (tensor.get("parameters") or {})
        if binary and tensor["parameters"]["binary_data_size"] != len(body) - end:
            raise bad_request("`binary_data_size` is not the number of bytes that follow the JSON.")
        values, shape = _values(tensor, body[end:] if binary else None), tuple(map(int, tensor["shape"]))
        usually = bool((request.get("parameters") or {}).get("binary_data_output"))
        asked = {
            output["name"]: (output.get("parameters") or {}).get("binary_data", usually)
            for output in request.get("outputs") or ()
        }
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        reason = f"{error} is missing or not known" if isinstance(error, KeyError) else error
        raise bad_request(f"The request must have one input, with name, datatype, shape and data: {reason}.") from error

    offered = (
        ("mask_bytes",)
        if isinstance(values, list)
        else ("mask", "probabilities", *["objects"] * bool(model.card.objects))
    )
    if not asked.keys() <= set(offered):
        raise bad_request(f"The input {tensor['name']} has only these outputs: {', '.join(offered)}.")
    results: dict[str, Any]
    if isinstance(values, list):
        results = {"mask_bytes": model.masks_of_files(values)}
    else:
        prediction = model.prediction_of_pixels([values], shape)
        results = {"mask": prediction.mask.astype("<i4"), "probabilities": prediction.probabilities.astype("<f4")}
        results["objects"] = prediction.objects
    outputs = [_output(key, results[key], binary) for key, binary in (asked or dict.fromkeys(offered, usually)).items()]
    reply: dict[str, Any] = {"model_name": name, "model_version": str(model.served.version)}
    reply["outputs"] = [entry for entry, _ in outputs]
    reply["parameters"] = {
        key: json.dumps(doubt) for key, doubt in model.doubts().items()
    }  # the protocol allows no lists
    reply |= {"id": request["id"]} if "id" in request else {}
    try:
        head, tail = to_json(reply), [content for _, content in outputs]
    except TypeError as error:
        raise bad_request("The request's `id` must be text.") from error
    if not any(tail):
        return Response(head, media_type=JSONResponse.media_type)
    return Response(
        b"".join([head, *tail]), headers={LENGTH_HEADER: str(len(head))}, media_type="application/octet-stream"
    )


def _values(tensor: dict[str, Any], binary: bytes | None) -> list[bytes] | Numbers | np.ndarray:
    if (tensor["name"], tensor["datatype"] == "BYTES") not in (("image_bytes", True), ("image", False)):
        raise bad_request("The input must be `image_bytes`, of the datatype BYTES, or `image`, of numbers.")
    if tensor["datatype"] == "BYTES":
        files = list(map(answers.from_base64, tensor["data"])) if binary is None else _split(binary)
        if len(files) != math.prod(map(int, tensor["shape"])):
            raise ValueError("the shape is not the number of files")
        return files
    kind = _TYPES[tensor["datatype"]]
    if binary is None and not isinstance(tensor["data"], Numbers):
        raise bad_request(answers.NOT_PIXELS)
    return tensor["data"] if binary is None else np.frombuffer(binary, kind)


def _split(binary: bytes) -> list[bytes]:
    """Splits the files apart. Each follows its length, in four bytes."""
    files, at = list[bytes](), 0
    while at < len(binary) and len(files) <= answers.MAX_IMAGES:
        start = at + 4
        at = start + int.from_bytes(binary[at:start], "little")
        files.append(binary[start:at])
    if at > len(binary):
        raise ValueError("the last file is cut short")
    answers.require_few(len(files))
    return files


def _output(name: str, values: list[bytes] | np.ndarray, binary: bool) -> tuple[dict[str, Any], bytes]:
    """Gives an output's entry in the JSON, and the bytes that follow the JSON."""
    entry: dict[str, Any]
    if isinstance(values, list):
        entry = {"name": name, "datatype": "BYTES", "shape": [len(values)]}
        content = b"".join(len(file).to_bytes(4, "little") + file for file in values)
    else:
        entry = {"name": name, "datatype": "INT32" if values.dtype.kind == "i" else "FP32", "shape": values.shape}
        content = values.tobytes() if binary else b""
    if binary:
        return entry | {"parameters": {"binary_data_size": len(content)}}, content
    return entry | {"data": list(map(answers.to_base64, values)) if isinstance(values, list) else values.ravel()}, b""
