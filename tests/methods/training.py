"""What training gives, from the plan to the served graph. All weights and inputs are drawn by NumPy."""

import itertools
from typing import get_args

import keras
import numpy as np
import tensorflow as tf
from scipy import ndimage

from maskline import load_config
from maskline.modules.config.model import ModelConfig
from maskline.modules.config.train import PlannedTrain, TrainConfig
from maskline.modules.events import ignore
from maskline.modules.exports.saved_model import decide, export_model, in_tiles
from maskline.modules.models.network import ARCHITECTURES, build_network, named_weights, set_weights
from maskline.modules.planning.plan import Machine, Situation
from maskline.modules.planning.planner import make_plan
from maskline.modules.planning.resolution import geometry_of
from maskline.modules.preprocessing.geometry import Geometry
from maskline.modules.tasks.losses import LOSSES, make_loss
from maskline.modules.training.distribution.cluster import Cluster
from maskline.modules.training.distribution.strategies import Team
from maskline.modules.training.input.batches import Share, training_batches, training_records
from maskline.modules.training.input.parts import Part
from maskline.modules.training.learner import Learner
from maskline.modules.training.loop import train
from maskline.modules.training.optimisers import Optimiser, rate_factor
from maskline.modules.training.prototypes import Tile, cluster_patches
from maskline.modules.training.setup.job_planner import load_encoder
from maskline.modules.training.tracking import Trackers
from maskline.modules.training.validation.thresholds import tune
from tests.encoders import timm_weights, write_weights
from tests.jobs import TINY, job_in
from tests.methods.results import approximate, exact
from tests.samples import described, photo, random_for, shapes

DATA_SETS = {
    "photos": described(pixels=(6, 3, 1)),
    "street scenes": described((720, 960), pixels=(30, *range(1, 12)), thin=4),
    "thin defects": described((2000, 3000), pixels=(999, 1), thin=1.5, channels=1),
    "16-bit scenes": described((512, 512), pixels=(8, 2), channels=13, dtype="uint16"),
}
LENGTHS = ("seed=0", "train.time_budget=1m", "train.time_budget=20m", "train.time_budget=48h", "train.epochs=3")
NETWORKS = {
    **{name: {"architecture": name} for name in ARCHITECTURES if name != "unet"},
    "unet": {"depth": 2, "width": 4},
    "unet, group": {"depth": 1, "width": 8, "normalisation": "group", "upsampling": "bilinear", "activation": "elu"},
    "unet, instance": {"depth": 1, "width": 4, "normalisation": "instance", "upsampling": "nearest"},
    "resnet18": {"encoder": "resnet18", "encoder_stages": 2, "output_stride": 2, "width": 4},
    "resnet50": {"encoder": "resnet50", "encoder_stages": 1, "output_stride": 1, "width": 4},
    **{
        name: {"encoder": name, "encoder_stages": 1, "output_stride": 2, "width": 4, "pixel_path": True}
        for name in ("convnext-tiny", "dinov2-small", "dinov2-hybrid", "mobilenetv4-small")
    },
}


def normal(key, *shape):
    return random_for(key).standard_normal(shape, np.float32)


def with_drawn_weights(network):
    def drawn(name, shape):
        values = random_for(name).random(shape, np.float32) * 2 - 1
        if len(shape) > 1:
            return values * np.sqrt(3 / np.prod(shape[:-1]), dtype=np.float32)
        return 0.2 * values + name.endswith(("gamma", "variance"))

    set_weights(network, {name: drawn(name, tuple(weight.shape)) for name, weight in named_weights(network).items()})
    return network


def results(folder):
    for part in (plans, batches, networks, losses, optimisers, schedules, steps, blending, tuning, clusters):
        yield from part(folder / part.__name__)


def plans(folder):
    machine = Machine(flops=1e11, precision="float32", reason="measured")
    for name, data in DATA_SETS.items():
        found = []
        for length, weights in itertools.product(LENGTHS, [[], ["model.encoder=none"]]):
            situation = Situation(data, 300, None if "epochs" in length else machine)
            plan = make_plan(load_config(overrides=[length, *weights]), situation).config
            geometry = geometry_of(plan.model)
            found += [plan.model_dump(mode="json", exclude_defaults=True), geometry.size, geometry.overlap]
        yield f"plans for {name}", exact(found)


def batches(folder):
    patches = [overrides for overrides in TINY if "input_size" not in overrides] + [
        "model.patch_size=8",
        "model.scale=1",
    ]
    changes = "flip_vertical: true, quarter_turns: true, rotation: 20, zoom: 0.2, brightness: 0.2, contrast: 0.2"
    settings = ["train.foreground_share=0.5", f"train.augment={{{changes}, gamma: 0.2, noise: 0.1}}"]
    job = job_in(folder, *settings, base=patches, weights=(1, 3))
    taken = training_batches(job, training_records(job, Share()), Share(), step=0, attempt=0).take(3)
    images, masks = zip(*taken.as_numpy_iterator(), strict=True)
    yield "sampled and augmented patches", approximate(images, np.minimum(masks, 2))


def networks(folder):
    folder.mkdir()
    image = normal("image", 2, 21, 27, 4)  # of a size that needs padding
    for name, settings in NETWORKS.items():
        config = ModelConfig(**settings)
        network = with_drawn_weights(build_network(config, channels=4, classes=2))
        if name == "resnet18":
            load_encoder(
                network, write_weights(folder / "encoder.safetensors", timm_weights((2, 2))).read_bytes(), config
            )
        yield f"network {name}", approximate(network(image, training=False))


def losses(folder):
    data, masks = described(pixels=(20, 4, 1)), np.stack([shapes(key, 3, (12, 14)) for key in "ab"]).astype(np.int32)
    masks[:, 0] = 255
    for name in LOSSES:
        config = PlannedTrain(loss=name, class_balance=0.5)
        poor, coarse = normal("logits", 2, 12, 14, 3), normal("logits", 2, 6, 7, 3)
        cases = ((poor, 1), (poor + 5 * np.eye(256, 3, dtype=np.float32)[masks], 1), (coarse, 2))
        values = [make_loss(config, data, stride)(tf.constant(logits), masks) for logits, stride in cases]
        yield f"loss {name}", approximate(values)


def optimisers(folder):
    settings = {"momentum": 0.9, "square_decay": 0.99, "weight_decay": 0.1, "clip_norm": 3, "average_decay": 0.3}
    for name in get_args(PlannedTrain.model_fields["optimiser"].annotation):
        inputs = keras.Input((4,))
        network = with_drawn_weights(keras.Model(inputs, keras.layers.Dense(3, use_bias=False, name="dense")(inputs)))
        optimiser = Optimiser(network, PlannedTrain(optimiser=name, **settings))
        for step in range(1, 6):
            optimiser.apply([tf.constant(normal(step, 4, 3))], tf.constant(0.1), tf.constant(float(step)))
        weights = [optimiser.variables[f"{kind}/dense-kernel"].numpy() for kind in ("weights", "average")]
        yield f"optimiser {name}", approximate(*weights)


def schedules(folder):
    for name in get_args(get_args(TrainConfig.model_fields["schedule"].annotation)[0]):
        config = PlannedTrain(schedule=name)
        yield f"schedule {name}", exact([rate_factor(config, step, step / 50, step // 20) for step in range(51)])


def steps(folder):
    """With SGD, since Adam blows the rounding errors of a gradient near 0 up into whole steps."""
    settings = ["train.optimiser=sgd", "train.learning_rate=0.2", "train.steps=4", "train.validations=1"]
    # ReLU's gradient jumps at 0, where rounding decides.
    job = job_in(folder, *settings, "model.activation=elu", "train.calibration_batches=2", "runtime.tensorboard=false")
    team = Team(job, Cluster(), 0)
    learner = Learner(job, team)
    with_drawn_weights(learner.network)
    before = learner.weights()
    validator = train(job, team, learner, Trackers(job, active=False), ignore, lambda: False)
    changes = np.concatenate([(learner.chosen[name] - before[name]).ravel() for name in sorted(before)])
    yield "four steps and a validation", approximate(10 * changes, learner.state.metrics["loss"])

    tiles = Geometry(mode="tiles", height=96, width=96, scale=0.8, overlap=32)
    card = job.card.model_copy(update={"geometry": tiles, "thresholds": {"crack": 0.3}, "min_region": {"crack": 3}})
    export_model(with_drawn_weights(validator().network), card, job.export_folder)
    answer = tf.saved_model.load(job.export_folder).signatures["pixels"](image=np.float32(photo(0, (150, 130))))
    yield "served probabilities", approximate(answer["probabilities"])
    yield (
        "served decision",
        exact(decide(tf.constant(normal("decision", 30, 40, 2) * [3, 1], tf.float32), card).numpy()),
    )


def blending(folder):
    """Of tiles that disagree, as those of a small network hardly do."""
    tiles = Geometry(mode="tiles", height=96, width=96, overlap=32)
    blended = in_tiles(lambda tile: tf.cumsum(tf.cumsum(tile, 0), 1) / 1000, tf.ones((150, 130, 1)), tiles, classes=1)
    yield "blended tiles", approximate(blended)


def tuning(folder):
    for kind, data in (("sparse", described(pixels=(98, 1, 1))), ("dense", described(pixels=(1, 1, 1)))):
        found = []
        for bias, count in itertools.product((-1.5, -0.5, 0.5, 1.5), (4, 5)):
            seen = []
            for number in range(count):
                truth, noise = shapes(number, 3), ndimage.uniform_filter(normal(number, 32, 40, 3), (3, 3, 1))
                seen.append(((2.5 * np.eye(3)[truth] + 2 * noise + [bias, 0, 0]).astype(np.float16), truth))
            tuned = tune(seen, data, ModelConfig(), area_ratio=2)
            found.append([tuned.thresholds, tuned.min_region])
        assert any(thresholds for thresholds, _ in found)
        yield f"tuning on {kind} data", exact(found)


def clusters(folder):
    parts = [Part(str(number), "", str(number), (64, 64), True) for number in range(12)]
    (prototypes,), peaks, _ = cluster_patches([Tile(part, "", [normal(part.key, 4, 4, 8)]) for part in parts], 32)
    yield "prototypes, and each part's distance", approximate(prototypes, list(peaks.values()))
