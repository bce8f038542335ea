"""A plan, with a reason for each choice, and all that it rests on: the data, the machine's speed and a pixel's cost."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import yaml

from maskline.modules.config.model import ModelConfig
from maskline.modules.config.runtime import AFFECT_THE_MODEL, RuntimeConfig, launched_hosts
from maskline.modules.config.schema import Config, Plan
from maskline.modules.config.values import format_duration
from maskline.modules.data.description import Description, Stored
from maskline.modules.environment import cpu_has
from maskline.modules.models.encoders import encoder_named
from maskline.modules.preprocessing.geometry import LEAST_WIDTH, Geometry, kept_iou

PLAN_FILE = "plan.yaml"
SEPARATOR = "; "  # between the settings of one choice
Reasons = tuple[tuple[str, str], ...]

_SECONDS = 0.3  # for each precision
_WORTHWHILE = 1.3  # the gain for which 16 bits are used
_TPU_FLOPS = 1e13  # a TPU is on another host, so it is not measured

# The settings that decide which weights a network has.
SHAPE_KEYS = {"encoder", "encoder_stages", "output_stride", "pixel_path", "depth", "width"}
PROTOTYPE_KEYS = {"prototypes", "anomaly_size"}  # they are found anew in every run
STUDENT_SHARE = 0.55  # of the time budget, about
_FEW_LABELS, _FEW_DEFECTS = 100, 60
_KEPT_AT_A_STRIDE = 0.85  # above this IoU, twice the steps gain more than a logit for every pixel
_PASSES_FOR_EVERY_PIXEL = 150  # over stored features, where such logits more than double the cost of a step

_PUBLISHED = {"xception": 5e5, "nvidia-tiny": 6e5, "nvidia-original": 4e6}
_USERS_NETWORK = 5e5  # a guess
_DECODER, _PIXEL_PATH_DECODER = 6e4, 1.2e5
_TRAINING, _ENCODING = 3.4, 2.0  # times the operations of a prediction


@dataclass(frozen=True)
class Choice:
    settings: dict[str, Any]  # by dotted key
    reason: str


@dataclass
class Draft:
    config: Config
    choices: list[Choice] = field(default_factory=list)

    @property
    def plan(self) -> Plan:
        return Plan.of(self.config)

    def choose(self, reason: str, settings: dict[str, Any]) -> None:
        """Takes those of the settings that are still open. What the user stated stands."""
        taken = {key: value for key, value in settings.items() if value is not None and self._is_open(key)}
        self.config = self.config.with_settings(taken)
        if taken and reason:
            self.choices.append(Choice(taken, reason))

    def overrule(self, reason: str, settings: dict[str, Any]) -> None:
        """Takes the settings, whether or not they are open."""
        self.config = self.config.with_settings(settings)
        if reason:
            self.choices.append(Choice(settings, reason))

    def _is_open(self, key: str) -> bool:
        return reduce(getattr, key.split("."), self.config) in (None, "auto")


def reasons(plan: Draft) -> Reasons:
    """Gives the settings of each choice, as --set takes them, and its reason."""
    return tuple(
        (SEPARATOR.join(f"{key}={_typed(key, value)}" for key, value in choice.settings.items()), choice.reason)
        for choice in plan.choices
    )


def _typed(key: str, value: Any) -> str:
    if key == "train.time_budget":
        return format_duration(value)
    if isinstance(value, dict) and set(value.values()) != {1}:
        return "{" + ", ".join(f"{name}: {weight:g}" for name, weight in value.items()) + "}"
    if isinstance(value, dict | tuple):
        return ("+" if isinstance(value, dict) else "x").join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def as_config(plan: Config, explained: Reasons, remarks: Sequence[str] = ()) -> str:
    parts: dict[str, Any] = {"model": True, "train": True, "runtime": AFFECT_THE_MODEL, "seed": True}
    settings = plan.model_dump(mode="json", include=parts, exclude_none=True)
    # Class names are users' text, and a line break would end a comment.
    comments = [f"# {choice}: {''.join(c if c.isprintable() else ' ' for c in why)}\n" for choice, why in explained]
    comments += [f"# {remark}\n" for remark in remarks]
    return "".join(comments) + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


class Machine(Stored):
    flops: float  # of a convolution and its gradients, over all devices
    precision: str
    reason: str  # for the precision
    replicas: int = 1


class Workers(NamedTuple):
    """The processes that compute."""

    processes: int
    hosts: int
    cores: float  # as a multiple of those that this process may use


def measure_machine(runtime: RuntimeConfig, launched: Workers | None = None) -> Machine:
    """Measures this machine, and takes other hosts to be like it. `launched` are workers that a launcher has
    started."""
    import tensorflow as tf

    if runtime.tpu or runtime.strategy == "tpu":
        return Machine(
            flops=_TPU_FLOPS, precision="bfloat16", reason="TPUs are built for this type of 16-bit number", replicas=8
        )
    gpus = tf.config.list_physical_devices("GPU")[: None if runtime.gpus < 0 else runtime.gpus]
    if gpus:
        generation = tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0))[0]
        short = "bfloat16" if generation >= 8 else "float16" if generation == 7 else None
    else:
        short = "bfloat16" if cpu_has("avx512_bf16", "amx_bf16") else None  # emulated, it is slow to measure
    precision: str = "float32" if runtime.precision == "auto" else runtime.precision
    flops, reason = _flops(precision, bool(gpus)), "this machine would be no faster with 16-bit numbers"
    if short and runtime.precision == "auto":
        gain = _flops(short, bool(gpus)) / flops
        reason = f"{short} is {gain:.1f} times as fast as float32 on this machine"
        if gain >= _WORTHWHILE:
            precision, flops = short, flops * gain**0.5  # much of a step is not convolution
        else:
            reason += ", which is too little to give up precision for"
    hosts = launched_hosts(runtime)
    workers = launched or Workers(len(hosts), len(set(hosts)), len(set(hosts)))
    # A launcher may show each rank only its own GPU.
    all_gpus = max(workers.hosts * len(gpus), workers.processes if launched and gpus else 0)
    replicas = max(workers.processes * runtime.cpu_devices, all_gpus)
    return Machine(flops=flops * (all_gpus or workers.cores), precision=precision, reason=reason, replicas=replicas)


def _flops(precision: str, on_gpu: bool) -> float:
    import tensorflow as tf

    batch, side, filters = (32, 80, 128) if on_gpu else (8, 20, 128)

    @tf.function(autograph=False)
    def step(features: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        gradients = tf.gradients(tf.square(tf.nn.conv2d(features, kernel, 1, "SAME")), [features, kernel])
        return tf.add_n([gradient[0, 0, 0, 0] for gradient in gradients])

    with tf.device("GPU:0" if on_gpu else "CPU:0"):
        inputs = [tf.ones(shape, precision) for shape in ([batch, side, side, filters], [3, 3, filters, filters])]
        step(*inputs).numpy()
        times: list[float] = []
        while sum(times) < _SECONDS or len(times) < 2:
            started = time.perf_counter()
            step(*inputs).numpy()
            times.append(time.perf_counter() - started)
    return 3 * 2 * batch * side**2 * 9 * filters**2 / min(times)  # the quickest is the least disturbed


def has_few_labels(data: Description) -> bool:
    return data.splits["train"] + data.splits["validation"] <= _FEW_LABELS or has_few_defects(data)


def has_few_defects(data: Description) -> bool:
    return data.is_inspection and data.defective_parts <= _FEW_DEFECTS


def is_photographs(data: Description) -> bool:
    """Says whether the images are of the kind that the encoders were pretrained on, as far as the survey can tell."""
    return (data.channels, data.dtype) == (3, "uint8") and not (data.is_sparse or data.has_objects or data.has_volumes)


def is_frozen(model: ModelConfig) -> bool:
    return model.has_encoder and (model.frozen_stages or 0) >= model.stages


def choose_decoder(
    draft: Draft, data: Description, scale: float, window: tuple[int, int], samples: float, passes: float
) -> None:
    model = draft.config.model
    if model.architecture != "unet":
        return
    if not model.has_encoder:
        depth = max(2, min(5, int(math.log2(min(window) / 8))))
        draft.choose(
            f"the network halves each image {depth} times, to see more around each pixel", {"model.depth": depth}
        )
        if samples > 1e5:
            draft.choose("there is enough time to train a wider network", {"model.width": 32})
        draft.choose("a narrow network learns faster in a short run", {"model.width": 16})
        return
    if samples > 1e5 and not draft.config.train.views:
        draft.choose("there is enough time to predict every pixel separately", {"model.output_stride": 1})
    if data.task == "anomalies":
        draft.choose("predicting every second pixel is enough to find a flaw", {"model.output_stride": 2})
    (name, width), kept = data.thin_class, kept_iou(data, scale / 2)
    lacks_steps = draft.config.train.views and scale < 1 and passes < _PASSES_FOR_EVERY_PIXEL
    if width * scale < LEAST_WIDTH and not lacks_steps:
        reason = f"{name} is {width * scale:.1f} pixels wide as the network sees it"
        draft.choose(f"{reason}, so every pixel is predicted separately", {"model.output_stride": 1})
    reason = f"at every second pixel, the masks keep an mIoU of {kept:.2f} with their originals"
    if kept < _KEPT_AT_A_STRIDE and scale >= 1:
        draft.choose(f"{reason}, so every pixel is predicted separately", {"model.output_stride": 1})
    draft.choose(reason, {"model.output_stride": 2})
    if model.pixel_path:
        draft.choose("a narrow decoder is enough on these features, and learns quickly", {"model.width": 16})
    if is_frozen(model):
        draft.choose("a wider decoder, because it is the only part that is trained", {"model.width": 32})
    if samples > 5e4:
        draft.choose("there is enough time to train a wider decoder", {"model.width": 32})
    if len(data.classes) > 8:
        draft.choose(f"a wider decoder, to tell {len(data.classes)} classes apart", {"model.width": 32})
    draft.choose("a narrow decoder learns faster in a short run", {"model.width": 16})


class Option(Stored):
    """One of the networks among which latency decides."""

    encoder: str
    shrink: float = 1.0  # of the sides that the plan would otherwise work at
    prototypes: bool = False  # beside a U-Net
    anomaly_shrink: float = 1.0  # of the sides at which those see an image; the U-Net keeps its own


class Speed(Stored):
    """The option that was chosen, with the latencies that were measured for that."""

    option: Option
    milliseconds: float
    live_milliseconds: float | None = None  # if that set the limit
    best: tuple[Option, float] | None = None  # a better option that was too slow


class LiveNetwork(Stored):
    """From the live model's card."""

    network: dict[str, Any]
    geometry: Geometry
    views: int

    @property
    def encoder(self) -> str:
        return self.network.get("encoder", "none")

    @property
    def anomaly_size(self) -> tuple[int, ...] | None:
        """None if it has no prototypes."""
        return tuple(self.network["anomaly_size"]) if self.network.get("prototypes") else None

    def agrees_with(self, model: ModelConfig) -> bool:
        """Says whether it is like `model` in every setting of the network's shape that is not open."""
        shape = {"architecture": "unet", "encoder": "none", "pixel_path": False, "prototypes": 0} | self.network
        if shape["architecture"] == "none" and model.is_trained:  # the default leaves a U-Net to the plan
            shape["architecture"] = "unet"
        stated = model.model_dump(include={"architecture", "prototypes", *SHAPE_KEYS}, exclude_none=True)
        return all(shape.get(key) == value for key, value in stated.items())


@dataclass(frozen=True)
class Situation:
    data: Description
    train_records: int
    machine: Machine | None = None  # only for a run that is timed
    inherited: dict[str, Any] = field(default_factory=dict)  # the `model` settings of train.initial_weights
    live: LiveNetwork | None = None
    speed: Speed | None = None  # without it, the best option is taken
    workers: Workers | None = None  # if a launcher has started them
    taught: int = 0  # images that a teacher labels, in the first part of the time budget


def affordable_operations(config: Config, situation: Situation) -> float | None:
    """Gives the operations that the whole run can afford, if it is timed."""
    seconds = (config.train.time_budget or 0) * (STUDENT_SHARE if situation.taught else 1)
    return situation.machine.flops * seconds if situation.machine else None


def encoding_cost(encoder: str | None, stages: int = 4) -> float:
    return _ENCODING * encoder_named(encoder).operations * stages / 4


def training_cost(model: ModelConfig, encoded: bool = False) -> float:
    """Estimates the operations to train on one pixel. `encoded` leaves out an encoder that runs only once."""
    if model.architecture != "unet":
        return _PUBLISHED.get(model.architecture, _USERS_NETWORK)
    if model.encoder == "none":
        return 300 * (model.width or 16) ** 2 * (model.depth or 4)  # each level is about as much work as the first
    if encoded:
        return _PIXEL_PATH_DECODER
    stages = model.stages
    trained = max(0, stages - (model.frozen_stages or 0))
    # Stages are about equal work, and one that trains is twice a frozen one. The stem and the decoder are as two.
    whole = _DECODER + _TRAINING * encoder_named(model.encoder or "resnet18").operations
    return whole * (2 + stages + trained) / 10
