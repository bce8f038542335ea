"""What a model learns, and how its answers are read and judged. Training, prediction and the gate ask the task.

A task imports each of its parts only when it is asked for it, since `predict` must load no TensorFlow or SciPy.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from maskline.modules.config.model import ModelConfig
from maskline.modules.config.train import PlannedTrain
from maskline.modules.data.description import FLAWS, Description
from maskline.modules.exports.card import OBJECT_MAPS, Card
from maskline.modules.tasks.decoding import MaskBuilder

if TYPE_CHECKING:
    import keras

    from maskline.modules.tasks.counts import Truth

Loss = Callable[[Any, Any], Any]  # tensors of logits and of targets -> a scalar tensor
Proof = Literal["miou", "false_alarms", "rare_regions", "small_regions", "objects"]


class Task(Protocol):
    targets: tuple[str, ...]  # the fields of a record that hold the right answer
    needs_proof: frozenset[Proof]  # measures on which the gate wants proof that a new model is no worse

    is_supervised: bool  # whether it learns from labelled foreground

    def outputs(self, data: Description) -> Sequence[str]:
        """Names each output of the network that is trained."""

    def network(self, model: ModelConfig, card: Card) -> "keras.Model":
        """Builds the network that is exported, in float32."""

    def loss(self, config: PlannedTrain, data: Description, stride: int = 1) -> Loss:
        """Makes the loss, for a network that has one output for every `stride` pixels."""

    def decoder(self, card: Card, with_regions: bool = False) -> MaskBuilder:
        """Makes what turns one image's outputs, band by band, into its mask and regions."""

    def truth(self, labels: np.ndarray, data: Description) -> "Truth":
        """Prepares one image's labels, so that predictions can be counted against them."""


def plain_unet(model: ModelConfig, card: Card, outputs: int, encoded: bool = False) -> "keras.Model":
    """Builds the network that is trained, as it predicts: in float32, and with no dropout."""
    from maskline.modules.models.network import build_network

    model = model.with_settings({"compute_layout": "nhwc", "dropout": 0.0})
    return build_network(model, card.channels, outputs, padding=card.padding, encoded=encoded)


class Classes:
    """Semantic segmentation: each pixel gets one class."""

    targets: tuple[str, ...] = ("mask",)
    needs_proof: frozenset[Proof] = frozenset({"miou", "false_alarms", "rare_regions", "small_regions"})
    is_supervised = True

    def network(self, model: ModelConfig, card: Card) -> "keras.Model":
        from maskline.modules.models.anomalies import with_prototypes

        unet = plain_unet(model, card, len(card.outputs))
        if not model.prototypes:
            return unet
        return with_prototypes(unet.input, unet.output, model, len(card.classes), card.background, knows_defects=True)

    def outputs(self, data: Description) -> Sequence[str]:
        return data.class_names

    def loss(self, config: PlannedTrain, data: Description, stride: int = 1) -> Loss:
        from maskline.modules.tasks.losses import make_loss

        return make_loss(config, data, stride)

    def decoder(self, card: Card, with_regions: bool = False) -> MaskBuilder:
        return MaskBuilder(card, with_regions)

    def truth(self, labels: np.ndarray, data: Description) -> "Truth":
        from maskline.modules.tasks.counts import Truth

        return Truth(labels, data)


class Anomalies(Classes):
    """Learned from good parts alone: whatever none of them has shown is marked, as the first foreground class.

    If it has a U-Net, that learns from drawn flaws.
    """

    is_supervised = False

    def network(self, model: ModelConfig, card: Card) -> "keras.Model":
        import keras

        from maskline.modules.models.anomalies import with_prototypes

        unet = plain_unet(model, card, len(card.classes) + len(FLAWS)) if model.is_trained else None
        image = unet.input if unet else keras.Input((None, None, card.channels), dtype="float32", name="image")
        logits = unet.output if unet else None
        return with_prototypes(image, logits, model, len(card.classes), card.background, knows_defects=False)

    def outputs(self, data: Description) -> Sequence[str]:
        return (*data.class_names, *FLAWS)

    def loss(self, config: PlannedTrain, data: Description, stride: int = 1) -> Loss:
        from maskline.modules.tasks.losses import make_flaw_loss

        return make_flaw_loss(config, data, stride)


class Objects(Classes):
    """Instance segmentation. Beside its class, each pixel gets its depth in its object, and the way to the middle."""

    needs_proof: frozenset[Proof] = frozenset({"objects", "false_alarms"})

    def outputs(self, data: Description) -> Sequence[str]:
        return (*data.class_names, *OBJECT_MAPS)

    def loss(self, config: PlannedTrain, data: Description, stride: int = 1) -> Loss:
        from maskline.modules.tasks.losses import make_object_loss

        return make_object_loss(config, data, stride)

    def decoder(self, card: Card, with_regions: bool = False) -> MaskBuilder:
        from maskline.modules.tasks.objects import ObjectBuilder

        return ObjectBuilder(card, with_regions)

    def truth(self, labels: np.ndarray, data: Description) -> "Truth":
        from maskline.modules.tasks.matching import ObjectTruth

        return ObjectTruth(labels, data)


_TASKS: dict[str, Task] = {"classes": Classes(), "objects": Objects(), "anomalies": Anomalies()}


def task_of(subject: Description | Card) -> Task:
    return _TASKS[subject.task]
