"""The maps that a perfect network would give."""

import numpy as np
from scipy import ndimage, special

from maskline.modules.data.labels.objects import depths_of


def perfect_outputs(numbers):
    """Gives [5, height, width]: two classes' logits, the depth's logit and the flow."""
    depth = depths_of(numbers.astype(np.int32))
    logits = np.stack([numbers == 0, numbers > 0]) * 8.0
    flow = np.array(np.gradient(ndimage.gaussian_filter(depth, 0.7)))
    flow /= np.hypot(*flow) + 1e-3
    return np.concatenate([logits, [special.logit(depth.clip(0.01, 0.99))], flow]).astype(np.float32)


def awkward_regions():
    """A ring, two squares that touch at a corner, and a pixel in the ring's hole. The largest is number 1."""
    numbers = np.zeros((70, 50), np.int32)
    numbers[:30, :30], numbers[10:20, 10:20], numbers[15, 15] = 1, 0, 3
    numbers[50:60, 30:40] = numbers[60:, 40:] = 2
    return numbers
