"""Which layers and layer options the ONNX writer translates. It refuses all others, so that none is silently lost."""

from typing import Any

from keras import layers

from maskline.modules.exports.export_file import ExportError
from maskline.modules.models import transformer
from maskline.modules.models.layers import BatchNorm, ConcatenatedReLU, CropLike, Enlarge, FromOneLogit, PadToMultiple

_CONVOLUTION = ("kernel_size", "strides", "padding", "use_bias", "activation")
# Every other option must have its default. A subclass may compute something else, so it needs its own entry.
_TRANSLATED: dict[type, tuple[str, ...]] = {
    layers.Conv2D: (*_CONVOLUTION, "filters", "dilation_rate", "groups"),
    layers.Conv2DTranspose: (*_CONVOLUTION, "filters"),
    layers.SeparableConv2D: (*_CONVOLUTION, "filters", "dilation_rate", "depth_multiplier"),
    layers.DepthwiseConv2D: (*_CONVOLUTION, "dilation_rate", "depth_multiplier"),
    layers.MaxPooling2D: ("pool_size", "strides", "padding"),
    layers.BatchNormalization: ("epsilon",),
    BatchNorm: ("epsilon",),
    layers.GroupNormalization: ("groups", "epsilon"),
    layers.Activation: ("activation",),
    layers.LeakyReLU: ("negative_slope",),
    layers.PReLU: ("shared_axes",),
    layers.Add: (),
    layers.Concatenate: (),
    layers.UpSampling2D: ("size", "interpolation"),
    layers.ZeroPadding2D: ("padding",),
    ConcatenatedReLU: ("axis",),
    FromOneLogit: (),
    Enlarge: ("factor",),
    PadToMultiple: ("multiple",),
    CropLike: ("axis",),
    transformer.ToTokens: (),
    transformer.ToGrid: ("skipped",),
    transformer.Embedding: ("side", "largest_side"),
    transformer.LayerNorm: (),
    transformer.Scale: (),
    transformer.Linear: ("width", "gelu", "initialiser"),
    transformer.Attention: ("heads",),
}
_ONLY_FOR_TRAINING = ("trainable", "momentum", "synchronized", "_initializer", "_regularizer", "_constraint")


def require_translatable(layer: Any) -> None:
    if type(layer) not in _TRANSLATED:
        raise refusal(layer, f"the type {type(layer).__name__}")
    options = layer.get_config()
    plain = type(layer)(**{key: options[key] for key in ("name", *_TRANSLATED[type(layer)])}).get_config()
    if "axis" in options:  # it must be that of the channels, which has two numbers
        plain["axis"] = 3 if options["axis"] == 3 else -1
    if getattr(layer, "output_padding", None) is not None:  # Keras leaves it out of the config
        options["output_padding"] = layer.output_padding
    for key, value in options.items():
        if value != plain.get(key) and not key.endswith(_ONLY_FOR_TRAINING):
            raise refusal(layer, f"{key}={layer.dtype_policy.name if key == 'dtype' else value}")


def refusal(layer: Any, finding: str) -> ExportError:
    return ExportError(f"the layer {layer.name} has {finding}, which Maskline can't write as ONNX")
