"""The Trainer's run_fn. TFX reloads this module, so it holds no classes and no state."""

from typing import Any

import keras
import tensorflow as tf

from maskline.modules.config.schema import Config
from maskline.modules.data.description import Description
from maskline.modules.fingerprint import fingerprint
from maskline.modules.models.unet import build_unet
from maskline.modules.preprocessing.geometry import working_size
from maskline.modules.preprocessing.pixels import normalise
from maskline.modules.serving.card import Card, Geometry, Normalisation
from maskline.modules.serving.export import export_model
from maskline.modules.training import inputs
from maskline.modules.training.loop import train
from maskline.modules.training.plan import make_plan


def run_fn(arguments: Any) -> None:
    config = Config.model_validate(arguments.custom_config["settings"])
    description = Description.model_validate(arguments.hyperparameters)
    plan = make_plan(config, description)
    size = working_size(description, plan.model.input_size)
    mean, deviation = inputs.read_normalisation(arguments.train_files)
    keras.utils.set_random_seed(plan.seed)

    def prepare(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image, mask = inputs.parse(record, description, size)
        return normalise(image, mean, deviation), mask

    batches = inputs.endless(inputs.read_records(arguments.train_files), description, plan.seed).map(prepare)
    batches = batches.batch(plan.train.batch_size, drop_remainder=True).prefetch(2)
    validation = inputs.read_records(arguments.eval_files).map(prepare).batch(plan.train.batch_size)
    strategy = tf.distribute.OneDeviceStrategy("/gpu:0" if tf.config.list_logical_devices("GPU") else "/cpu:0")
    with strategy.scope():
        network = build_unet(plan.model, description.channels, len(description.classes))
    network.set_weights(train(strategy, network, batches, validation, plan, description.class_names))

    card = Card.describing(
        description,
        geometry=Geometry(height=size[0], width=size[1]),
        normalisation=Normalisation(mean=mean, deviation=deviation),
        fingerprint=fingerprint(description.digest, config),
    )
    export_model(network, card, arguments.serving_model_dir)
