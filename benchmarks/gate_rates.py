"""How often the gate passes a better, an equal and a worse model, by the number of test images.

    python benchmarks/gate_rates.py [--trials 400] [--seed 0] [--set gate.undecided=push]

Masks are drawn, and go through the product's own counting and gate. An image has up to three blobs of two classes, and
a third of the images have tiny specks too. A model draws each blob a little out of place, the more so the harder the
blob is. It misses the faintest specks, and now and then marks one that isn't there. A model's true scores are those on
a pool of thousands of images, and each trial draws its test images from that pool.

The second table is about false alarms. Each trial has a number of clean images, and 12 or more with defects. Some
images have a blemish, such as dust, and a model marks the blemishes that look strong enough to it.
"""

import argparse
from dataclasses import dataclass, replace
from functools import cache, reduce

import numpy as np
from PIL import Image, ImageDraw
from scipy import special
from scipy.optimize import brentq

from maskline import load_config
from maskline.modules.config.gate import GateConfig
from maskline.modules.data.description import ClassInfo, Description
from maskline.modules.evaluation.gate.decision import decide
from maskline.modules.evaluation.gate.measures import Rival
from maskline.modules.evaluation.gate.verdict import Verdict
from maskline.modules.evaluation.metrics import (
    BASELINE,
    BLIND,
    CANDIDATE,
    OVERALL,
    ImageResults,
    result_line,
    sliced_metrics,
)
from maskline.modules.tasks.counts import Counts, Predicted, Truth, add_counts, count_confusion, score

SIDE, POOL, SIZES, RELEASES = 160, 3000, (10, 20, 50, 200), 10
SLOPPINESS = 0.12  # the live model's: how far out of place a blob is, in radii
CANDIDATES = {  # the true change in mIoU, and the share of the live model's specks that are still found
    "Gains 0.03 mIoU": (0.03, 1.0),
    "Equal": (0.0, 1.0),
    "Loses 0.03 mIoU": (-0.03, 1.0),
    "Loses 0.05 mIoU": (-0.05, 1.0),
    "Loses 30% of the tiny defects": (0.0, 0.7),
    "Loses 50% of the tiny defects": (0.0, 0.5),
}
CLEAN_SIZES, WITH_DEFECTS = (6, 12, 30), 12
ALARM_CANDIDATES = {  # the live model's false alarms, and the candidate's
    "Equal, at 10%": (0.1, 0.1),
    "Equal, at 50%": (0.5, 0.5),
    "Rise from 10% to 40%": (0.1, 0.4),
    "Rise from 50% to 80%": (0.5, 0.8),
    "Fall from 60% to 30%, and one small region is lost": (0.6, 0.3),
}
NAMES = ["background", "crack", "stain"]
DATA = Description.model_validate(
    {"classes": [ClassInfo(name=name, value=at) for at, name in enumerate(NAMES)], "background": 0}
    | {"class_pixels": {"test": (1, 1, 1)}, "ignored_values": (), "ignored_pixels": 0, "splits": {}, "digest": ""}
    | {"channels": 1, "dtype": "uint8"}
    | dict.fromkeys(("median_size", "smallest_size", "largest_size"), (SIDE, SIDE))
)


@dataclass(frozen=True)
class Model:
    sloppiness: float = SLOPPINESS
    specks_kept: float = 1.0
    luck: int = 1  # seeds its own errors
    false_alarms: float = 0.05  # the share of images in which it marks a speck that isn't there
    blemish_luck: int = 0  # seeds which blemishes it marks; with 0, its false alarms have no cause in the image
    finds_small: bool = True


def faintness_of_blemish(image: int, model: Model) -> float:
    """From 0 to 1, evenly. It is mostly up to the image, and partly up to the model."""
    shared, private = (np.random.default_rng([seed, image, 2]).normal() for seed in (0, model.blemish_luck))
    return special.ndtr((2 * shared + private) / 5**0.5)


def draw(image: int, model: Model | None) -> np.ndarray:
    """With no model, the truth."""
    scene, luck = np.random.default_rng([0, image]), np.random.default_rng([model.luck if model else 0, image, 1])
    canvas = Image.new("L", (SIDE, SIDE))
    pen = ImageDraw.Draw(canvas)
    for corner in scene.permutation([(40, 40), (40, 120), (120, 40)])[: scene.integers(0, 4)]:
        radius, kind, hardness = scene.uniform(19, 32), scene.integers(1, 3), scene.lognormal(0, 0.5)
        errors = luck.normal(0, 1, 4) * (model.sloppiness * hardness * radius if model else 0)
        box = np.sort(np.stack([corner - radius, corner + radius]) + errors.reshape(2, 2), axis=0)
        pen.ellipse(box.ravel().tolist(), int(kind))
    for place in range(scene.integers(1, 4) * (scene.random() < 1 / 3)):
        faintness, overlooked = scene.random(), luck.random() < 0.05
        if not model or (faintness < 0.9 * model.specks_kept and not overlooked):
            pen.ellipse([95 + 20 * place, 140, 103 + 20 * place, 148], 1)
    if model and (faintness_of_blemish(image, model) if model.blemish_luck else luck.random()) < model.false_alarms:
        pen.ellipse([120, 100, 126, 106], 1)
    if image == POOL and (not model or model.finds_small):  # the one image with a small region
        pen.ellipse([92, 96, 114, 118], 1)
    return np.asarray(canvas)


@cache
def truth(image: int) -> Truth:
    return Truth(draw(image, None), DATA)


@cache
def counts(image: int, model: Model) -> Counts:
    return truth(image).count(Predicted(draw(image, model)))


@cache
def true_miou(model: Model) -> float:
    confusion = sum(count_confusion(truth(image).mask, draw(image, model), len(NAMES)) for image in range(POOL))
    return score(np.asarray(confusion), NAMES)["miou"]


def model_with(change: float, specks_kept: float, luck: int) -> Model:
    def excess(sloppiness: float) -> float:
        return true_miou(Model(sloppiness, 1.0, luck)) - true_miou(Model()) - change

    return Model(brentq(excess, 0.02, 0.3, xtol=5e-4), specks_kept, luck)


def verdict_on(images: np.ndarray, candidate: Model, released: dict[int, Model], rules: GateConfig) -> Verdict:
    """`released` are the live model and the references, by version."""
    newest_first = sorted(released, reverse=True)
    rivals = [
        Rival(str(version) if at else BASELINE, "", [0, 1, 2], version) for at, version in enumerate(newest_first)
    ]
    models = {CANDIDATE: candidate} | {rival.role: released[rival.version or 0] for rival in rivals}
    lines = [
        result_line(
            {"file": str(image), "group": str(image), "slices": [], "picture": str(image)},
            {role: counts(image, model) for role, model in models.items()},
        )
        for image in images.tolist()
    ]
    total = reduce(add_counts, (counts(image, candidate) for image in images.tolist()))
    all_background = np.pad(total["confusion"].sum(axis=1, keepdims=True), ((0, 0), (0, len(NAMES))))
    metrics = {CANDIDATE: sliced_metrics({OVERALL: total}, DATA), BLIND: score(all_background, NAMES)}
    return decide(metrics, ImageResults(lines, len(NAMES)), DATA, rivals, rules)


def specks_lost_in_a_slide(images: np.ndarray, candidates: list[Model], rules: GateConfig) -> float:
    released = {1: Model()}
    for candidate in candidates:
        verdict = verdict_on(images, candidate, released, rules)
        if verdict.decision == "passed":
            released = {next_reference: released[next_reference] for next_reference in verdict.next_references} | {
                max(released) + 1: candidate
            }
    return 1 - released[max(released)].specks_kept


def row(name: str, shares: list[np.floating]) -> None:
    print(f"| {name} |", *(f"{share:.0%} |" for share in shares), flush=True)


def heading(title: str, sizes: tuple[int, ...]) -> None:
    print(f"\n| {title} |", *(f"{size} |" for size in sizes))
    print("| --- " * (len(sizes) + 1) + "|")


def share_passed(tests: list[np.ndarray], candidate: Model, live: Model, rules: GateConfig) -> np.floating:
    return np.mean([verdict_on(images, candidate, {1: live}, rules).decision == "passed" for images in tests])


def print_false_alarm_rates(trials: int, random: np.random.Generator, rules: GateConfig) -> None:
    """Both models draw the defects alike, so that nothing but the false alarms can stop the candidate."""
    is_clean = np.array([not truth(image).mask.any() for image in range(POOL)])
    clean, others = np.flatnonzero(is_clean), np.flatnonzero(~is_clean)

    def draw_test(size: int) -> np.ndarray:
        with_defects = random.choice(others, max(WITH_DEFECTS, size) - 1, replace=False)
        return np.concatenate([random.choice(clean, size, replace=False), with_defects, [POOL]])

    tests = {size: [draw_test(size) for _ in range(trials)] for size in CLEAN_SIZES}
    heading("False alarms: share that passes, by clean test images", CLEAN_SIZES)
    for name, (before, after) in ALARM_CANDIDATES.items():
        live = Model(false_alarms=before, blemish_luck=1)
        candidate = replace(live, false_alarms=after, finds_small=after >= before, blemish_luck=2)
        row(name, [share_passed(tests[size], candidate, live, rules) for size in CLEAN_SIZES])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    rules, random = load_config(overrides=arguments.set).gate, np.random.default_rng(arguments.seed)
    tests = {size: [random.choice(POOL, size, replace=False) for _ in range(arguments.trials)] for size in SIZES}

    print(f"The live model's true mIoU is {true_miou(Model()):.3f}.")
    heading("Share that passes, by test images", SIZES)
    for name, (change, kept) in CANDIDATES.items():
        candidate = model_with(change, kept, luck=2)
        row(name, [share_passed(tests[size], candidate, Model(), rules) for size in SIZES])

    # Each is a little better at the blobs than the one before, and finds a seventh fewer of the specks.
    slide = [Model(SLOPPINESS * 0.96**step, (6 / 7) ** step, 2 + step) for step in range(1, RELEASES + 1)]
    few = arguments.trials // 4
    lost = [np.mean([specks_lost_in_a_slide(test, slide, rules) for test in tests[size][:few]]) for size in SIZES]
    row(f"Tiny defects lost over a slide of {RELEASES} releases", lost)
    print_false_alarm_rates(arguments.trials, random, rules)


if __name__ == "__main__":
    main()
