"""A PyTorch U-Net on a pretrained ResNet-18, trained for a fixed time: the peer that Maskline is compared with.

python benchmarks/pytorch_peer.py PAIRS_CSV --seconds 300 --size 160 160

It runs on the CPU, in an environment of its own: pip install torch==2.13.0 numpy pillow safetensors huggingface-hub

against_peer.py writes the CSV file. Its columns are `image`, `mask` and `split`, with paths relative to the file. A
mask holds class indices, and 255 where it is ignored. The last line of output is JSON.
"""

import argparse
import csv
import json
import math
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

IGNORE = 255
MEAN, DEVIATION = (124, 116, 104), (58.4, 57.1, 57.4)  # ImageNet's, which the weights expect
STRIDE = 32  # the encoder halves each side five times
WARM_UP = 0.05  # of the time
AIMED_SHARE = 0.5  # of the patches
# Without these instructions bfloat16 is emulated, which is slower than float32.
BFLOAT16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def conv_and_norm(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)


class ResidualBlock(nn.Module):
    """The attributes here and in ResNet18 are named as in the weights' file."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = conv_and_norm(inputs, outputs, stride=stride)
        self.conv2, self.bn2 = conv_and_norm(outputs, outputs)
        self.downsample = nn.Sequential(*conv_and_norm(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        inner = self.bn1(self.conv1(features)).relu_()
        return (self.bn2(self.conv2(inner)) + self.downsample(features)).relu_()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_and_norm(3, 64, 7, 2)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(ResidualBlock(inputs, outputs), ResidualBlock(outputs, outputs))
            for inputs, outputs in pairwise((64, 64, 128, 256, 512))
        )
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        self.load_state_dict({name: value for name, value in weights.items() if not name.startswith("fc.")})

    def forward(self, images: Tensor) -> list[Tensor]:
        stem = self.bn1(self.conv1(images)).relu_()
        stages = [stem, self.layer1(functional.max_pool2d(stem, 3, 2, 1))]
        for layer in (self.layer2, self.layer3, self.layer4):
            stages.append(layer(stages[-1]))
        return stages


class UNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.encoder = ResNet18()
        self.decoder = nn.ModuleList(
            nn.Sequential(
                *conv_and_norm(below + skip, width), nn.ReLU(True), *conv_and_norm(width, width), nn.ReLU(True)
            )
            for (below, width), skip in zip(pairwise((512, 256, 128, 64, 32, 16)), (256, 128, 64, 64, 0), strict=True)
        )
        self.head = nn.Conv2d(16, classes, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        *skips, features = self.encoder(images)
        for block in self.decoder:
            features = functional.interpolate(features, scale_factor=2)
            features = block(torch.cat([features, skips.pop()], 1) if skips else features)
        return self.head(features)


def read_image(path: Path, options: argparse.Namespace) -> tuple[Image.Image, tuple[int, int]]:
    """The image at the size that the network works at, and the height and width that it had."""
    image = Image.open(path).convert("RGB")
    own_size = image.height, image.width
    height, width = options.size or (max(1, round(side * options.scale / STRIDE)) * STRIDE for side in own_size)
    return image.resize((width, height), Image.Resampling.BILINEAR), own_size


def normalise(pixels: np.ndarray) -> Tensor:
    """From [batch, height, width, 3]. The channels stay last in memory, where convolutions are quickest."""
    return ((torch.tensor(pixels) - torch.tensor(MEAN)) / torch.tensor(DEVIATION)).permute(0, 3, 1, 2)


class Sampler:
    """Draws augmented batches. The pairs are kept in memory, so that training never waits for a file."""

    def __init__(self, pairs: list[tuple[Path, Path]], options: argparse.Namespace) -> None:
        self.options = options
        self.images = [read_image(image, options)[0] for image, _ in pairs]
        self.masks = [
            Image.open(mask).resize(image.size, Image.Resampling.NEAREST)
            for image, (_, mask) in zip(self.images, pairs, strict=True)
        ]
        counts = np.array([mask.histogram()[:IGNORE] for mask in self.masks])  # [pair, class]
        present, commonest = np.flatnonzero(counts.any(axis=0)).tolist(), counts.sum(axis=0).argmax()
        self.classes = max(present) + 1
        self.pairs_with = {label: np.flatnonzero(counts[:, label]).tolist() for label in present if label != commonest}
        self.queue: list[int] = []

    def batch(self) -> tuple[Tensor, Tensor]:
        images, masks = zip(*(self.sample() for _ in range(self.options.batch_size)), strict=True)
        return normalise(np.stack(images)), torch.tensor(np.stack(masks)).long()

    def choose(self) -> tuple[int, np.ndarray]:
        """A pair, and the x and y of a point in it. Aimed patches favour no class, so rare ones are seen often."""
        if self.options.patch and random.random() < AIMED_SHARE:
            label = random.choice(list(self.pairs_with))
            index = random.choice(self.pairs_with[label])
            points = np.argwhere(label == np.asarray(self.masks[index]).T)
            return index, points[random.randrange(len(points))]
        self.queue = self.queue or random.sample(range(len(self.images)), len(self.images))
        index = self.queue.pop()
        return index, np.random.uniform(0, self.images[index].size)

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        index, point = self.choose()
        image, mask = self.images[index], self.masks[index]
        size = (self.options.patch, self.options.patch) if self.options.patch else image.size
        window = np.array(size) * random.uniform(0.8, 1.2)
        # The window stays inside the image. If it is the larger of the two, the image stays inside it.
        room = image.size - window
        corner = np.clip(point - window * np.random.uniform(0.2, 0.8, 2), np.minimum(room, 0), np.maximum(room, 0))
        box = (*corner, *(corner + window))
        pixels = np.asarray(
            image.transform(size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR, fillcolor=MEAN)
        )
        labels = np.asarray(mask.transform(size, Image.Transform.EXTENT, box, fillcolor=IGNORE))
        axes = [axis for axis in ((0, 1) if self.options.flip_vertically else (1,)) if random.random() < 0.5]
        brightness = np.float32(random.uniform(0.8, 1.2))
        return np.flip(pixels * brightness, axes).clip(0, 255), np.flip(labels, axes)


def loss_of(logits: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy, plus the Dice loss of each class that is in the batch."""
    # With the classes first in memory, the softmax and the sums run along whole rows of pixels.
    log_probabilities = logits.to(torch.float32, memory_format=torch.contiguous_format).log_softmax(1)
    truth = (masks[:, None] == torch.arange(logits.shape[1])[:, None, None]).float()
    predicted = log_probabilities.exp() * (masks[:, None] != IGNORE)
    overlap, true, marked = (values.sum((0, 2, 3)) for values in (predicted * truth, truth, predicted))
    dice = (1 - 2 * overlap / (true + marked + 1)) * (true > 0)
    cross_entropy = functional.nll_loss(log_probabilities, masks, ignore_index=IGNORE, reduction="sum")
    return cross_entropy / true.sum().clamp(min=1) + dice.sum() / (true > 0).sum().clamp(min=1)


def train(model: UNet, sampler: Sampler, seconds: float, rate: float) -> int:
    """Returns the number of steps. The schedule follows the clock, so it ends with the budget on any machine."""
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    def step(progress: float) -> None:
        optimiser.param_groups[0]["lr"] = rate * min(1, progress / WARM_UP) * (1 + math.cos(math.pi * progress)) / 2
        images, masks = sampler.batch()
        with torch.autocast("cpu", torch.bfloat16, enabled=BFLOAT16):
            logits = model(images)
        loss_of(logits, masks).backward()
        optimiser.step()
        optimiser.zero_grad()

    step(0)  # prepares the kernels, which is start-up and so is not timed
    started, steps = time.monotonic(), 0
    while (progress := (time.monotonic() - started) / seconds) < 1:
        step(progress)
        steps += 1
    return steps


def fold_norms(model: UNet) -> None:
    """Merges each batch normalisation into the convolution before it, as an exported model would."""
    for module in list(model.eval().modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
            if isinstance(norm, nn.BatchNorm2d):
                setattr(module, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())


def predict(model: UNet, images: list[Path], outputs: list[Path], options: argparse.Namespace) -> float:
    """Writes each image's mask at the image's own size. Returns the files a second."""
    dtype = torch.bfloat16 if BFLOAT16 else torch.float32
    fold_norms(model)
    model.to(dtype, memory_format=torch.channels_last)

    @torch.inference_mode()
    def write_mask(path: Path, output: Path) -> None:
        image, own_size = read_image(path, options)
        logits = model(normalise(np.asarray(image)[None]).to(dtype)).float().contiguous()
        labels = functional.interpolate(logits, own_size, mode="bilinear")[0].max(0).indices  # quicker than argmax
        Image.fromarray(labels.byte().numpy()).save(output, compress_level=1)

    # Each core takes an image of its own, as in `maskline predict`.
    with ThreadPoolExecutor(torch.get_num_threads(), initializer=torch.set_num_threads, initargs=(1,)) as pool:
        pool.submit(write_mask, images[0], outputs[0]).result()  # start-up is not timed
        started = time.monotonic()
        list(pool.map(write_mask, images, outputs))
        return len(images) / (time.monotonic() - started)


def score(masks: list[Path], outputs: list[Path], score_class: int | None) -> float:
    """IoU, from one confusion matrix over all images. As in Maskline, the mean is of the classes that occur."""
    confusion = np.zeros((256, 256), np.int64)  # [true class, predicted class]
    for mask, output in zip(masks, outputs, strict=True):
        cells = np.asarray(Image.open(mask), np.int64) * 256 + np.asarray(Image.open(output))
        confusion += np.bincount(cells.ravel(), minlength=confusion.size).reshape(confusion.shape)
    confusion[IGNORE] = 0
    hits, true, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    iou = hits / np.maximum(true + predicted - hits, 1)
    return float(iou[true > 0].mean() if score_class is None else iou[score_class])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs", type=Path, help="the CSV file")
    sizes = parser.add_mutually_exclusive_group(required=True)
    sizes.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="resize whole images to this")
    sizes.add_argument("--patch", type=int, help="train on square crops with this side, and predict whole images")
    parser.add_argument("--scale", type=float, default=1, help="with --patch: first resize the images by this factor")
    parser.add_argument("--flip-vertically", action="store_true", help="for images that have no top and bottom")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rate", type=float, default=1e-3, help="the highest learning rate")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--score-class", type=int, help="score the IoU of the class with this index, not the mean")
    options = parser.parse_args()
    if any(side % STRIDE for side in options.size or [options.patch]):
        parser.error(f"--size and --patch must be multiples of {STRIDE}")
    if options.size and options.scale != 1:
        parser.error("--scale goes with --patch, not with --size")
    return options


def main() -> None:
    options = parse_options()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(options.seed)
    rows, folder = list(csv.DictReader(options.pairs.read_text().splitlines())), options.pairs.parent
    # The peer chooses no checkpoint and no threshold, so it can learn from the validation pairs too.
    sampler = Sampler(
        [(folder / row["image"], folder / row["mask"]) for row in rows if row["split"] != "test"], options
    )
    model = UNet(sampler.classes).to(memory_format=torch.channels_last)
    steps = train(model, sampler, options.seconds, options.rate)

    images, masks = ([folder / row[column] for row in rows if row["split"] == "test"] for column in ("image", "mask"))
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, f"{number}.png") for number in range(len(images))]
        speed = predict(model, images, outputs, options)
        result = score(masks, outputs, options.score_class)
    print(json.dumps({"score": round(result, 4), "steps": steps, "files_to_masks_per_second": round(speed, 1)}))


if __name__ == "__main__":
    main()
