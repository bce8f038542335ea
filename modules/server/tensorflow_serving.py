"""TensorFlow Serving's REST protocol. Vertex AI's containers speak it too."""

from typing import Any

import numpy as np
from starlette.responses import JSONResponse, Response

from maskline.modules.server import answers
from maskline.modules.server.answers import Answers
from maskline.modules.server.json_bodies import Numbers, bad_request, parse_json, to_json
from maskline.modules.server.live_model import Served


def status(served: Served, name: str, skipped: dict[int, str]) -> dict[str, Any]:
    def entry(version: int, state: str, code: str, message: str) -> dict[str, Any]:
        return {"version": str(version), "state": state, "status": {"error_code": code, "error_message": message}}

    failed = (entry(version, "END", "DATA_LOSS", why) for version, why in skipped.items() if version != served.version)
    versions = [entry(served.version, "AVAILABLE", "OK", ""), *failed]
    return {"model_version_status": versions, "name": name, "ready": True}  # KServe's client reads the last two


def metadata(served: Served, name: str) -> dict[str, Any]:
    def tensor(kind: str, *shape: int) -> dict[str, Any]:
        dimensions = [{"size": str(size), "name": ""} for size in shape]
        return {"dtype": f"DT_{kind}", "tensor_shape": {"dim": dimensions, "unknown_rank": False}}

    def signature(inputs: dict[str, Any], outputs: dict[str, Any]) -> dict[str, Any]:
        return {"inputs": inputs, "outputs": outputs, "method_name": "tensorflow/serving/predict"}

    card = served.model.card
    signatures = {
        "serving_default": signature({"image_bytes": tensor("STRING", -1)}, {"mask_bytes": tensor("STRING", -1)}),
        "pixels": signature(
            {"image": tensor("FLOAT", -1, -1, card.channels)},
            {"mask": tensor("INT32", -1, -1), "probabilities": tensor("FLOAT", -1, -1, len(card.classes))}
            | ({"objects": tensor("INT32", -1, -1)} if card.objects else {}),
        ),
    }
    spec = {"name": name, "signature_name": "", "version": str(served.version)}
    return {"model_spec": spec, "metadata": {"signature_def": {"signature_def": signatures}}}


def predict(model: Answers, body: bytes) -> Response:
    """Answers a request. `instances` has a row for each item, and is answered in rows. `inputs` has whole tensors."""
    request = parse_json(body)
    if (in_rows := "instances" in request) == ("inputs" in request):
        raise bad_request("The request must have either `instances` or `inputs`.")
    parameters = request.get("parameters")  # all that Vertex AI's `predict` passes on beside the instances
    named = parameters.get("signature_name") if isinstance(parameters, dict) else None
    signature = request.get("signature_name") or named or "serving_default"
    if signature not in ("serving_default", "pixels"):
        raise bad_request("`signature_name` must be serving_default or pixels.")
    name = "image" if signature == "pixels" else "image_bytes"
    tensor = _named(request["instances" if in_rows else "inputs"], name)
    if not isinstance(tensor, list | Numbers):
        raise bad_request(f"The signature {signature} takes one input, {name}, which must be a list.")
    rows: list[Any] = [_named(row, name) for row in tensor] if isinstance(tensor, list) else [tensor]

    outputs: Any
    if signature == "pixels":
        if not (rows and all(isinstance(row, Numbers) and row.shape == rows[0].shape for row in rows)):
            raise bad_request(answers.NOT_PIXELS)
        shape = tensor.shape if isinstance(tensor, Numbers) else (len(rows), *rows[0].shape)
        prediction = model.prediction_of_pixels(rows, shape)
        outputs = {
            "mask": prediction.mask,
            "probabilities": prediction.probabilities.round(7),
            "objects": prediction.objects,
        }
        outputs = {key: np.ascontiguousarray(values) for key, values in outputs.items() if values is not None}
        if in_rows:
            outputs = [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
    elif all(isinstance(item, dict) and "b64" in item for item in rows):
        masks = model.masks_of_files([answers.from_base64(item["b64"]) for item in rows])
        outputs = [{"b64": answers.to_base64(mask)} for mask in masks]
    else:
        raise bad_request('Send each image file as {"b64": "…"}. For pixel values, use the signature `pixels`.')
    about = {"model_version": str(model.served.version), **model.doubts()}
    return Response(
        to_json({"predictions" if in_rows else "outputs": outputs, **about}), media_type=JSONResponse.media_type
    )


def _named(value: Any, name: str) -> Any:
    """Takes a signature's only input, which may come with its name or without."""
    return value[name] if isinstance(value, dict) and name in value else value
