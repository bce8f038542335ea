"""Verdicts on made-up predictions, through the real counting and the real gate, without training anything."""

from functools import reduce
from types import SimpleNamespace

import numpy as np

from maskline.modules.config.gate import GateConfig
from maskline.modules.data.survey.inventory import labels_digest
from maskline.modules.evaluation.metrics import ImageResults, result_line, sliced_metrics
from maskline.modules.exports.card import Card, Normalisation
from maskline.modules.preprocessing.geometry import Geometry
from maskline.modules.releases.serving_folder import Release
from maskline.modules.releases.training_record import TrainingRecord
from maskline.modules.releases.verdicts import Candidate, Released, judge
from maskline.modules.tasks.counts import Predicted, Truth, add_counts, count_confusion, score
from tests.samples import described

DATA = described(pixels=(40, 1, 1))
VERSIONS = {"baseline": 7, "reference": 3, "older": 2}


def parts(count=40):
    """Each has a large crack and a speck of one. Two in five have class_2, one in five is of the night shift, and
    one in eight is clean."""
    for number in range(count):
        mask = np.zeros((64, 96), np.uint8)
        if number % 8:
            mask[10:50, 10:50], mask[56:60, 5:9] = 1, 1
            mask[10:40, 60:90] = 2 * (number % 5 < 2)
        shift = "night" if number % 5 == 4 else "day"
        yield SimpleNamespace(
            mask=mask, file=f"part{number}.png", group=str(number), slices=[f"shift={shift}"], number=number
        )


def sloppy(part, rows=6):
    """Misses the first rows of every large region."""
    mask = part.mask.copy()
    mask[10 : 10 + rows] = 0
    return mask


def card_for(data, fingerprint="earlier"):
    normalisation = Normalisation(mean=[0] * 3, deviation=[1] * 3)
    return Card.describing(
        data, geometry=Geometry(height=8, width=8), normalisation=normalisation, fingerprint=fingerprint
    )


def record_for(masks, split="train", data=DATA, **settings):
    """`masks` has a word for the mask of each picture, by its number."""
    pairs = [
        {"image": f"p{number}", "split": split, "mask": mask, "classes": (0, 1)}
        | {"labels": labels_digest(mask, (0, 1), data.class_names)}
        for number, mask in masks.items()
    ]
    return TrainingRecord(classes=data.classes, pairs=pairs, settings={"seed": 0} | settings)


def as_candidate(record=None, fingerprint="new", weights=None):
    record = record or record_for({})
    return Candidate(fingerprint, record, [f"part{pair.image[1:]}.png" for pair in record.pairs], weights)


def evaluate(candidate, images=None, data=DATA, earlier=None, rules=None, about=None, **models):
    """Each model is a function from a part to its mask; `models` are those of VERSIONS."""
    images, models, lines = list(images or parts()), {"candidate": candidate, **models}, []
    counts = {role: {} for role in models}
    for part in images:
        truth, predicted = Truth(part.mask, data), {role: model(part) for role, model in models.items()}
        predicted = {role: Predicted(mask, 8 * (mask > 0).astype(np.uint8)) for role, mask in predicted.items()}
        counted = {role: truth.count(prediction) for role, prediction in predicted.items()}
        facts = {"file": part.file, "group": part.group, "slices": part.slices, "picture": f"p{part.number}"}
        lines.append(result_line(facts | {"doubted": truth.doubted_share(list(predicted.values()))}, counted))
        for role, name in ((role, name) for role in models for name in ("", *part.slices)):
            counts[role].setdefault(name, []).append(counted[role])
    metrics = {
        role: sliced_metrics({name: reduce(add_counts, parts) for name, parts in by_slice.items()}, data)
        for role, by_slice in counts.items()
    }
    blind = sum(count_confusion(part.mask, 0 * part.mask, len(data.classes)) for part in images)
    metrics["blind"] = score(blind, data.class_names)
    released = {
        role: Released(card_for(data), Release(fingerprint="earlier", version=version))
        for role, version in VERSIONS.items()
        if role in models
    }
    results = ImageResults(lines, len(data.classes))
    arguments = results, data, released | (earlier or {}), GateConfig(**rules or {})
    verdict = judge(about or as_candidate(), metrics, *arguments)
    return SimpleNamespace(verdict=verdict, results=results, metrics=metrics, arguments=arguments)
