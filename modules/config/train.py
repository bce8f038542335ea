"""The `train` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from maskline.modules.config.values import (
    Count,
    Duration,
    Items,
    Parallel,
    Section,
    Share,
    Size,
    as_list,
    key_name,
    names_code,
    or_code,
)

LossName = Literal["cross_entropy", "dice", "squared_dice", "l2", "adaptive", "focal", "tversky", "peaks"]
Optimiser = Literal["sgd", "rmsprop", "centered_rmsprop", "adam", "adamw", "muon"]
Schedule = Literal["constant", "step", "exponential", "polynomial", "cosine", "plateau"]
Amount = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Tunable = Annotated[int, Field(ge=-1, lt=2**31)]

DEFAULT_BATCH_SIZE = 8


class AugmentConfig(Section):
    flip_horizontal: bool | None = Field(None, description="Mirrors half of the images.")
    flip_vertical: bool | None = Field(None, description="Flips half of the images upside down.")
    quarter_turns: bool = Field(False, description="Turns by a multiple of 90 degrees.")
    rotation: float | None = Field(None, ge=0, le=180, description="The largest turn either way, in degrees.")
    zoom: Decay | None = Field(None, description="The largest change of scale either way, as a share.")
    warped_share: Share | None = Field(None, description="The share of samples that get `rotation` and `zoom`.")
    crop: Size | None = Field(None, description="Trains on windows of this size in the resized whole images.")
    brightness: Amount | None = Field(None, description="The largest shift, in deviations of the data.")
    contrast: Decay | None = Field(None, description="The largest change of contrast, as a share.")
    gamma: Decay = Field(0.0, description="The largest change of the exponent from 1.")
    noise: Amount = Field(0.0, description="The strongest Gaussian noise, in deviations of the data.")
    feature_dropout: Decay | None = Field(
        None, description="With `train.views`: the share of the features' channels dropped."
    )


class InputConfig(Section):
    images: Literal["all", "with_foreground"] = Field("all", description="Which training images are used.")
    cache: Literal["auto", "none", "memory", "disk"] = Field(
        "auto", description="Where records are kept. `auto` is memory up to 512 MB. It never freezes the shuffle."
    )
    shuffle_buffer: Items | None = Field(None, description="By default all records in memory, or up to 1,024.")
    parallelism: Tunable = Field(-1, description="Records prepared at once; -1 tunes it.")
    prefetch: Tunable = Field(-1, description="Batches prepared ahead; -1 tunes it.")
    interleave_cycle: Parallel = Field(4, description="Files read at once.")
    interleave_block: Items = Field(1, description="Records taken from one file at a time.")
    deterministic: bool = Field(True, description="False lets records overtake each other.")
    sharding: Literal["record", "file"] = Field(
        "record", description="How workers divide the data. If the files can't be shared evenly, it is by record."
    )
    autotune: Literal["default", "hill_climb", "gradient_descent", "max_parallelism", "stage_based"] = Field(
        "default", description="tf.data's tuning algorithm."
    )
    service: str | None = Field(None, description="A tf.data service's address, such as `grpc://host:5050`.")
    service_job: str | None = Field(None, description="The job's name there; by default one for each start.")
    service_shared: bool = Field(False, description="Lets several runs read one job, through the service's cache.")
    service_before_batching: bool = Field(False, description="The service sends records, not batches.")


class TrainConfig(Section):
    steps: Count | None = Field(None, description="Ends training after this many batches.")
    epochs: float | None = Field(None, gt=0, le=1e9, description="Ends training after this many passes.")
    time_budget: Duration | None = Field(None, description="Ends training after this long, such as `5m`.")
    batch_size: int | None = Field(None, gt=0, le=2**20, description="Images in a step, over all workers.")
    initial_weights: str | None = Field(
        None, description="`live`, a model, a checkpoint or a folder of them. Unused when a run resumes."
    )
    views: int | None = Field(
        None,
        ge=0,
        le=1024,
        description="A frozen encoder runs once on this many variants of each image. With 0 it runs in every step.",
    )
    validation_until: float | None = Field(
        None, gt=0, le=1, description="The share of the run after which the validation images are trained on too."
    )

    loss: dict[Annotated[LossName | str, or_code(LossName)], Annotated[float, Field(gt=0)]] | None = Field(
        None, min_length=1, description="A name, or names with their weights. Your own is `package.module:function`."
    )
    class_weights: dict[str, Amount] = Field({}, description="By class name, for `cross_entropy` and `focal`.")
    class_balance: Share | None = Field(
        None, description="Weights the other classes by their rarity, to this power: 0 is not at all."
    )
    foreground_share: Share | None = Field(
        None, description="The share of samples that are aimed at a foreground class, the rarer the likelier."
    )
    overlap_background: bool = Field(True, description="Whether Dice, Tversky and L2 count the background.")
    focal_gamma: Amount = Field(2.0, description="How strongly `focal` discounts easy pixels.")
    tversky_beta: Share = Field(0.7, description="`tversky`'s weight of misses; false alarms get the rest.")

    optimiser: Optimiser | None = Field(None, description="The rule that updates the weights.")
    learning_rate: Amount | None = Field(None, description="The peak rate.")
    encoder_rate_factor: Amount | None = Field(None, description="The encoder's share of that rate.")
    momentum: Decay | None = Field(None, description="By default 0.9, or 0 for RMSprop. Adam's first decay.")
    nesterov: bool = Field(False, description="For `sgd`.")
    square_decay: Decay | None = Field(None, description="Of squared gradients: 0.9 for RMSprop, 0.999 for Adam.")
    epsilon: float = Field(1e-7, gt=0, description="Keeps RMSprop and Adam from dividing by 0.")
    weight_decay: Amount | None = Field(None, description="Decoupled for `adamw` and `muon`; else an L2 penalty.")
    clip_norm: float | None = Field(None, gt=0, description="The largest norm of the whole gradient.")
    clip_value: float | None = Field(None, gt=0, description="The largest size of any one gradient.")
    average_decay: Decay | None = Field(None, description="Validates and exports a moving average of the weights.")

    schedule: Schedule | None = Field(None, description="How the rate falls.")
    warmup: Decay = Field(0.05, description="The share of the run over which the rate rises.")
    warmup_steps: Count | None = Field(None, description="The same in steps; it overrules `warmup`.")
    decay_factor: float = Field(0.2, gt=0, le=1, description="For `step`, `exponential` and `plateau`.")
    decay_steps: Count | None = Field(None, description="Steps for each `decay_factor`; by default a third of the run.")
    decay_power: float = Field(0.9, gt=0, description="For `polynomial`.")
    final_factor: Share = Field(0.0, description="The share of the peak rate that no schedule falls below.")
    plateau_patience: Count = Field(5, description="Validations without a gain before `plateau` lowers the rate.")

    validations: Items | None = Field(None, description="How many, evenly spread; the last is after the last step.")
    validate_every: Count | None = Field(
        None, description="In steps; it overrules `validations`. Each epoch with `patience` or `plateau`."
    )
    validation_steps: Tunable = Field(-1, description="Batches in each validation; -1 is all.")
    calibration_batches: int = Field(
        8,
        ge=0,
        lt=2**31,
        description="Of up to 8 training images, to measure batch normalisation anew before each validation.",
    )
    best_metric: str = Field(
        "miou",
        description="Picks the weights: `miou`, `mean_dice`, `pixel_accuracy`, `loss`, `iou.CLASS`, `dice.CLASS`.",
    )
    keep: Literal["best", "last"] = Field("best", description="Which weights are exported.")
    patience: Count | None = Field(None, description="Stops after this many validations without a gain.")

    recovery_tries: int = Field(3, description="Restarts after a bad loss. 0 fails at once; -1 never checks.")
    loss_bound: float = Field(1e6, gt=0, description="A loss above this is bad, as NaN is.")
    loss_bound_from: int = Field(0, ge=0, description="The step from which the bound applies.")

    augment: AugmentConfig = Field(default_factory=AugmentConfig.model_construct)
    input: InputConfig = Field(default_factory=InputConfig.model_construct)

    @field_validator("loss", mode="before")
    @classmethod
    def _from_names(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = given.replace("+", ",").split(",")
        weights = given if isinstance(given, dict) else dict.fromkeys(map(str, as_list(given)), 1.0)
        return {
            name if names_code(name.strip()) else key_name(name): weight for name, weight in sorted(weights.items())
        }

    @field_validator("validation_steps")
    @classmethod
    def _not_zero(cls, steps: int) -> int:
        if steps == 0:
            raise ValueError("should be -1 or at least 1")
        return steps


class PlannedAugment(AugmentConfig):
    flip_horizontal: bool = False
    flip_vertical: bool = False
    rotation: float = 0.0
    zoom: Decay = 0.0
    warped_share: Share = 1.0
    brightness: Amount = 0.0
    contrast: Decay = 0.0
    feature_dropout: Decay = 0.0


class PlannedTrain(TrainConfig):
    """The section once the planner has made its choices. A value that it had no reason to choose has no effect.

    None is left only for what a run may do without, such as a limit on its steps.
    """

    batch_size: int = DEFAULT_BATCH_SIZE
    views: int = 0
    validation_until: float = 1.0
    loss: dict[str, float] = {"cross_entropy": 1.0}
    class_balance: Share = 0.0
    foreground_share: Share = 0.0
    optimiser: Optimiser = "adamw"
    learning_rate: Amount = 0.0
    encoder_rate_factor: Amount = 1.0
    momentum: Decay = 0.0
    square_decay: Decay = 0.0
    weight_decay: Amount = 0.0
    schedule: Schedule = "constant"
    validations: Items = 1
    augment: PlannedAugment = Field(default_factory=PlannedAugment.model_construct)

    @property
    def trains_on_validation(self) -> bool:
        return self.validation_until < 1
