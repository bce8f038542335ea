"""Looks at an unlabelled image: with the model, or with a pretrained encoder if there is none yet."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from maskline.modules.config.model import ModelConfig
from maskline.modules.data.decoding import nodata
from maskline.modules.data.decoding.pair_facts import picture_digest, thumbnail_of
from maskline.modules.data.decoding.rasters import Raster, UnreadableError
from maskline.modules.data.overlays import to_rgb
from maskline.modules.events import Listener
from maskline.modules.exports.training_summary import embedding_of
from maskline.modules.inference.bands import logits_in_bands
from maskline.modules.inference.decision import softmax
from maskline.modules.inference.model import Model
from maskline.modules.inference.resampling import at_working_size
from maskline.modules.inference.scenes import Scene
from maskline.modules.inference.unfamiliarity.examination import Examination
from maskline.modules.labelling.selection import Impression
from maskline.modules.models.encoders import encoder_named
from maskline.modules.models.pretrained import fetch_weights
from maskline.modules.planning.encoders import USUAL

Look = Callable[[Raster], Impression]
_SIDE = 192  # at which a pretrained encoder sees each image
_STEP = 2  # every second pixel says as much of the model's doubt


def by_model(model: Model) -> Look:
    def look(image: Raster) -> Impression:
        examination, card = Examination(model), model.card
        scene = at_working_size(Scene.of(image, card), card.geometry)
        presence, doubt, marked = np.full(len(card.classes), -np.inf), 0.0, 0.0
        for logits in logits_in_bands(examination.network, scene, card.geometry):
            logits = logits[:, ::_STEP, ::_STEP]
            presence = np.maximum(presence, (logits - logits[card.background]).max((1, 2)))
            probabilities = softmax(logits)
            doubt += float((1 - probabilities.max(0)).sum())
            marked += float((1 - probabilities[card.background]).sum()) + 0.01 * probabilities[0].size
        if not np.isfinite(presence).all():
            raise UnreadableError("makes the model answer NaN or infinity")
        thumbnail = thumbnail_of(image)
        tiles = np.array(examination.embeddings)
        embedding = embedding_of(tiles[None]) if len(tiles) else _of_thumbnail(thumbnail)
        return Impression(picture_digest(image), thumbnail, embedding.astype(np.float16), doubt / marked, presence)

    return look


def by_thumbnail(image: Raster) -> Impression:
    thumbnail = thumbnail_of(image)
    return Impression(picture_digest(image), thumbnail, _of_thumbnail(thumbnail).astype(np.float16))


def _of_thumbnail(thumbnail: bytes) -> np.ndarray:
    pixels = np.frombuffer(thumbnail, np.uint8).reshape(16, 2, 16, 2).mean((1, 3))
    return embedding_of((pixels - pixels.mean()).reshape(1, 1, -1))


def by_encoder(stated: ModelConfig, listener: Listener) -> Look:
    encoder = encoder_named(stated.encoder if stated.has_encoder else USUAL)
    config = ModelConfig.model_validate(
        {"encoder": encoder.name, "encoder_weights": stated.encoder_weights or encoder.weights}
    )
    weights = fetch_weights(str(config.encoder_weights), listener)

    import tensorflow as tf

    from maskline.modules.models.network import build_encoder, features_name
    from maskline.modules.training.setup.initial_weights import load_encoder

    network = build_encoder(config, 3)
    load_encoder(network, str(weights), config)
    run = tf.function(network, autograph=False).get_concrete_function(tf.TensorSpec([1, _SIDE, _SIDE, 3]))

    def look(image: Raster) -> Impression:
        small = Image.fromarray(to_rgb(nodata.filled(image))).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
        pixels = (np.asarray(small)[None] - np.array(encoder.mean)) / encoder.deviation
        features = run(tf.constant(pixels, tf.float32))[features_name(encoder.strides[-1])][0].numpy()
        return Impression(picture_digest(image), thumbnail_of(image), embedding_of(features).astype(np.float16))

    return look
