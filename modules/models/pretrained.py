"""Finds an encoder's weights, and reads them from timm's safetensors into our names and layouts."""

import re
from pathlib import Path

import numpy as np

from maskline.modules.config.passwords import redacted
from maskline.modules.errors import InputError
from maskline.modules.events import Listener
from maskline.modules.models.encoders import PREFIX, Encoder

RANDOM = "random"
HUB_FILE = "model.safetensors"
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
            f"Give a safetensors file, a model on the Hugging Face Hub such as timm/resnet18.a1_in1k, or `{RANDOM}`."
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


def convert_weights(content: bytes, encoder: Encoder, channels: int, origin: str) -> dict[str, np.ndarray]:
    """By the names that `named_weights` gives."""
    import safetensors.numpy

    try:
        tensors = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise InputError(
            f"{origin} is not a safetensors file of float32 or float16 weights ({error}).\n"
            f"Give model.encoder_weights timm's {HUB_FILE}."
        ) from error
    weights, tensors = {}, encoder.adapt({key: tensor.astype(np.float32) for key, tensor in tensors.items()})
    for key, tensor in tensors.items():
        layer, _, kind = key.rpartition(".")
        name = layer.replace(".", "_")
        if kind == "weight" and tensor.ndim == 4:
            kind, tensor = "kernel", tensor.transpose(2, 3, 1, 0)  # -> [height, width, in, out]
            if name == encoder.first_layer:
                tensor = _for_channels(tensor, channels)
            elif tensor.shape[2] == 1:  # depthwise
                tensor = tensor.swapaxes(2, 3)
        elif kind == "weight" and tensor.ndim == 2:
            kind, tensor = "kernel", tensor.T
        elif np.ndim(tensors.get(f"{layer}.weight", 0)) == 1:  # a normalisation
            kind = _NORM_NAMES.get(kind, kind)
        if tensor.ndim:  # not a count of batches
            weights[f"{PREFIX}{name}-{kind}"] = tensor.astype(np.float32, copy=False)
    return weights


def _for_channels(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Each colour's filter is shared among the channels that take it, so a grey picture gives the same features."""
    colours = kernel.shape[2]
    if channels < colours:
        return np.repeat(kernel.sum(axis=2, keepdims=True) / channels, channels, axis=2)
    taken = np.arange(channels) % colours
    return kernel[:, :, taken] / np.bincount(taken)[taken, None].astype(np.float32)
