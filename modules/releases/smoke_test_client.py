"""The process that smoke_test.py starts. It uses nothing of Maskline, as a model must need nothing of it."""

import gc
import json
import os
import sys
from pathlib import Path

_SIZE = (48, 64)


def call() -> None:
    import numpy as np
    import tensorflow as tf

    folder = json.load(sys.stdin)
    card = json.loads(Path(folder, "assets.extra/maskline.json").read_bytes())
    signatures, classes = tf.saved_model.load(folder).signatures, len(card["classes"])
    usual = card["normalisation"]
    image = np.random.default_rng(0).normal(usual["mean"], usual["deviation"], (*_SIZE, card["channels"]))

    outputs = signatures["pixels"](image=image.astype(np.float32))
    masks, probabilities = [outputs["mask"].numpy()], outputs["probabilities"].numpy()
    if probabilities.shape != (*_SIZE, classes) or not np.allclose(probabilities.sum(axis=-1), 1, atol=1e-3):
        raise ValueError(f"it should give each pixel {classes} probabilities that add up to 1, but gave NaN or others")
    if card["dtype"] in ("uint8", "uint16") and card["channels"] <= 4:
        png = tf.io.encode_png(tf.saturate_cast(image, card["dtype"]))
        masks.append(tf.io.decode_png(signatures["serving_default"](image_bytes=png[None])["mask_bytes"][0])[..., 0])
    if any(tuple(mask.shape) != _SIZE or np.max(mask) >= classes for mask in masks):
        raise ValueError("its masks are not the size of the image, or hold a class that it doesn't have")


if __name__ == "__main__":
    gc.disable()  # TensorFlow's import makes millions of objects, and the process is short
    try:
        call()
    except Exception as error:
        print(f"{type(error).__name__}: {' '.join(str(error).split())[:500]}", flush=True)
        os._exit(1)
    os._exit(0)  # tearing TensorFlow down takes a second
