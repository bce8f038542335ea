"""A user's own network, held to what the rest of Maskline needs of one."""

import keras
import numpy as np

from maskline.modules.config.user_code import failure_of, users_function
from maskline.modules.errors import InputError
from maskline.modules.models.encoders import USERS_STRIDE
from maskline.modules.models.layers import CropLike, PadToMultiple

_CONTRACT = (
    "It must return a Keras model from [batch, height, width, channels] to logits of that height and width, one for "
    "each class. Begin the model with keras.Input((None, None, channels)), and end it without a softmax."
)


def users_network(name: str, channels: int, classes: int) -> keras.Model:
    """It takes images of any size. Theirs is given only sides that halve evenly."""
    image = keras.Input((None, None, channels), dtype="float32", name="image")
    padded = PadToMultiple(USERS_STRIDE, name="pad")(image)
    logits = _users_model(name, channels, classes)(padded)
    return keras.Model(image, CropLike(name="crop", dtype="float32")([logits, image]), name="custom")


def require_sound_network(name: str, channels: int, classes: int) -> None:
    """Tries it on one image, so that a mistake stops the run before it trains."""
    model, shape = _users_model(name, channels, classes), (2, 2 * USERS_STRIDE, 3 * USERS_STRIDE)
    if any(side for own in getattr(model, "inputs", None) or () for side in own.shape[1:3]):
        raise InputError(f"{name} takes images of only one size, {model.inputs[0].shape[1:3]}.\n{_CONTRACT}")
    try:
        logits = np.asarray(model(np.random.default_rng(0).normal(size=(*shape, channels)).astype(np.float32)))
    except Exception as error:  # whatever their layers raise
        raise failure_of(name, f"fails on images of the shape {(*shape, channels)}", error) from error
    if logits.shape != (*shape, classes):
        raise InputError(f"{name} gives the shape {logits.shape}, where {(*shape, classes)} is needed.\n{_CONTRACT}")
    if logits.min() >= 0 and np.allclose(logits.sum(-1), 1, atol=1e-4):
        raise InputError(f"{name} gives probabilities, not logits.\n{_CONTRACT}")


def _users_model(name: str, channels: int, classes: int) -> keras.Model:
    function = users_function(name)
    try:
        model = function(channels, classes)
        if isinstance(model, keras.Model) and not model.built:
            model(keras.Input((None, None, channels)))
    except Exception as error:  # whatever their function raises
        raise failure_of(name, f"fails for {channels} channels and {classes} classes", error) from error
    if not isinstance(model, keras.Model):
        raise InputError(f"{name} returned {type(model).__name__}, which is not a model of Keras 3.\n{_CONTRACT}")
    model.name = "own"  # weights are stored under it, and Keras's automatic names differ from build to build
    return model
