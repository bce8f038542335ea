"""How far a difference between two models might be luck in the choice of test images."""

from dataclasses import dataclass

import numpy as np
from scipy import special

_ROUNDS, _RESAMPLES = 20, 100


@dataclass(frozen=True)
class Ratios:
    """A score that is the mean of pooled ratios, as mIoU is. Each array is [images, ratios]."""

    numerators: np.ndarray
    denominators: np.ndarray
    support: np.ndarray  # a ratio counts only if this is above 0 somewhere

    def within(self, images: np.ndarray) -> "Ratios":
        return Ratios(*(array * images[:, None] for array in self.arrays))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.numerators, self.denominators, self.support

    @property
    def value(self) -> float:
        return float(_score(np.stack(self.arrays, 1).sum(axis=0)))


def _score(sums: np.ndarray) -> np.ndarray:  # [..., 3, ratios] -> [...], NaN where nothing counts
    numerators, denominators, support = np.moveaxis(sums, -2, 0)
    with np.errstate(invalid="ignore"):
        return np.where(support > 0, numerators / denominators, 0).sum(axis=-1) / (support > 0).sum(axis=-1)


def paired_interval(ours: Ratios, theirs: Ratios, groups: np.ndarray, confidence: float) -> tuple[float, float] | None:
    """For our score less theirs. Whole groups are drawn, the same for both. None with under two groups.

    It is the bootstrap's standard error times Student's t: percentiles are far too narrow for a few groups.
    """
    images = np.stack([np.stack(side.arrays, 1) for side in (ours, theirs)], 1)  # [images, 2, 3, ratios]
    sums = np.zeros((groups.max() + 1, *images.shape[1:]))
    np.add.at(sums, groups, images)
    supporting = np.count_nonzero(sums[:, 0, 2].any(axis=-1))
    if supporting < 2:
        return None
    sums = sums[sums.any(axis=(1, 2, 3))]
    random, differences = np.random.default_rng(0), []
    for _ in range(_ROUNDS):  # in rounds, to bound the memory
        draws = random.multinomial(len(sums), np.full(len(sums), 1 / len(sums)), _RESAMPLES)
        scores = _score(np.tensordot(draws, sums, 1))  # [resamples, 2]
        differences.append(scores[:, 0] - scores[:, 1])
    error = np.nanstd(differences) * (supporting / (supporting - 1)) ** 0.5
    margin = float(error * special.stdtrit(supporting - 1, (1 + confidence) / 2))
    difference = ours.value - theirs.value
    return max(-1.0, difference - margin), min(1.0, difference + margin)
