"""Counts a model's false regions along each edge of the images that it was not trained on.

python benchmarks/edge_regions.py DATA WORKDIR

A network that rounds an image's size up does so at the bottom and the right. If that misleads it, these two edges have
more false regions than the top and the left. The data's own edges may differ too, so --turned also counts with every
image turned by 180 degrees: a fault of the network stays at the bottom and the right, while the data's moves over.
"""

import argparse
from collections import Counter

import numpy as np

from maskline import load_config, load_model
from maskline.modules.data.decoding.rasters import Raster
from maskline.modules.evaluation.labelled_data import LabelledData, survey_for
from maskline.modules.events import ignore
from maskline.modules.inference.model import StoredModel
from maskline.modules.releases.data_history import data_history
from maskline.modules.tasks.regions import Regions
from maskline.pipeline.workdir import workdir_of

EDGES = {"top": np.s_[0], "left": np.s_[:, 0], "bottom": np.s_[-1], "right": np.s_[:, -1]}


def false_regions(predicted: np.ndarray, truth: np.ndarray, background: int) -> Counter[str]:
    """A false region lies wholly on the background. One in a corner counts for both of its edges."""
    regions = Regions.of(predicted != background)
    false = set(np.flatnonzero(regions.covered_by(truth != background) == 0) + 1)
    touching = {name: false.intersection(regions.labels[edge]) for name, edge in EDGES.items()}
    counts = {name: len(regions) for name, regions in touching.items()}
    return Counter(counts | {"no edge": len(false.difference(*touching.values())), "all": len(false)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="what the model was trained on")
    parser.add_argument("workdir", help="or a model's folder or file")
    parser.add_argument("--turned", action="store_true")
    options = parser.parse_args()
    model = load_model(options.workdir)
    history = data_history(workdir_of(model.path, None).root, StoredModel.read(model.path))
    config = load_config(overrides={"data.sources": [options.data]})
    survey, trained_on = survey_for(model.card, config.data, ignore, history)
    if not trained_on:
        parser.error("the model was trained on other data or splits, so it is not known which images it has seen")
    data = LabelledData.of_survey(survey, survey.samples)
    totals: dict[int, Counter[str]] = {turns: Counter() for turns in ((0, 2) if options.turned else (0,))}
    for split in ("validation", "test"):
        for pair in data.spread(split, split, ignore):
            for turns, total in totals.items():
                predicted = model.segment(Raster(np.rot90(pair.image.pixels, turns))).mask
                total.update(false_regions(predicted, np.rot90(pair.mask, turns), model.card.background), images=1)
    for turns, total in totals.items():
        counts = ", ".join(f"{name} {total[name]}" for name in (*EDGES, "no edge", "all"))
        print(f"False regions in {total['images']} images{', turned' if turns else ''}: {counts}")
