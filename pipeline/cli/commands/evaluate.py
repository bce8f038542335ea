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
    Otherwise every pair is, except those that the model has learned from, and their near-duplicates.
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
    from maskline.modules.evaluation.labelled_data import describe_seen, samples_to_score, seen_among, survey_for
    from maskline.modules.evaluation.scoring import score_samples
    from maskline.modules.events import Warnings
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
    seen = pictures_seen_by(stored, home)
    with ProgressDisplay() as progress:
        warnings = Warnings(progress)
        survey, trained_on = survey_for(stored.card, config.data, warnings, data_history(home, stored))
        split, samples = samples_to_score(survey, split, trained_on, seen)
        progress({"kind": "survey", "survey": survey, "with_splits": split not in ("all", "unseen")})
        with tensorflow_silenced():
            metrics = score_samples(Model(stored, runtime), survey, samples, progress)
    warning = describe_seen("The model", seen, samples)
    if shared.as_json:
        scored = {"model": str(path), "runtime": runtime, "split": split, "pairs": len(samples)}
        known = {"seen": len(seen_among(samples, seen)) if seen else None}
        print_json(scored | known | {"warnings": [*warnings.texts, *filter(None, [warning])], "metrics": metrics})
    else:
        pairs = counted(len(samples), "pair")
        named = {"all": f"all {pairs}", "unseen": f"the {pairs} that it has not learned from"}
        which = named.get(split, f"the {pairs} of the {split} split")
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
    job = wait_for_job(workdir.training, seconds, workdir.is_busy)
    for result in score_checkpoints(job, seconds):
        scored.append(result)
        metrics = result["metrics"]
        line = f"step {result['step']}: mIoU {figure(metrics['miou'])}, loss {figure(metrics['loss'])}"
        say(line, stderr=shared.as_json)
    if job.plan.train.trains_on_validation:
        say(
            "Later checkpoints are not scored: with so few labels, the run then trains on the validation images too. "
            "To keep them apart, train with --set train.validation_until=1",
            stderr=shared.as_json,
        )
    if shared.as_json:
        print_json({"split": "validation", "checkpoints": scored})
    return 0
