"""Finds an encoder's weights, and reads them from timm's safetensors into our names and layouts."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import numpy as np

from maskline.modules import events
from maskline.modules.config.model import ModelConfig
from maskline.modules.config.passwords import redacted
from maskline.modules.errors import InputError
from maskline.modules.events import Listener, ignore
from maskline.modules.files import file_digest
from maskline.modules.models.encoders import FINE, PREFIX, Encoder, Tensors, all_encoders, encoder_named

T = TypeVar("T")
RANDOM = "random"
HUB_FILE = "model.safetensors"
_NORM_NAMES = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}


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


def fetch_weights(source: str, listener: Listener, other_ways: Sequence[str] | None = None) -> Path:
    """Gives the file of `source`, which is a local file, or a model on the Hub that is downloaded once.

    `other_ways` end the error, if the usual settings for an encoder would not help.
    """
    if not is_hub_model(source):
        return local_file(source)
    if cached := _cached(source):
        return cached
    listener(events.note(f"Downloading the encoder's weights, {source}, from the Hugging Face Hub."))
    advice = _advice(source, other_ways)
    # By force, since the cache may hold a damaged copy.
    download = partial(_hub().hf_hub_download, source, HUB_FILE, force_download=True)
    path = Path(_ask_hub(source, lambda at: download(revision=at), advice))
    if (pinned := _pinned_digest(source)) and (found := file_digest(path)) != pinned:
        raise InputError(
            f"The weights that were downloaded for {source} are not the ones that Maskline was tested with: "
            f"their SHA-256 is {found}, and should be {pinned}.\n"
            f"If you use a mirror (HF_ENDPOINT), check its copy.\n{advice}"
        )
    return path


def fetch_encoder(config: ModelConfig, listener: Listener) -> bytes:
    """Gives the content of one safetensors file, with all the weights of the encoder that `config` names."""
    import safetensors.numpy

    source, fine = str(config.encoder_weights), encoder_named(config.encoder).fine
    content = fetch_weights(source, listener).read_bytes()
    if not fine:
        return content
    other, coarse = encoder_named(fine.encoder).weights, _encoder_with(encoder_named(config.encoder).weights)
    without = [f"Or do without them, which gives rougher outlines: --set model.encoder={coarse.name}"] if coarse else []
    whole = _tensors(fetch_weights(other, listener, without).read_bytes(), other)
    stage = {f"{FINE}.{key}": tensor for key, tensor in whole.items() if key.partition(".")[0] in fine.layers}
    return safetensors.numpy.save(_tensors(content, source) | stage)


def require_one_of(sources: Sequence[str], listener: Listener) -> None:
    """Raises InputError if none of these weights is here, and the first can't be downloaded."""
    if len(sources) == 1:
        fetch_weights(sources[0], listener)
    elif sources and not any(map(_cached, sources)):  # only a question, as the plan may yet take another
        hub, first, advice = _hub(), sources[0], _advice(sources[0])
        _ask_hub(first, lambda at: hub.get_hf_file_metadata(hub.hf_hub_url(first, HUB_FILE, revision=at)), advice)


def weights_digest(source: str) -> str:
    """Gives the SHA-256 of the weights' file. Pinned weights need no download for that."""
    return _pinned_digest(source) or file_digest(fetch_weights(source, ignore))


def _encoder_with(source: str) -> Encoder | None:
    return next((encoder for encoder in all_encoders().values() if encoder.weights == source), None)


def _pinned_digest(source: str) -> str | None:
    encoder = _encoder_with(source)
    return encoder.pin.sha256 if encoder and encoder.pin else None


def _revisions(source: str) -> list[str]:
    """Lists the revisions to try. A mirror may have only the main branch, which does as well if the file is the
    same."""
    encoder = _encoder_with(source)
    return [encoder.pin.revision, "main"] if encoder and encoder.pin else ["main"]


def _cached(source: str) -> Path | None:
    pinned = _pinned_digest(source)
    for revision in _revisions(source):
        path = _hub().try_to_load_from_cache(source, HUB_FILE, revision=revision)
        if isinstance(path, str) and (not pinned or file_digest(Path(path)) == pinned):
            return Path(path)
    return None


def _hub() -> ModuleType:
    """Imports the Hub's client, with its telemetry off."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # for its native helper, hf_xet
    import huggingface_hub
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True  # it reads the variable only once, and our caller may have imported it
    return huggingface_hub


def _ask_hub(source: str, request: Callable[[str], T], advice: str) -> T:
    """Gives the answer for the first revision that the Hub has."""
    causes = []
    for revision in _revisions(source):
        try:
            return request(revision)
        except Exception as error:  # its own kinds, and those of whichever HTTP client it uses
            causes.append(_cause_of(error))
            if not _was_answered(error):
                break
    # Not chained: the library's own messages may hold an address with a password.
    raise InputError(
        f"The pretrained weights {source} can't be downloaded from the Hugging Face Hub ({causes[0]}).\n"
        f"Run again when the Hub can be reached.\n{advice}"
    )


def _advice(source: str, other_ways: Sequence[str] | None = None) -> str:
    """Says how to go on with no download. A pinned file in the cache needs no setting, so it changes no plan."""
    encoder, revision = _encoder_with(source), _revisions(source)[0]
    bring = f"Or bring the weights: copy https://huggingface.co/{source}/resolve/{revision}/{HUB_FILE} to this machine"
    setting = (f"--set model.encoder={encoder.name} " if encoder else "") + "--set model.encoder_weights=FILE"
    without = "Or do without pretrained weights, which gives weaker results: --set model.encoder=none"
    if not _pinned_digest(source):
        return f"{bring}, and add {setting}\n{without}"
    place = Path(_hub().constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}", "snapshots", revision, HUB_FILE)
    lines = [f"{bring}, as {place}", *["The file that is there now is damaged, or is another one."] * place.exists()]
    usual = [f"Or keep that file elsewhere, and train this encoder alone: {setting}", without]
    return "\n".join([*lines, *(usual if other_ways is None else other_ways)])


def _was_answered(error: BaseException) -> bool:
    """Says whether a server refused. If none could be reached, another request would only double the wait."""
    if getattr(error, "response", None) is not None:
        return True
    return bool(error.__cause__ and _was_answered(error.__cause__))


def _cause_of(error: BaseException) -> str:
    """Finds the real cause. The Hub's library wraps a refused connection and a server's error in the same words."""
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return redacted(f"{type(error).__name__}: {first_line}")[:300].rstrip(". ")


def _tensors(content: bytes, origin: str) -> Tensors:
    import safetensors.numpy

    try:
        return safetensors.numpy.load(content)
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise InputError(
            f"{origin} is not a safetensors file of float32 or float16 weights ({error}).\n"
            f"Give model.encoder_weights timm's {HUB_FILE}."
        ) from error


def convert_weights(content: bytes, encoder: Encoder, channels: int, origin: str) -> dict[str, np.ndarray]:
    """Converts published weights, and gives them by the names that `named_weights` gives."""
    tensors = encoder.adapt({key: tensor.astype(np.float32) for key, tensor in _tensors(content, origin).items()})
    weights, first_layers = {}, [encoder.first_layer]
    if encoder.fine:
        first_layers.append(f"{FINE}_{encoder_named(encoder.fine.encoder).first_layer}")
    for key, tensor in tensors.items():
        layer, _, kind = key.rpartition(".")
        name = layer.replace(".", "_")
        if kind == "weight" and tensor.ndim == 4:
            kind, tensor = "kernel", tensor.transpose(2, 3, 1, 0)  # -> [height, width, in, out]
            if name in first_layers:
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
    """Shares each colour's filter among the channels that take it, so that a grey picture gives the same features."""
    colours = kernel.shape[2]
    if channels < colours:
        return np.repeat(kernel.sum(axis=2, keepdims=True) / channels, channels, axis=2)
    taken = np.arange(channels) % colours
    return kernel[:, :, taken] / np.bincount(taken)[taken, None].astype(np.float32)
