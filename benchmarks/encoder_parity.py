"""How far each encoder's features are from timm's, in float32, at each stride.

python benchmarks/encoder_parity.py PYTHON_WITH_TIMM [resnet18 ...]
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from maskline.modules.config.model import ModelConfig
from maskline.modules.events import ignore
from maskline.modules.models.encoders import all_encoders, encoder_named
from maskline.modules.models.network import build_encoder, features_name
from maskline.modules.models.pretrained import fetch_encoder
from maskline.modules.training.setup.job_planner import load_encoder

IN_TIMM = """
import sys, numpy, timm, torch
torch.set_grad_enabled(False)
images = torch.from_numpy(numpy.load("images.npy")).permute(0, 3, 1, 2)
if "dinov2" in sys.argv[1]:  # its patches of 14 pixels stand for our 16
    model = timm.create_model(sys.argv[1], pretrained=True, dynamic_img_size=True).eval()
    shrunk = torch.nn.functional.interpolate(images, [side * 14 // 16 for side in images.shape[2:]], mode="bilinear")
    levels = {16: torch.cat(model.forward_intermediates(shrunk, [2, 5, 8, 11], norm=True, intermediates_only=True), 1)}
else:
    model = timm.create_model(sys.argv[1], pretrained=True, features_only=True).eval()
    levels = dict(zip(model.feature_info.reduction(), model(images)))
numpy.savez("features.npz", **{str(stride): level.permute(0, 2, 3, 1).numpy() for stride, level in levels.items()})
"""


def our_features(encoder: str, images: np.ndarray) -> dict[str, np.ndarray]:
    config = ModelConfig(encoder=encoder, encoder_weights=encoder_named(encoder).weights)  # type: ignore[call-arg]
    network = build_encoder(config, 3)
    load_encoder(network, fetch_encoder(config, ignore), config)
    return {name: features.numpy() for name, features in network(images).items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python")
    parser.add_argument("encoders", nargs="*", default=[name for name, one in all_encoders().items() if not one.fine])
    options = parser.parse_args()
    images = np.random.default_rng(0).normal(size=(2, 160, 224, 3)).astype(np.float32)
    for name in options.encoders:
        with tempfile.TemporaryDirectory() as folder:
            np.save(Path(folder, "images.npy"), images)
            in_timm = encoder_named(name).weights.partition("/")[2]
            subprocess.run([options.python, "-c", IN_TIMM, in_timm], cwd=folder, check=True)
            ours, theirs = our_features(name, images), np.load(Path(folder, "features.npz"))
            gaps = {stride: np.abs(ours[features_name(int(stride))] - theirs[stride]).max() for stride in theirs}
            print(name, *(f"{stride}: {gap:.1e}" for stride, gap in gaps.items()), sep="   ")
