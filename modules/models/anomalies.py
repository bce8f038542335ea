"""The part of a network that marks what no good part has shown.

A frozen encoder describes each patch of the image. A patch is as odd as it is far from the nearest prototype, which is
the mean of some alike patches of good parts. Their number is fixed, and so are the network's size and latency.
Where defects are labelled, a patch that is near one of theirs counts as odder. Where none is, a U-Net may add the thin
lines and small spots that patches are too coarse for.
"""

from typing import Any

import keras
import tensorflow as tf
from keras import KerasTensor

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.description import FLAWS
from maskline.modules.models.encoder_parts import EncoderParts
from maskline.modules.models.encoders import ANOMALY_ENCODER, ANOMALY_PREFIX, PREFIX, encoder_named
from maskline.modules.models.layers import Parts, margin_of
from maskline.modules.models.transformer import NORM_EPSILON
from maskline.modules.preprocessing.geometry import PADDING

LEAST_DISTANCE = 1e-4  # squared; rounding errors decide anything smaller
# Within about this many cells of a region that the U-Net has found, its outline counts and the distance does not.
CELL, REACH, SUPPRESSION = 8, 7, 3.0
LINE_REACH = 15  # cells across the square in which the pieces of a line add up
DEFECT_PROTOTYPES, DEFECT_WEIGHT = 256, -0.2  # against 1 for the distance from the good parts
FUSION_NAME, FLAWS_NAME = f"{ANOMALY_PREFIX}fusion", f"{ANOMALY_PREFIX}flaws"


@keras.saving.register_keras_serializable("maskline")
class Resize(keras.layers.Layer):
    """Bilinear: to `size`, or else to the height and width of a second input."""

    def __init__(self, size: tuple[int, int] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.size = size and tuple(size)

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        return tf.image.resize(inputs[0], self.size or tf.shape(inputs[1])[1:3], "bilinear")

    def compute_output_shape(self, shapes: list[tuple]) -> tuple:
        return (shapes[0][0], None, None, shapes[0][3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "size": self.size}


@keras.saving.register_keras_serializable("maskline")
class NearestPrototype(keras.layers.Layer):
    """Gives the logarithm of each patch's squared distance from the nearest prototype, at a length of 1.

    The result is multiplied by `factor`.
    """

    def __init__(self, count: int, factor: float = 1.0, **options: Any) -> None:
        super().__init__(**options)
        self.count, self.factor = count, factor

    def build(self, shape: tuple) -> None:
        self.prototypes = self.add_weight((self.count, shape[-1]), "zeros", name="prototypes", trainable=False)

    def call(self, features: tf.Tensor) -> tf.Tensor:  # [batch, rows, columns, channels] -> [..., 1]
        features *= tf.math.rsqrt(tf.reduce_sum(tf.square(features), -1, keepdims=True) + NORM_EPSILON)
        products = tf.nn.conv2d(features, -2 * tf.transpose(self.prototypes)[None, None], 1, "VALID")
        nearest = tf.reduce_min(products + tf.reduce_sum(tf.square(self.prototypes), 1), -1, keepdims=True)
        return self.factor * tf.math.log(tf.maximum(nearest + 1, LEAST_DISTANCE))

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (*shape[:3], 1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "count": self.count, "factor": self.factor}


def flaw_strengths(logits: tf.Tensor) -> tf.Tensor:  # [batch, height, width, classes + flaws] -> [..., flaws]
    """Says how strongly each pixel shows a line, and a spot. Their logits are the U-Net's last.

    A long crack has no higher logits than a short, harmless scratch. So a line's pixels get the root of the sum of the
    positive logits around them.
    """
    lines, spots = logits[..., -2:-1], logits[..., -1:]
    cells = tf.nn.avg_pool2d(tf.nn.relu(lines), CELL, CELL, "SAME")
    sums = tf.nn.conv2d(cells, tf.fill([LINE_REACH, LINE_REACH, 1, 1], float(CELL**2)), 1, "SAME")
    roots = tf.image.resize(tf.sqrt(tf.nn.relu(sums)), tf.shape(lines)[1:3], "bilinear")  # rounding can go below 0
    return tf.concat([roots * tf.clip_by_value(lines, 0, 1), spots], -1)


@keras.saving.register_keras_serializable("maskline")
class AddFlaws(keras.layers.Layer):
    """Adds to the distances how far each kind of flaw's strength is above its floor."""

    def build(self, _: Any) -> None:
        self.gains, self.floors = (
            self.add_weight((len(FLAWS),), "zeros", name=name, trainable=False) for name in ("gains", "floors")
        )

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:  # [batch, height, width, 1], and [..., classes + flaws]
        above = tf.nn.relu(flaw_strengths(inputs[1]) - self.floors)
        return inputs[0] + tf.reduce_sum(self.gains * above, -1, keepdims=True)

    def compute_output_shape(self, shapes: list[tuple]) -> tuple:
        return shapes[0]


@keras.saving.register_keras_serializable("maskline")
class Fusion(keras.layers.Layer):
    """Turns distances into logits, and adds those of a U-Net if there is one. That also says which class it is."""

    def __init__(self, classes: int, background: int, **options: Any) -> None:
        super().__init__(**options)
        self.classes, self.background = classes, background

    def build(self, _: Any) -> None:
        # The floor keeps a U-Net that is sure of itself from hiding a kind of defect that it has never seen.
        self.gain, self.bias, self.floor = (
            self.add_weight((), "zeros", name=name, trainable=False) for name in ("gain", "bias", "floor")
        )

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:  # [batch, height, width, 1], and [..., classes]
        is_background, odds = tf.one_hot(self.background, self.classes), self.gain * inputs[0] + self.bias
        if len(inputs) == 1:
            return -odds * is_background
        logits = inputs[1]
        margin = margin_of(logits, self.background)[..., None]
        best = margin + logits[..., self.background : self.background + 1]
        nearby = tf.nn.max_pool2d(tf.nn.max_pool2d(margin, CELL, CELL, "SAME"), REACH, 1, "SAME")
        nearby = tf.image.resize(tf.nn.relu(nearby), tf.shape(margin)[1:3], "bilinear")
        odds += tf.maximum(margin, self.floor) - SUPPRESSION * nearby * tf.sigmoid(-margin)
        return (logits - best) * (1 - is_background) - odds * is_background

    def compute_output_shape(self, shapes: list[tuple]) -> tuple:
        return (*shapes[0][:3], self.classes)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "classes": self.classes, "background": self.background}


def patch_features(image: KerasTensor, config: ModelConfig, prefix: str = PREFIX) -> list[KerasTensor]:
    """Gives the stages whose patches are compared, which lie on one grid. The first stage sees only grain."""
    # With `encoder_weights`, no time is spent on drawing weights that are then replaced.
    shape = ModelConfig(encoder=ANOMALY_ENCODER, encoder_stages=4, frozen_stages=4, encoder_weights="given")
    resized = Resize(config.anomaly_size, name=f"{ANOMALY_PREFIX}input")([image])
    return encoder_named(ANOMALY_ENCODER).build(resized, EncoderParts(Parts(shape, PADDING), prefix=prefix)).stages[1:]


def prototypes_name(stage: int, of_defects: bool = False) -> str:
    return f"{ANOMALY_PREFIX}nearest{'_defect' * of_defects}{stage}"


def with_prototypes(
    image: KerasTensor,
    logits: KerasTensor | None,
    config: ModelConfig,
    classes: int,
    background: int,
    knows_defects: bool,
) -> keras.Model:
    """Builds the whole network. `logits` are a U-Net's, for the same `image`: of defects, or else of drawn flaws."""
    assert config.prototypes
    by_stage = []
    for stage, features in enumerate(patch_features(image, config, ANOMALY_PREFIX + PREFIX)):
        by_stage.append(NearestPrototype(config.prototypes, name=prototypes_name(stage))(features))
        if knows_defects:
            name = prototypes_name(stage, of_defects=True)
            by_stage.append(NearestPrototype(DEFECT_PROTOTYPES, DEFECT_WEIGHT, name=name)(features))
    distances = Resize(name=f"{ANOMALY_PREFIX}enlarge")(
        [keras.layers.Add(name=f"{ANOMALY_PREFIX}sum")(by_stage), image]
    )
    if logits is not None and not knows_defects:
        distances = AddFlaws(name=FLAWS_NAME)([distances, logits])
    inputs = [distances, logits] if knows_defects else [distances]
    return keras.Model(image, Fusion(classes, background, name=FUSION_NAME)(inputs), name="anomalies")
