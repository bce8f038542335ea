"""TensorFlow Serving's REST protocol. Vertex AI's containers speak it too."""

from typing import Any

from starlette.responses import JSONResponse, Response

from maskline.modules.server import answers
from maskline.modules.server.answers import Answers, bad_request
from maskline.modules.server.live_model import Served


def status(served: Served, skipped: dict[int, str]) -> dict[str, Any]:
    def entry(version: int, state: str, code: str, message: str) -> dict[str, Any]:
        return {"version": str(version), "state": state, "status": {"error_code": code, "error_message": message}}

    failed = (entry(version, "END", "DATA_LOSS", why) for version, why in skipped.items() if version != served.version)
    return {"model_version_status": [entry(served.version, "AVAILABLE", "OK", ""), *failed]}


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
    request = answers.parse_json(body)
    if (in_rows := "instances" in request) == ("inputs" in request):
        raise bad_request("The request must have either `instances` or `inputs`.")
    parameters = request.get("parameters")  # all that Vertex AI's `predict` passes on beside the instances
    named = parameters.get("signature_name") if isinstance(parameters, dict) else None
    signature = request.get("signature_name") or named or "serving_default"
    if signature not in ("serving_default", "pixels"):
        raise bad_request("`signature_name` must be serving_default or pixels.")
    name = "image" if signature == "pixels" else "image_bytes"
    tensor = _named(request["instances" if in_rows else "inputs"], name)
    if not isinstance(tensor, list):
        raise bad_request(f"The signature {signature} takes one input, {name}, which must be a list.")
    tensor = [_named(row, name) for row in tensor]

    outputs: Any
    if signature == "pixels":
        prediction = model.prediction_of_pixels(tensor)
        outputs = {
            "mask": prediction.mask.tolist(),
            "probabilities": prediction.probabilities.astype(float).round(7).tolist(),
        } | ({} if prediction.objects is None else {"objects": prediction.objects.tolist()})
        outputs = (
            [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
            if in_rows
            else outputs
        )
    elif all(isinstance(item, dict) and "b64" in item for item in tensor):
        masks = model.masks_of_files([answers.from_base64(item["b64"]) for item in tensor])
        outputs = [{"b64": answers.to_base64(mask)} for mask in masks]
    else:
        raise bad_request('Send each image file as {"b64": "…"}. For pixel values, use the signature `pixels`.')
    about = {"model_version": str(model.served.version), **model.doubts()}
    return JSONResponse({"predictions" if in_rows else "outputs": outputs, **about})


def _named(value: Any, name: str) -> Any:
    """Takes a signature's only input, which may come with its name or without."""
    return value[name] if isinstance(value, dict) and name in value else value
