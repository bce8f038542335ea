"""Finds an encoder's weights, and reads them from timm's safetensors into our names and layouts."""

import re
from pathlib import Path

import numpy as np

from maskline.modules.config.passwords import redacted
from maskline.modules.errors import InputError
from maskline.modules.events import Listener

RANDOM = "random"
HUB_FILE = "model.safetensors"
HUB_MODELS = {name: f"timm/{name}.a1_in1k" for name in ("resnet18", "resnet34", "resnet50")}
_NORM_NAMES = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}


class UnavailableError(InputError):
    """The weights are not on this machine, and can't be downloaded."""

    cause = ""


def is_hub_model(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not source.endswith((".safetensors", ".pt", ".pth"))


def local_file(source: str) -> Path:
    path = Path(source) / HUB_FILE if Path(source).is_dir() else Path(source)
    if not path.is_file():
        raise InputError(
            f"model.encoder_weights is {source}, and there is no file {path}.\n"
            f"Give a safetensors file, a model on the Hugging Face Hub such as {HUB_MODELS['resnet18']}, or `{RANDOM}`."
        )
    return path


def fetch_weights(source: str, listener: Listener) -> Path:
    """`source` is a local file, or a model on the Hub, which is downloaded once."""
    if not is_hub_model(source):
        return local_file(source)
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(source, HUB_FILE), str):
        return Path(cached)
    listener({"kind": "note", "text": f"Downloading the encoder's weights, {source}, from the Hugging Face Hub."})
    try:
        return Path(hub.hf_hub_download(source, HUB_FILE))
    except Exception as error:  # its own kinds, and those of whichever HTTP client it uses
        cause = _cause_of(error)
    unavailable = UnavailableError(
        f"The weights {source} can't be downloaded from the Hugging Face Hub ({cause}).\n"
        f"Run again when the Hub can be reached. Or copy its {HUB_FILE} to this machine, and name that file in "
        "model.encoder_weights. Or train from scratch with --set model.encoder=none"
    )
    unavailable.cause = cause
    raise unavailable  # not chained: the library's own messages may hold an address with a password


def _cause_of(error: BaseException) -> str:
    """The Hub's library wraps a refused connection and a server's error alike in "check your connection"."""
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return redacted(f"{type(error).__name__}: {first_line}")[:300].rstrip(". ")


def convert_weights(content: bytes, channels: int, origin: str) -> dict[str, np.ndarray]:
    """By `layer-weight`, where the layer is timm's with underscores for its dots."""
    import safetensors.numpy

    try:
        tensors = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise InputError(
            f"{origin} is not a safetensors file of float32 or float16 weights ({error}).\n"
            f"Give model.encoder_weights timm's {HUB_FILE}."
        ) from error
    weights = {}
    for key, tensor in tensors.items():
        layer, _, kind = key.rpartition(".")
        name, tensor = layer.replace(".", "_"), tensor.astype(np.float32)
        if tensor.ndim == 4:
            kernel = tensor.transpose(2, 3, 1, 0)  # -> [height, width, in, out]
            weights[f"{name}-kernel"] = _for_channels(kernel, channels) if layer == "conv1" else kernel
        elif tensor.ndim == 1 and kind in _NORM_NAMES and layer != "fc":
            weights[f"{name}-{_NORM_NAMES[kind]}"] = tensor
    return weights


def _for_channels(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Each colour's filter is shared among the channels that take it, so a grey picture gives the same features."""
    colours = kernel.shape[2]
    if channels < colours:
        return np.repeat(kernel.sum(axis=2, keepdims=True) / channels, channels, axis=2)
    taken = np.arange(channels) % colours
    return kernel[:, :, taken] / np.bincount(taken)[taken, None].astype(np.float32)
