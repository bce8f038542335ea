"""How far a difference between two models might be luck in the choice of test images."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

_RESAMPLES = 2000
_MOST_NUMBERS = 10**6  # in one round of resamples, to bound the memory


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


@dataclass(frozen=True)
class Estimate:
    """Of our score less theirs."""

    value: float
    error: float  # the standard error; NaN with under two groups
    groups: int  # that the score rests on
    none_worse: bool  # whether we have as many hits as they do in every group

    def reach(self, confidence: float) -> float:
        """How far the truth may lie from the value, on one side.

        It is the standard error times Student's t: the bootstrap's percentiles are far too narrow for a few groups.
        """
        return float(self.error * special.stdtrit(self.groups - 1, confidence)) if self.groups > 1 else 2.0

    def interval(self, confidence: float) -> tuple[float, float] | None:
        reach = self.reach((1 + confidence) / 2)
        return (max(-1.0, self.value - reach), min(1.0, self.value + reach)) if self.groups > 1 else None


def paired_estimate(ours: Ratios, theirs: Ratios, groups: np.ndarray) -> Estimate:
    """Whole groups are drawn, the same for both."""
    images = np.stack([np.stack(side.arrays, 1) for side in (ours, theirs)], 1)  # [images, 2, 3, ratios]
    sums = np.zeros((groups.max() + 1, *images.shape[1:]))
    np.add.at(sums, groups, images)
    supporting = int(np.count_nonzero(sums[:, 0, 2].any(axis=-1)))
    sums = sums[sums.any(axis=(1, 2, 3))]
    error = _spread(sums) * (supporting / (supporting - 1)) ** 0.5 if supporting > 1 else math.nan
    return Estimate(ours.value - theirs.value, error, supporting, bool((sums[:, 0, 0] >= sums[:, 1, 0]).all()))


def own_interval(ours: Ratios, groups: np.ndarray, confidence: float) -> list[float] | None:
    """Of one model's score. None if it rests on under two groups."""
    if not ours.support.any():
        return None
    nothing = Ratios(0 * ours.numerators, ours.denominators, ours.support)
    interval = paired_estimate(ours, nothing, groups).interval(confidence)
    return [max(0.0, interval[0]), interval[1]] if interval else None


def _spread(sums: np.ndarray) -> float:  # [groups, 2, 3, ratios]
    random, differences = np.random.default_rng(0), []
    at_once = max(1, _MOST_NUMBERS // (len(sums) + sums[0].size))
    for done in range(0, _RESAMPLES, at_once):
        draws = random.multinomial(len(sums), np.full(len(sums), 1 / len(sums)), min(at_once, _RESAMPLES - done))
        scores = _score(np.tensordot(draws, sums, 1))  # [resamples, 2]
        differences.append(scores[:, 0] - scores[:, 1])
    return float(np.nanstd(np.concatenate(differences)))
