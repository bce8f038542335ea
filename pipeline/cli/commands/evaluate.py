"""`maskline evaluate`"""

import math
from typing import TYPE_CHECKING

import click

from maskline.modules.errors import InputError
from maskline.pipeline.cli.options import Shared, data_option, model_option, runtime_option, shared_options

if TYPE_CHECKING:
    from maskline.modules.inference.runtimes import Runtime


@click.command()
@data_option
@model_option
@runtime_option("TensorFlow for a folder, as in the gate")
@click.option("--split", type=click.Choice(["train", "validation", "test", "all"]), help="The pairs to score.")
@click.option("--watch", is_flag=True, help="Score each new checkpoint of the workdir's run, on its validation split.")
@click.option("--timeout", default="10m", metavar="DURATION", help="How long --watch waits for one.  [default: 10m]")
@shared_options
def evaluate(
    shared: Shared,
    data: tuple[str, ...],
    model: str | None,
    runtime: "Runtime | None",
    split: str | None,
    watch: bool,
    timeout: str,
) -> int:
    """Score a model on labelled data.

    If the model was trained on this data, or the data comes with a test split, only the test split is scored.
    Otherwise every pair is.
    """
    config = shared.config(data)
    if watch and (data or model or split):
        raise InputError(
            "--watch scores a run's own checkpoints, on that run's data.\nLeave out --data, --model and --split."
        )
    if watch:
        return _watch(shared, timeout)
    if not config.data.sources:
        raise InputError("No data is named.\nGive --data a folder of images and masks.")

    from maskline.modules.environment import tensorflow_silenced
    from maskline.modules.evaluation.labelled_data import describe_seen, samples_in, seen_among, survey_for
    from maskline.modules.evaluation.scoring import score_samples
    from maskline.modules.inference.model import Model
    from maskline.modules.releases.held_out import data_history, pictures_seen_by
    from maskline.modules.wording import counted
    from maskline.pipeline.cli.display import print_json, say, short_path
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.cli.scores import print_scores
    from maskline.pipeline.workdir import find_model, workdir_of

    path = find_model(model, shared.workdir)
    stored = shared.stored_model(path)
    runtime = stored.runtime_for(runtime or ("tensorflow" if path.is_dir() else None))
    home = workdir_of(path, shared.workdir).root
    with ProgressDisplay() as progress:
        survey, trained_on = survey_for(stored.card, config.data, progress, data_history(home, stored))
        split = split or ("test" if trained_on or survey.splits_given else "all")
        progress({"kind": "survey", "survey": survey, "with_splits": split != "all"})
        samples = samples_in(survey, split)
        with tensorflow_silenced():
            metrics = score_samples(Model(stored, runtime), survey, samples, progress)
    seen = pictures_seen_by(stored, home)
    warning = describe_seen("The model", seen, samples)
    if shared.as_json:
        scored = {"model": str(path), "runtime": runtime, "split": split, "pairs": len(samples)}
        known = {"seen": len(seen_among(samples, seen)) if seen else None, "warnings": [warning] if warning else []}
        print_json(scored | known | {"metrics": metrics})
    else:
        pairs = counted(len(samples), "pair")
        which = f"all {pairs}" if split == "all" else f"the {pairs} of the {split} split"
        say(f"\nScores of {short_path(path)} on {which}:")
        print_scores(metrics)
    if warning:
        say(warning, "yellow", stderr=shared.as_json)
    return 0


def _watch(shared: Shared, timeout: str) -> int:
    from maskline.modules.config.values import parse_duration
    from maskline.modules.environment import tensorflow_silenced
    from maskline.modules.wording import figure
    from maskline.pipeline.cli.display import print_json, say
    from maskline.pipeline.workdir import DEFAULT_WORKDIR, Workdir

    try:
        seconds = math.inf if timeout.lower() in ("inf", "infinity") else parse_duration(timeout)
    except ValueError as error:
        raise InputError(f"--timeout is {timeout}, but {error}.") from None
    workdir, scored = Workdir(shared.workdir or DEFAULT_WORKDIR), []
    with tensorflow_silenced():
        from maskline.modules.training.validation.watch import score_checkpoints, wait_for_job
    for result in score_checkpoints(wait_for_job(workdir.training, seconds, workdir.is_busy), seconds):
        scored.append(result)
        metrics = result["metrics"]
        caution = " (the run now trains on these images too, which flatters the score)" * result["trained_on"]
        say(
            f"step {result['step']}: mIoU {figure(metrics['miou'])}, loss {figure(metrics['loss'])}{caution}",
            stderr=shared.as_json,
        )
    if shared.as_json:
        print_json({"split": "validation", "checkpoints": scored})
    return 0
