"""Random ResNet weights under timm's names and in PyTorch's layouts."""

import numpy as np
import safetensors.numpy

from tests.samples import random_for


def timm_weights(blocks=(2, 2, 2, 2), bottleneck=False):
    weights = {}

    def add(conv, norm, inputs, outputs, size):
        random = random_for(conv)
        weights[f"{conv}.weight"] = random.normal(0, (inputs * size**2) ** -0.5, (outputs, inputs, size, size))
        for kind, middle in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            weights[f"{norm}.{kind}"] = middle + random.uniform(-0.3, 0.3, outputs)

    add("conv1", "bn1", 3, 64, 7)
    channels = 64
    for stage, count in enumerate(blocks, start=1):
        for block in range(count):
            name, width, inputs = f"layer{stage}.{block}", 32 * 2**stage, channels
            steps = [(width, 1), (width, 3), (4 * width, 1)] if bottleneck else [(width, 3)] * 2
            for number, (outputs, size) in enumerate(steps, start=1):
                add(f"{name}.conv{number}", f"{name}.bn{number}", channels, outputs, size)
                channels = outputs
            if inputs != channels:
                add(f"{name}.downsample.0", f"{name}.downsample.1", inputs, channels, 1)
    return {name: array.astype(np.float32) for name, array in weights.items()}


def write_weights(path, weights):
    safetensors.numpy.save_file(weights, path)
    return path
