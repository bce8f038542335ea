"""How far a run has come: everything but tensors that a checkpoint holds."""

from dataclasses import dataclass
from typing import Any

from maskline.modules.config.train import TrainConfig

_CALM_STEPS = 2000  # without an overflow, before the loss scale is doubled


@dataclass
class State:
    step: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0  # for input
    recoveries: int = 0
    recovered_step: int = 0  # to which the last recovery went back
    loss_scale: float = 1.0
    calm_steps: int = 0
    validated_step: int = 0
    validated_share: float = 0.0
    metrics: dict[str, Any] | None = None  # of the weights that would be exported now
    best_score: float | None = None
    stale_validations: int = 0
    plateaus: int = 0

    def share_done(self, config: TrainConfig) -> float:
        if config.patience and self.stale_validations >= config.patience:
            return 1.0
        limits = ((self.step, config.steps), (self.seconds, config.time_budget))
        return min(1.0, max(used / limit for used, limit in limits if limit))

    def validation_is_due(self, config: TrainConfig) -> bool:
        done = self.share_done(config)
        if config.validate_every:
            return done >= 1 or self.step // config.validate_every > self.validated_step // config.validate_every
        count = config.validations or 1
        return int(count * done) > int(count * self.validated_share)

    def record_validation(self, metrics: dict[str, Any], config: TrainConfig) -> bool:
        """Returns whether these are now the weights to export."""
        self.validated_step, self.validated_share = self.step, self.share_done(config)
        kind, _, name = config.best_metric.partition(".")
        value = (metrics[kind][name] if name else metrics[kind]) or 0.0
        score = -value if kind == "loss" else value
        tied = score == self.best_score
        if self.best_score is None or score > self.best_score:
            self.best_score, self.stale_validations = score, 0
        else:
            self.stale_validations += 1
            self.plateaus += self.stale_validations % config.plateau_patience == 0
        # Of equal scores the later wins: a tiny validation split may tell nothing apart.
        chosen = self.stale_validations == 0 or tied or config.keep == "last"
        self.metrics = metrics if chosen else self.metrics
        return chosen

    def adapt_loss_scale(self, steps: int, overflowed: bool) -> None:
        self.calm_steps = 0 if overflowed else self.calm_steps + steps
        if overflowed or self.calm_steps >= _CALM_STEPS:
            self.loss_scale, self.calm_steps = max(1.0, self.loss_scale * (0.5 if overflowed else 2)), 0
