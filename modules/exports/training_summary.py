"""What a model remembers of its training images, so that it can tell when another image is unlike them."""

import base64
from functools import lru_cache

import numpy as np

from maskline.modules.data.description import Stored, UsualRange

_CHANNELS = 384  # of the features, at most: the last ones, which are of the deepest stage
_ENOUGH_TO_CALIBRATE = 20  # validation images
_DEVIATIONS = 3  # above the typical distance, where the limit lies
_LEAST_MARGIN, _LEAST_DISTANCE = 1.5, 0.01


def embedding_of(features: np.ndarray) -> np.ndarray:  # [height, width, channels] -> [channels], of length 1
    mean = features[..., -_CHANNELS:].astype(np.float32, copy=False).mean((0, 1))
    return mean / (np.linalg.norm(mean) or 1)


@lru_cache(maxsize=2)
def _unpacked(embeddings: str, channels: int) -> np.ndarray:
    return np.frombuffer(base64.b64decode(embeddings), "<f2").reshape(-1, channels).astype(np.float32)


class Neighbours(Stored):
    """An image's distance is one less its embedding's cosine with the nearest of these."""

    embeddings: str  # float16 [images, channels], in base64
    channels: int
    typical: float  # the distance of an image that the model has not seen
    limit: float

    @property
    def matrix(self) -> np.ndarray:
        return _unpacked(self.embeddings, self.channels)

    def distance(self, embedding: np.ndarray) -> float:
        return 1 - float(np.einsum("ic,c->i", self.matrix, embedding).max())

    @classmethod
    def of(cls, training: np.ndarray, validation: np.ndarray) -> "Neighbours":  # [images, channels] each
        distances = 1 - (validation @ training.T).max(1)
        if len(validation) < _ENOUGH_TO_CALIBRATE and len(training) > 1:  # each training image against the others too
            distances = np.append(distances, 1 - (training @ training.T - 2 * np.eye(len(training))).max(1))
        typical = float(np.median(distances))
        deviation = 1.48 * float(np.median(np.abs(distances - typical)))  # which a few odd images don't move
        limit = max(typical + _DEVIATIONS * deviation, _LEAST_MARGIN * typical, typical + _LEAST_DISTANCE)
        packed = base64.b64encode(training.astype("<f2").tobytes()).decode()
        return cls(embeddings=packed, channels=training.shape[1], typical=typical, limit=limit)


class TrainingSummary(Stored):
    appearance: dict[str, UsualRange]
    smallest_size: tuple[int, int]
    largest_size: tuple[int, int]
    neighbours: Neighbours | None = None  # None for a network whose features Maskline doesn't know
