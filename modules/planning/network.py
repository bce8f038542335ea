"""What kind of data and network a plan is for, and the decoder that suits them."""

import math

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.description import Description
from maskline.modules.planning.plan import Draft
from maskline.modules.preprocessing.detail import kept_iou
from maskline.modules.preprocessing.geometry import LEAST_WIDTH

# The settings that decide which weights a network has.
SHAPE_KEYS = {"encoder", "encoder_stages", "output_stride", "pixel_path", "depth", "width"}
_FEW_LABELS = 100
_KEPT_AT_A_STRIDE = 0.85  # above this IoU, twice the steps gain more than a logit for every pixel


def has_few_labels(data: Description) -> bool:
    return data.splits["train"] + data.splits["validation"] <= _FEW_LABELS


def is_photographs(data: Description) -> bool:
    """Of the kind that the encoders were pretrained on, as far as the survey can tell."""
    return (data.channels, data.dtype) == (3, "uint8") and not data.is_sparse


def is_frozen(model: ModelConfig) -> bool:
    return model.has_encoder and (model.frozen_stages or 0) >= (model.encoder_stages or 4)


def choose_decoder(draft: Draft, data: Description, scale: float, window: tuple[int, int], samples: float) -> None:
    model = draft.config.model
    if model.architecture != "unet":
        return
    if not model.has_encoder:
        depth = max(2, min(5, int(math.log2(min(window) / 8))))
        draft.choose(
            f"the network halves each image {depth} times, to see more around each pixel", {"model.depth": depth}
        )
        if samples > 1e5:
            draft.choose("there is enough time to train a wider network", {"model.width": 32})
        draft.choose("a narrow network learns faster in a short run", {"model.width": 16})
        return
    if samples > 1e5 and not draft.config.train.views:
        draft.choose("there is enough time to predict every pixel separately", {"model.output_stride": 1})
    (name, width), kept = data.thin_class, kept_iou(data, scale / 2)
    if width * scale < LEAST_WIDTH:
        reason = f"{name} is {width * scale:.1f} pixels wide as the network sees it"
        draft.choose(f"{reason}, so every pixel is predicted separately", {"model.output_stride": 1})
    reason = f"at every second pixel, the masks keep an mIoU of {kept:.2f} with their originals"
    if kept < _KEPT_AT_A_STRIDE and scale >= 1:
        draft.choose(f"{reason}, so every pixel is predicted separately", {"model.output_stride": 1})
    draft.choose(reason, {"model.output_stride": 2})
    if model.pixel_path:
        draft.choose("a narrow decoder is enough on these features, and learns quickly", {"model.width": 16})
    if is_frozen(model):
        draft.choose("a wider decoder, because it is the only part that is trained", {"model.width": 32})
    if samples > 5e4:
        draft.choose("there is enough time to train a wider decoder", {"model.width": 32})
    if len(data.classes) > 8:
        draft.choose(f"a wider decoder, to tell {len(data.classes)} classes apart", {"model.width": 32})
    draft.choose("a narrow decoder learns faster in a short run", {"model.width": 16})
