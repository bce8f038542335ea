"""What scoring gives for fixed masks: each count, and each metric."""

from functools import reduce

import numpy as np

from maskline.modules.evaluation.metrics import metrics_of
from maskline.modules.tasks.counts import Predicted, Truth, add_counts, levels_of
from tests.methods.results import exact
from tests.samples import described, random_for

DATA = described(pixels=(40, 1, 1, 0))  # the last class is never labelled


def boxes(random, count):
    """Of all sizes from one pixel, and close enough to touch."""
    mask = np.zeros((160, 200), np.uint8)
    for side in np.geomspace(110, 1, count).round().astype(int):
        top, left = random.integers(0, 160 - side), random.integers(0, 200 - side)
        mask[top : top + side, left : left + side] = random.integers(1, 3)
    return mask


def pairs():
    """Labels, and predictions that are shifted and have specks."""
    for number in range(6):
        random = random_for(("scoring", number))
        truth = boxes(random, 40 * (number < 4))  # the last two are clean
        predicted = np.roll(truth, (number, 2), (0, 1))
        predicted[random.random(truth.shape) < 0.002 * (number % 2)] = 3
        truth[:6] = 255
        yield truth, predicted
    # Regions of which 5%, 10%, ... 50% are predicted, and two pixels that touch at a corner.
    truth, predicted = np.zeros((2, 30, 30), np.uint8)
    for row in range(10):
        truth[2 * row, :20], predicted[2 * row, : row + 1] = 1, 1
    truth[25, 25] = truth[26, 26] = 2
    yield truth, predicted


def results(folder):
    counts, doubted = [], []
    for mask, predicted in pairs():
        foreground = np.clip(0.6 * (predicted > 0) + random_for("doubt").uniform(-0.3, 0.45, mask.shape), 0, 1)
        probabilities = np.stack([1 - foreground, foreground], -1).astype(np.float32)
        truth, prediction = Truth(mask, DATA), Predicted(predicted, levels_of(probabilities, DATA.background))
        counts.append(truth.count(prediction))
        doubted.append(truth.doubted_share([prediction]))
    total = reduce(add_counts, counts)
    yield from ((f"count of {name}", exact(value)) for name, value in total.items())
    yield from ((name, exact(value)) for name, value in metrics_of(total, DATA).items())
    yield "doubted share", exact(doubted)
