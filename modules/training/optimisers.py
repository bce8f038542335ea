"""Update rules, on TensorFlow's fused kernels.

Keras's optimisers clip each replica's gradient before summing, and trace a dozen operations for each weight.
Here every replica holds the summed gradient, and applies it to its own copy of the weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from maskline.modules.config.train import PlannedTrain
from maskline.modules.models.encoders import PREFIX
from maskline.modules.models.network import all_layers, named_weights

_Ops = tf.raw_ops
_NEWTON_SCHULZ, _ROUNDS = (3.4445, -4.775, 2.0315), 5  # Muon's published polynomial (Jordan and others, 2024)
_MUON_STEP = 0.4  # the root mean square of an update, at a rate of 1


def _sgd(config: PlannedTrain, step: tf.Tensor, **tensors: Any) -> None:
    _Ops.ResourceApplyKerasMomentum(momentum=config.momentum, use_nesterov=config.nesterov, **tensors)


def _rmsprop(config: PlannedTrain, step: tf.Tensor, **tensors: Any) -> None:
    kernel = _Ops.ResourceApplyCenteredRMSProp if "mg" in tensors else _Ops.ResourceApplyRMSProp
    kernel(rho=config.square_decay, momentum=config.momentum, epsilon=config.epsilon, **tensors)


def _adam(config: PlannedTrain, step: tf.Tensor, **tensors: Any) -> None:
    first, second = config.momentum, config.square_decay
    powers = {"beta1_power": tf.pow(first, step), "beta2_power": tf.pow(second, step)}
    _Ops.ResourceApplyAdam(beta1=first, beta2=second, epsilon=config.epsilon, **powers, **tensors)


def _muon(config: PlannedTrain, step: tf.Tensor, grad: tf.Tensor, lr: tf.Tensor, var: Any, m: Any, **_: Any) -> None:
    """Moves a kernel about equally far in every direction of its momentum, so that rare patterns are learned early."""
    momentum = config.momentum * _Ops.ReadVariableOp(resource=m, dtype=tf.float32) + grad
    _Ops.AssignVariableOp(resource=m, value=momentum)
    matrix = tf.reshape(grad + config.momentum * momentum, [-1, grad.shape[-1]])  # [inputs, filters]
    matrix /= tf.norm(matrix) + config.epsilon
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _round in range(_ROUNDS):  # each brings the singular values nearer to 1
        gram = tf.matmul(matrix, matrix, transpose_a=True)
        matrix @= linear * tf.eye(grad.shape[-1]) + cubic * gram + quintic * gram @ gram
    update = _MUON_STEP * math.sqrt(max(matrix.shape)) * lr * matrix
    _Ops.AssignSubVariableOp(resource=var, value=tf.reshape(update, grad.shape))


@dataclass(frozen=True)
class _Rule:
    apply: Callable[..., None]
    slots: tuple[str, ...]  # what it remembers of each weight, by the kernel's own names
    decoupled_decay: bool = False
    for_kernels: Callable[..., None] | None = None  # in place of `apply`, but not in the encoder or the head

    def for_weight(self, name: str) -> Callable[..., None]:
        is_inner_kernel = name.endswith("-kernel") and not name.startswith((PREFIX, "head-"))
        return self.for_kernels if self.for_kernels and is_inner_kernel else self.apply


_RULES = {
    "sgd": _Rule(_sgd, ("accum",)),
    "rmsprop": _Rule(_rmsprop, ("ms", "mom")),
    "centered_rmsprop": _Rule(_rmsprop, ("mg", "ms", "mom")),
    "adam": _Rule(_adam, ("m", "v")),
    "adamw": _Rule(_adam, ("m", "v"), decoupled_decay=True),
    "muon": _Rule(_adam, ("m", "v"), decoupled_decay=True, for_kernels=_muon),
}


class Optimiser:
    """Made in the strategy's scope. `variables` is everything that a checkpoint must hold."""

    def __init__(self, network: keras.Model, config: PlannedTrain) -> None:
        self._config, self._rule = config, _RULES[config.optimiser]
        weights = named_weights(network)
        self._weights = {name: weight.value for name, weight in weights.items()}
        self.trainable = {name: weight.value for name, weight in weights.items() if weight.trainable}
        self.variables = {f"weights/{name}": weight for name, weight in self._weights.items()}
        kept = dict.fromkeys(self._rule.slots, self.trainable) | (
            {"average": self._weights} if config.average_decay else {}
        )
        for slot, owners in kept.items():
            for name, weight in owners.items():
                self.variables[f"{slot}/{name}"] = tf.Variable(tf.zeros(weight.shape), trainable=False)
        # Dropout's random state, so that a resumed run draws what an unbroken one would.
        generators = [layer.seed_generator for layer in all_layers(network) if hasattr(layer, "seed_generator")]
        self.variables |= {f"random/{index}": generator.state.value for index, generator in enumerate(generators)}

    def apply(self, gradients: list[tf.Tensor], rate: tf.Tensor, step: tf.Tensor) -> None:
        """Updates the weights on one replica, with the gradients of the global batch. `step` counts from 1."""
        config = self._config
        encoder_rate = rate * config.encoder_rate_factor
        if config.clip_norm:
            gradients = tf.clip_by_global_norm(gradients, config.clip_norm)[0]
        for (name, weight), gradient in zip(self.trainable.items(), gradients, strict=True):
            weight_rate = encoder_rate if name.startswith(PREFIX) else rate
            if config.clip_value:
                gradient = tf.clip_by_value(gradient, -config.clip_value, config.clip_value)
            if config.weight_decay and not name.endswith(("-gamma", "-beta")):
                pull = config.weight_decay * tf.convert_to_tensor(weight)
                if self._rule.decoupled_decay:
                    with tf.control_dependencies([gradient]):
                        _Ops.AssignSubVariableOp(resource=weight.handle, value=weight_rate * pull)
                else:
                    gradient += pull
            slots = {slot: self.variables[f"{slot}/{name}"].handle for slot in self._rule.slots}
            self._rule.for_weight(name)(config, step, var=weight.handle, grad=gradient, lr=weight_rate, **slots)
        if config.average_decay:
            decay = tf.minimum(config.average_decay, (step - 1) / (step + 9))  # forgets the start quickly
            for name, weight in self._weights.items():
                average = self.variables[f"average/{name}"]
                change = (1 - decay) * (tf.convert_to_tensor(average) - tf.convert_to_tensor(weight))
                _Ops.AssignSubVariableOp(resource=average.handle, value=change)


def rate_factor(config: PlannedTrain, step: int, done: float, plateaus: int) -> float:
    """Gives the share of the peak rate for the step after `step`, when the share `done` of the run is over."""
    periods = step / config.decay_steps if config.decay_steps else 3 * done
    falling = {
        "constant": lambda: 1.0,
        "step": lambda: config.decay_factor ** math.floor(periods + 1e-9),
        "exponential": lambda: config.decay_factor**periods,
        "plateau": lambda: config.decay_factor**plateaus,
        "polynomial": lambda: config.final_factor + (1 - config.final_factor) * (1 - done) ** config.decay_power,
        "cosine": lambda: config.final_factor + (1 - config.final_factor) * (1 + math.cos(math.pi * done)) / 2,
    }[config.schedule]()
    if config.warmup_steps:
        rising = (step + 1) / config.warmup_steps
    else:
        rising = max(0.02, done / config.warmup) if config.warmup else 1
    return min(1, rising) * max(falling, config.final_factor)
