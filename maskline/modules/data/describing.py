"""Sums a survey up, for the steps that never see the files."""

import hashlib

import numpy as np

from maskline.modules.config.data import SPLITS
from maskline.modules.data.description import Description, SkippedPair
from maskline.modules.data.discovery import FoundSource
from maskline.modules.data.facts import PIXELS
from maskline.modules.data.labels import IGNORE
from maskline.modules.data.slices import slices_of, telling_keys
from maskline.modules.data.survey import Survey


def describe(
    survey: Survey, sources: list[FoundSource], channels: int, dtype: str, skipped: list[SkippedPair]
) -> Description:
    classes = survey.class_list
    weights = [source.settings.weight for source in sources]
    pixels = {split: np.zeros(IGNORE + 1, np.int64) for split in SPLITS}
    images = {split: np.zeros(len(classes.infos), np.int64) for split in SPLITS}
    digests = []
    for sample in survey.samples:
        pair, facts, labels = sample.pair, sample.facts, survey.labels[sample.pair.source]
        indices = survey.class_indices(sample)
        np.add.at(pixels[sample.split], indices, facts.tally[:, PIXELS])
        images[sample.split][list(survey.classes_in(sample))] += 1
        # What a tally leaves out: an absent mask, or the rarest of a noisy mask's values.
        rest = facts.height * facts.width - facts.tally[:, PIXELS].sum()
        pixels[sample.split][IGNORE if labels.others == "ignore" and pair.mask else classes.background] += rest
        # The source's own name is left out, so that moving or renaming the data changes nothing.
        about = ascii((pair.name, pair.source, pair.group, pair.slices[1:], sample.split, labels.others))
        digests.append(
            hashlib.sha256(about.encode() + facts.image_digest + facts.mask_digest + indices.tobytes()).digest()
        )
    settings = ascii((classes.infos, classes.background, channels, dtype, weights)).encode()
    sizes = sorted(((s.facts.height, s.facts.width) for s in survey.samples), key=lambda size: size[0] * size[1])
    height, width = np.median(sizes, axis=0).astype(int).tolist()
    return Description(
        digest=hashlib.sha256(settings + b"".join(sorted(digests))).hexdigest(),
        classes=classes.infos,
        background=classes.background,
        ignored_values=classes.ignored_values,
        class_pixels={split: tuple(pixels[split][: len(classes.infos)].tolist()) for split in SPLITS},
        class_images={split: tuple(counts.tolist()) for split, counts in images.items()},
        ignored_pixels=sum(int(counts[IGNORE]) for counts in pixels.values()),
        splits={split: sum(sample.split == split for sample in survey.samples) for split in SPLITS},
        channels=channels,
        dtype=dtype,
        median_size=(height, width),
        smallest_size=sizes[0],
        largest_size=sizes[-1],
        source_weights=tuple(weight or 1.0 for weight in weights) if any(weights) else (),
        skipped=tuple(skipped),
        slice_keys=telling_keys(slices_of(s.pair, s.facts) for s in survey.samples if s.split == "test"),
    )
