"""How far an encoder's features are from timm's, in float32, at each stage.

python benchmarks/encoder_parity.py PYTHON_WITH_TIMM [resnet18 ...]
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import keras
import numpy as np

from maskline.modules.config.model import ModelConfig
from maskline.modules.events import ignore
from maskline.modules.models.encoders.pretrained import HUB_MODELS, fetch_weights
from maskline.modules.models.network import build_network
from maskline.modules.training.setup.initial_weights import load_encoder

IN_TIMM = """
import sys, numpy, timm, torch
model = timm.create_model(sys.argv[1], pretrained=True, features_only=True).eval()
with torch.no_grad():
    levels = model(torch.from_numpy(numpy.load("images.npy")).permute(0, 3, 1, 2))
numpy.savez("features.npz", *(level.permute(0, 2, 3, 1).numpy() for level in levels))
"""


def our_features(encoder: str, images: np.ndarray) -> list[np.ndarray]:
    config = ModelConfig.model_validate({"encoder": encoder, "encoder_stages": 4, "output_stride": 2, "width": 4})
    network = build_network(config, 3, 2)
    load_encoder(network, str(fetch_weights(HUB_MODELS[encoder], ignore)), config)
    prefixes = ["encoder_act1", *(f"encoder_layer{stage}" for stage in range(1, 5))]
    levels = [[layer for layer in network.layers if layer.name.startswith(prefix)][-1].output for prefix in prefixes]
    return [level.numpy() for level in keras.Model(network.input, levels)(images)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python")
    parser.add_argument("encoders", nargs="*", default=list(HUB_MODELS))
    options = parser.parse_args()
    images = np.random.default_rng(0).normal(size=(2, 160, 224, 3)).astype(np.float32)
    for name in options.encoders:
        with tempfile.TemporaryDirectory() as folder:
            np.save(Path(folder, "images.npy"), images)
            subprocess.run([options.python, "-c", IN_TIMM, HUB_MODELS[name].partition("/")[2]], cwd=folder, check=True)
            pairs = zip(our_features(name, images), np.load(Path(folder, "features.npz")).values(), strict=True)
            print(name, *(f"{np.abs(ours - theirs).max():.1e}" for ours, theirs in pairs))
