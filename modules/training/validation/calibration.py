"""Scores the parts that a model has not learned from, and weighs its prototypes against its U-Net."""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from maskline.modules import events
from maskline.modules.events import Event, Listener, warning
from maskline.modules.exports.card import Card, Evidence
from maskline.modules.inference.predictor import at_original_size, logits_in_bands
from maskline.modules.inference.runtimes import Network
from maskline.modules.inference.scenes import Scene
from maskline.modules.models.anomalies import FLAWS_NAME, FUSION_NAME, AddFlaws, Fusion, flaw_strengths
from maskline.modules.models.network import Weights, named_weights, set_weights
from maskline.modules.planning.anomalies import ENOUGH_HELD_BACK
from maskline.modules.tasks.decoding import PartScore, margins
from maskline.modules.training.features import view_key
from maskline.modules.training.input.parts import Part, pairs_of, parts_in
from maskline.modules.training.input.records import tile_windows
from maskline.modules.training.job import Job
from maskline.modules.training.prototypes import Prototypes, find_prototypes
from maskline.modules.training.validation.validator import for_the_predictor
from maskline.modules.wording import counted, listed

_MOST_DEFECTS = 100
_LOGITS_A_DEVIATION = 6.0  # of the good parts' greatest distances, where there is no U-Net to match
# How much the distance counts against the U-Net. It is as many times as the labelled defects lie further than the good
# parts, in units of this many deviations, which is about how far a U-Net from a few labels sets new defects apart.
_USUAL_SEPARATION, _WEIGHTS = 1.25, (0.5, 3.0)
# It counts less where most labelled defects are narrower than a patch: that blurs them, and a U-Net learns them soon.
_USUAL_FILL, _LEAST_FOR_NARROW = 0.8, 0.35
# Of the distance, and of lines and spots, each in deviations of the good parts. A thin line gets little for its area.
_WEIGHT_BESIDE_FLAWS, _FLAW_WEIGHTS = 0.6, (2.5, 1.0)
_LEAST_FLAW_DEVIATIONS = (4.0, 1.0)  # or on an even surface, the faintest mark would outweigh every other defect
_BELOW_THE_FLOOR = 0.75  # of the good parts, to whose scores a kind of flaw adds nothing
_UNMARKED = 0.6  # of the good parts have no pixel above a probability of a half
_NAMED = 3


def with_evidence(job: Job, unet: keras.Model | None, card: Card, listener: Listener) -> tuple[keras.Model, Card]:
    """Gives the whole network, with any prototypes, and a card with its scores of parts that it has not learned."""
    if unet and not job.plan.model.prototypes:
        return unet, card.model_copy(update={"evidence": unseen_evidence(job, unet, listener)})
    prototypes = find_prototypes(job, job.reserved_seconds, listener)
    name_the_oddest(prototypes, listener)
    fusion, evidence = fuse(job, unet, prototypes)
    of_unet = {name: weight.numpy() for name, weight in named_weights(unet).items()} if unet else {}
    network = job.task.network(job.plan.model, card)
    set_weights(network, of_unet | prototypes.weights | fusion)
    return network, card.model_copy(update={"evidence": evidence})


def unseen_evidence(job: Job, unet: keras.Model, listener: Listener) -> Evidence:
    """Scores the good parts that were held back, and the validation split's defects if they were not trained on."""
    validation = parts_in(job.validation_files)
    parts = [part for part in (*parts_in(job.train_files), *validation) if part.key in job.held_back]
    if not job.card.trained_on_validation:
        parts += [part for part in validation if not part.is_clean][:_MOST_DEFECTS]
    scores = _scores(job, for_the_predictor(unet, job.card, None), parts)
    name_the_highest(scores, listener)
    ranked = sorted(scores, key=scores.__getitem__)
    return Evidence(
        good=tuple(scores[part] for part in ranked if part.is_clean),
        defective=tuple(scores[part] for part in ranked if not part.is_clean),
    )


def fuse(job: Job, unet: keras.Model | None, prototypes: Prototypes) -> tuple[Weights, Evidence]:
    """Gives the weights of the last layers, and the scores that they give the good parts that were not learned from."""
    card, good = job.card, prototypes.good_parts
    unseen = _unseen_by_the_unet(job, prototypes) if unet else [*prototypes.suspects, *good]
    peaks = np.array([prototypes.peaks[part] for part in good])
    deviation = max(float(peaks.std()), 1e-3)
    fusion, flaws, of_unet = Fusion(len(card.classes), card.background), AddFlaws(), dict[str, np.ndarray]()
    fusion.build(None)
    if unet:
        predict = for_the_predictor(unet, card, None)
        images = (image[window] for _, image, _ in pairs_of(job, unseen) for window in tile_windows(job, image))
        of_unet = {view_key(image): predict(image[None]).astype(np.float16) for image in images}
    if job.task.is_supervised:
        leads = [margins(logits[0].transpose(2, 0, 1), card.background) for logits in of_unet.values()]
        defects = [peak for part, peak in prototypes.peaks.items() if not part.is_clean]
        separation = (np.quantile(defects, 0.75) - np.median(peaks)) / deviation
        spread = max(1.0, float(np.std([float(lead.max()) for lead in leads])))
        weight = np.clip(separation / _USUAL_SEPARATION, *_WEIGHTS)
        weight *= np.clip(prototypes.patch_fill / _USUAL_FILL, _LEAST_FOR_NARROW, 1)
        fusion.gain.assign(weight * spread / deviation)
        fusion.floor.assign(min(0.0, np.median([float(np.median(lead)) for lead in leads])))
    elif unet:
        # Each kind has a floor of its own: spots may be common on these good parts, and lines rare.
        usual = np.array([np.max(flaw_strengths(logits.astype(np.float32)), (0, 1, 2)) for logits in of_unet.values()])
        weights = _FLAW_WEIGHTS / np.maximum(usual.std(0), _LEAST_FLAW_DEVIATIONS)
        flaws.build(None)
        flaws.floors.assign(np.quantile(usual, _BELOW_THE_FLOOR, axis=0))
        flaws.gains.assign(weights * deviation / _WEIGHT_BESIDE_FLAWS)
        fusion.gain.assign(_WEIGHT_BESIDE_FLAWS * _LOGITS_A_DEVIATION / deviation)
    else:
        fusion.gain.assign(_LOGITS_A_DEVIATION / deviation)

    def fused(images: np.ndarray) -> np.ndarray:
        key = view_key(images[0])
        distances = tf.image.resize(prototypes.tiles[key].distances[None, ..., None], images.shape[1:3], "bilinear")
        inputs = [distances, tf.cast(of_unet[key], tf.float32)] if unet else [distances]
        return fusion([flaws(inputs)] if flaws.built else inputs).numpy()

    highest = [
        max(float(margins(band, card.background).max()) for band in bands) for _, bands in _logits(job, fused, unseen)
    ]
    fusion.bias.assign(-np.quantile(highest, _UNMARKED))
    # A suspect may be a good part after all, so it counts, but only as much as the oddest of the others.
    scores = sorted(_scores(job, fused, [part for part in unseen if part not in prototypes.suspects]).values())
    evidence = Evidence(good=tuple(scores + scores[-1:] * (len(unseen) - len(scores))))
    layers = ((FUSION_NAME, fusion), (FLAWS_NAME, flaws))
    return {f"{name}-{weight.name}": weight.numpy() for name, layer in layers for weight in layer.weights}, evidence


def _unseen_by_the_unet(job: Job, prototypes: Prototypes) -> list[Part]:
    """Gives the held-back parts. Those with a relative among the trained ones are left out, if enough remain."""
    held = [part for part in prototypes.peaks if part.key in job.held_back]
    known = {tile.part for tile in prototypes.tiles.values() if not tile.relatives <= {*held}}
    strangers = [part for part in held if part not in known]
    return strangers if len(strangers) >= max(ENOUGH_HELD_BACK, len(held) / 2) else held


def _logits(job: Job, network: Network, parts: list[Part]) -> Iterator[tuple[Part, Iterator[np.ndarray]]]:
    """Gives each part's logits at its image's own size, as a served model does."""
    for part, image, _ in pairs_of(job, parts):
        scene = Scene.of_pixels(image)
        yield part, at_original_size(logits_in_bands(network, scene, job.card.geometry), scene.size, part.size)


def _scores(job: Job, network: Network, parts: list[Part]) -> dict[Part, float]:
    scores = {}
    for part, bands in _logits(job, network, parts):
        score = PartScore(job.card.background, job.card.score_area)
        for logits in bands:
            score.add(logits[: len(job.card.classes)])
        scores[part] = score.value
    return scores


def name_the_oddest(prototypes: Prototypes, listener: Listener) -> None:
    if suspects := [part.file for part in prototypes.suspects]:
        text = (
            f"Very unlike the other good parts: {listed(suspects, 2 * _NAMED)}. "
            "The model does not count these as good. Look at them, and take out any that has a defect."
        )
        listener(warning(text))
    else:
        listener(_the_oddest_of(prototypes.good_parts))


def name_the_highest(scores: dict[Part, float], listener: Listener) -> None:
    """A U-Net can't tell a defect with no label from its own false alarm, so only the user can leave one out."""
    good = sorted((part for part in scores if part.is_clean), key=lambda part: -scores[part])
    typical = float(np.median([score for part, score in scores.items() if not part.is_clean] or np.inf))
    if suspects := [part.file for part in good if scores[part] > max(typical, 0)]:
        text = (
            f"Counted as good, but scored higher than half of the defects: {listed(suspects, 2 * _NAMED)}. "
            "Such parts raise the least score, and then more defects are missed. Look at them, and label any that has "
            "a defect. `maskline audit` looks for more."
        )
        listener(warning(text))
    else:
        listener(_the_oddest_of(good))


def _the_oddest_of(good: list[Part]) -> Event:
    """`good` has the oddest first."""
    text = f"  The oddest of {counted(len(good), 'good part')}, in case a defect has slipped in: "
    return events.note(text + ", ".join(part.file for part in good[:_NAMED]))
