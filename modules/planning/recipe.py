"""Chooses how the network is trained: loss, sampling, rate, schedule and augmentation."""

from maskline.modules.data.description import Description
from maskline.modules.models.pretrained import RANDOM
from maskline.modules.planning.network import is_frozen, is_photographs
from maskline.modules.planning.plan import Draft
from maskline.modules.preprocessing.geometry import RARE_SHARE

# For each optimiser: rate, momentum, decay of squared gradients, weight decay.
_OPTIMISERS = {
    "sgd": (3e-2, 0.9, 0.0, 0.0),
    "rmsprop": (1e-3, 0.0, 0.9, 0.0),
    "centered_rmsprop": (1e-3, 0.0, 0.9, 0.0),
    "adam": (3e-3, 0.9, 0.999, 0.0),
    "adamw": (3e-3, 0.9, 0.999, 1e-2),
}
_LONG_RUN = 3000  # steps


def choose_loss(draft: Draft, data: Description) -> None:
    if data.is_sparse:
        reason = f"only {data.foreground_share:.2%} of the pixels are foreground, and Dice suits small regions"
        draft.choose(reason, {"train.loss": {"cross_entropy": 1.0, "dice": 2.0}})
    draft.choose(
        "cross-entropy learns quickly, and Dice makes small classes count as much as large ones",
        {"train.loss": {"cross_entropy": 1.0, "dice": 1.0}},
    )
    name, share = data.rarest_class
    rarest = f"the rarest class, {name}, is {share:.2%} of the pixels"
    if share >= RARE_SHARE:
        draft.choose(f"{rarest}, so no class needs to be shown more often", {"train.foreground_share": 0.0})
    aimed = 0.7 if data.is_sparse else 0.5
    draft.choose(f"{rarest}, so rare classes are shown more often", {"train.foreground_share": aimed})
    if len(data.classes) > 2:
        reason = "small classes weigh more in the loss, because every class counts alike in the score"
        draft.choose(reason, {"train.class_balance": 0.5})
    draft.choose("", {"train.class_balance": 0.0})


def choose_rate(draft: Draft, data: Description, steps: float) -> None:
    model, train = draft.config.model, draft.config.train
    rate, momentum, square_decay, weight_decay = _OPTIMISERS[train.optimiser]
    if is_frozen(model):
        draft.choose(
            "only the small decoder is trained, and it can learn at a high rate",
            {"train.learning_rate": round((1.5 if train.views else 2.5) * rate, 6)},
        )
    elif model.has_encoder:
        factor = 1.0 if model.encoder_weights == RANDOM else 0.3 if is_photographs(data) else 0.6
        settings = {"train.learning_rate": rate, "train.encoder_rate_factor": factor}
        reason = "the pretrained encoder learns more slowly than the decoder, so that it keeps what it knows"
        draft.choose(reason if factor < 1 else "the encoder starts from random weights, as the decoder does", settings)
        if steps < _LONG_RUN and weight_decay:
            draft.choose(
                "in so few steps, weight decay would cost time and change nothing", {"train.weight_decay": 0.0}
            )
    draft.choose(f"the usual learning rate for {train.optimiser}", {"train.learning_rate": rate})
    draft.choose(
        "", {"train.momentum": momentum, "train.square_decay": square_decay, "train.weight_decay": weight_decay}
    )
    draft.choose("the learning rate falls smoothly until training ends", {"train.schedule": "cosine"})


def choose_augmentation(draft: Draft, data: Description, passes: float) -> None:
    shapes = {name: shape for name, shape in zip(data.class_names, data.shapes, strict=False) if shape.images}
    left = next((name for name, shape in shapes.items() if shape.left_share > 0.9), None)
    right = next((name for name, shape in shapes.items() if shape.left_share < 0.1), None)
    if left and right:
        draft.choose(
            f"{left} lies on the left and {right} on the right, so mirroring would confuse them",
            {"train.augment.flip_horizontal": False},
        )
    draft.choose(
        "training also sees mirrored images; turn this off if left and right matter",
        {"train.augment.flip_horizontal": True},
    )

    if upright := next((name for name, shape in shapes.items() if abs(shape.top_share - 0.5) > 0.3), None):
        draft.choose(
            f"{upright} is mostly at the top or at the bottom, so images stay upright",
            {"train.augment.flip_vertical": False},
        )
    elif is_photographs(data):
        draft.choose(
            "these look like ordinary photos, which are rarely upside down", {"train.augment.flip_vertical": False}
        )
    draft.choose(
        "training also sees images upside down; turn this off if up and down matter",
        {"train.augment.flip_vertical": True},
    )

    strong, often = passes > 30, f"about {passes:,.0f} times" if passes >= 2 else "only once or twice"
    if draft.config.train.views:  # the same every week, or all images would be encoded again
        strong, often = True, "many times"
    # Beyond ordinary pictures, a pixel's value is a measurement, and may be what tells the classes apart.
    light = (0.4 if strong else 0.2) if data.dtype == "uint8" and data.channels in (1, 3) else 0.1
    draft.choose(
        f"{'strong' if strong else 'mild'} random changes to the images, because training sees each {often}",
        {
            "train.augment.zoom": 0.3 if strong else 0.2,
            "train.augment.brightness": light,
            "train.augment.contrast": light,
        },
    )
