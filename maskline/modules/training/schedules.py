"""The learning rate, as a function of how far the run has come, by steps or by the clock."""

import math

from maskline.modules.config.train import TrainConfig


def rate_factor(config: TrainConfig, step: int, done: float, plateaus: int) -> float:
    """The share of the peak rate for the step after `step`, when the share `done` of the run is over."""
    periods = step / config.decay_steps if config.decay_steps else 3 * done
    falling = {
        "constant": lambda: 1.0,
        "step": lambda: config.decay_factor ** math.floor(periods + 1e-9),
        "exponential": lambda: config.decay_factor**periods,
        "plateau": lambda: config.decay_factor**plateaus,
        "polynomial": lambda: config.final_factor + (1 - config.final_factor) * (1 - done) ** config.decay_power,
        "cosine": lambda: config.final_factor + (1 - config.final_factor) * (1 + math.cos(math.pi * done)) / 2,
    }[config.schedule or "constant"]()
    if config.warmup_steps:
        rising = (step + 1) / config.warmup_steps
    else:
        rising = max(0.02, done / config.warmup) if config.warmup else 1
    return min(1, rising) * max(falling, config.final_factor)
