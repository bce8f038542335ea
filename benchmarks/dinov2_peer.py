"""A PyTorch decoder on a frozen DINOv2-small, trained for a fixed time: the stronger peer where labels are few.

python benchmarks/dinov2_peer.py PAIRS_CSV --seconds 100 --size 224 224

It needs the environment of pytorch_peer.py, and timm. It reads the same CSV file, and prints the same JSON.
The encoder runs once on each image and, while time allows, on its mirror image. That counts as training time.
"""

import argparse
import csv
import json
import math
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from pytorch_peer import WARM_UP, conv_and_norm, loss_of, normalise, read_image, score
from torch import Tensor, nn
from torch.nn import functional

ENCODER = "vit_small_patch14_dinov2.lvd142m"
PATCH = 14  # pixels for each of the encoder's features
BLOCKS = (5, 8, 11)  # whose outputs the decoder gets
WINDOW = 12  # features along each side of a training sample
ENCODING_SHARE = 0.55  # of the time, at most
View = tuple[Tensor, Tensor, Tensor]  # pixels [3, height, width], features [channels, rows, columns], mask


def block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(*conv_and_norm(inputs, outputs, kernel, stride), nn.ReLU(True))


class Decoder(nn.Module):
    """The features say what is there. Two convolutions on the pixels say where its outline is."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.deep = nn.Sequential(nn.Dropout2d(0.1), block(channels, 128, 1), block(128, 64))
        self.halved, self.quartered = block(3, 16, stride=2), block(16, 32, stride=2)
        self.middle, self.fine, self.head = block(64 + 32, 32), block(32 + 16, 24), nn.Conv2d(24, classes, 1)

    def forward(self, pixels: Tensor, features: Tensor) -> Tensor:
        halved = self.halved(pixels)
        features = self.deep(features)
        for skip, layer in ((self.quartered(halved), self.middle), (halved, self.fine)):
            features = layer(torch.cat([functional.interpolate(features, skip.shape[2:], mode="bilinear"), skip], 1))
        return self.head(features)


@torch.no_grad()
def encode(encoder: nn.Module, pixels: Tensor) -> Tensor:
    return torch.cat(encoder.forward_intermediates(pixels, indices=list(BLOCKS), norm=True, intermediates_only=True), 1)


def encode_views(encoder: nn.Module, pairs: list[tuple[Path, Path]], options: argparse.Namespace) -> list[View]:
    views, deadline = [], time.monotonic() + ENCODING_SHARE * options.seconds
    for mirrored in (False, True):
        for image_file, mask_file in random.sample(pairs, len(pairs)):
            image = read_image(image_file, options)[0]
            arrays = [np.asarray(image), np.asarray(Image.open(mask_file).resize(image.size, Image.Resampling.NEAREST))]
            colours, mask = (array[:, ::-1].copy() if mirrored else array for array in arrays)
            pixels = normalise(colours[None])
            views.append((pixels[0].half(), encode(encoder, pixels)[0].half(), torch.tensor(mask)))
            if time.monotonic() > deadline:
                return views
    return views


def window_of(view: View) -> View:
    pixels, features, mask = view
    # Clipped, so that the borders are seen as often as the middle.
    top, left = (
        int(np.clip(random.randrange(side) - WINDOW // 2, 0, max(0, side - WINDOW))) for side in features.shape[1:]
    )
    rows, columns = (slice(PATCH * start, PATCH * (start + WINDOW)) for start in (top, left))
    return pixels[:, rows, columns], features[:, top : top + WINDOW, left : left + WINDOW], mask[rows, columns]


def train(decoder: Decoder, views: list[View], seconds: float, options: argparse.Namespace) -> int:
    optimiser = torch.optim.AdamW(decoder.parameters(), fused=True)
    started, steps = time.monotonic(), 0
    while (progress := (time.monotonic() - started) / seconds) < 1:
        rate = options.rate * min(1, progress / WARM_UP) * (1 + math.cos(math.pi * progress)) / 2
        optimiser.param_groups[0]["lr"] = rate
        samples = map(window_of, random.choices(views, k=options.batch_size))
        pixels, features, masks = map(torch.stack, zip(*samples, strict=True))
        logits = decoder(*(part.to(torch.float32, memory_format=torch.channels_last) for part in (pixels, features)))
        loss_of(functional.interpolate(logits, masks.shape[1:], mode="bilinear"), masks.long()).backward()
        optimiser.step()
        optimiser.zero_grad()
        steps += 1
    return steps


def predict(
    encoder: nn.Module, decoder: Decoder, images: list[Path], outputs: list[Path], options: argparse.Namespace
) -> float:
    """Writes each image's mask at the image's own size. Returns the files a second."""

    @torch.inference_mode()
    def write_mask(path: Path, output: Path) -> None:
        image, size = read_image(path, options)
        pixels = normalise(np.asarray(image)[None])
        logits = decoder(pixels, encode(encoder, pixels)).contiguous()
        labels = functional.interpolate(logits, size, mode="bilinear")[0].max(0).indices
        Image.fromarray(labels.byte().numpy()).save(output, compress_level=1)

    # Each core takes an image of its own, as in `maskline predict`.
    with ThreadPoolExecutor(torch.get_num_threads(), initializer=torch.set_num_threads, initargs=(1,)) as pool:
        started = time.monotonic()
        list(pool.map(write_mask, images, outputs))
        return len(images) / (time.monotonic() - started)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs", type=Path, help="the CSV file")
    parser.add_argument("--size", type=int, nargs=2, default=(224, 224), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rate", type=float, default=4e-3, help="the highest learning rate")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--score-class", type=int, help="score the IoU of the class with this index, not the mean")
    options = parser.parse_args()
    if any(side % PATCH for side in options.size):
        parser.error(f"--size must be multiples of {PATCH}")
    return options


def main() -> None:
    options = parse_options()
    for seed in (random.seed, torch.manual_seed):
        seed(options.seed)
    rows, folder = list(csv.DictReader(options.pairs.read_text().splitlines())), options.pairs.parent
    encoder = timm.create_model(ENCODER, pretrained=True, img_size=tuple(options.size)).eval()

    started = time.monotonic()
    pairs = [(folder / row["image"], folder / row["mask"]) for row in rows if row["split"] != "test"]
    views = encode_views(encoder, pairs, options)
    classes = 1 + max(int(mask[mask < 255].max()) for *_, mask in views)
    decoder = Decoder(len(views[0][1]), classes).to(memory_format=torch.channels_last)
    steps = train(decoder, views, options.seconds - (time.monotonic() - started), options)

    images, masks = ([folder / row[column] for row in rows if row["split"] == "test"] for column in ("image", "mask"))
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, f"{number}.png") for number in range(len(images))]
        speed = predict(encoder, decoder.eval(), images, outputs, options)
        result = score(masks, outputs, options.score_class)
    print(json.dumps({"score": round(result, 4), "steps": steps, "files_to_masks_per_second": round(speed, 1)}))


if __name__ == "__main__":
    main()
