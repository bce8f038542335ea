"""What a model learns, and how its answers are read and judged. Training, prediction and the gate ask the task.

A task imports each of its parts only when it is asked for it, since `predict` must load no TensorFlow or SciPy.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from maskline.modules.config.train import PlannedTrain
from maskline.modules.data.description import Description
from maskline.modules.exports.card import Card
from maskline.modules.tasks.decoding import MaskBuilder

if TYPE_CHECKING:
    from maskline.modules.tasks.counts import Truth

Loss = Callable[[Any, Any], Any]  # tensors of logits and of targets -> a scalar tensor
Proof = Literal["miou", "false_alarms", "rare_regions", "small_regions"]


class Task(Protocol):
    targets: tuple[str, ...]  # the fields of a record that hold the right answer
    needs_proof: frozenset[Proof]  # measures on which the gate wants proof that a new model is no worse

    def outputs(self, data: Description) -> Sequence[str]:
        """Names each channel of the network's output."""

    def loss(self, config: PlannedTrain, data: Description, stride: int = 1) -> Loss:
        """Makes the loss, for a network that has one output for every `stride` pixels."""

    def decoder(self, card: Card, with_regions: bool = False) -> MaskBuilder:
        """Makes what turns one image's outputs, band by band, into its mask and regions."""

    def truth(self, mask: np.ndarray, data: Description) -> "Truth":
        """Prepares one image's labels, so that predictions can be counted against them."""


class Classes:
    """Semantic segmentation: each pixel gets one class."""

    targets: tuple[str, ...] = ("mask",)
    needs_proof: frozenset[Proof] = frozenset({"miou", "false_alarms", "rare_regions", "small_regions"})

    def outputs(self, data: Description) -> Sequence[str]:
        return data.class_names

    def loss(self, config: PlannedTrain, data: Description, stride: int = 1) -> Loss:
        from maskline.modules.tasks.losses import make_loss

        return make_loss(config, data, stride)

    def decoder(self, card: Card, with_regions: bool = False) -> MaskBuilder:
        return MaskBuilder(card, with_regions)

    def truth(self, mask: np.ndarray, data: Description) -> "Truth":
        from maskline.modules.tasks.counts import Truth

        return Truth(mask, data)


_TASKS: dict[str, Task] = {"classes": Classes()}


def task_of(subject: Description | Card) -> Task:
    return _TASKS[subject.task]
