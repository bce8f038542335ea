"""`maskline evaluate`, `compare` and `tune`"""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from maskline.modules.errors import InputError
from maskline.pipeline.cli.commands.training import REJECTED
from maskline.pipeline.cli.options import Shared, data_option, model_option, runtime_option, shared_options

if TYPE_CHECKING:
    from maskline.modules.inference.runtimes import Runtime
    from maskline.pipeline.tuning import TuneResult

_VERDICTS = {
    "passed": "Passed. {a} is no worse than {b}, and may replace it.",
    "worse": "Worse. {a} should not replace {b}.",
    "undecided": "Undecided. These images can't show that {a} is as good as {b}.",
    "below_floor": "Below a floor. {a} is not good enough to be released.",
}

_PROMISES = {"recall": "recall", "false_alarm_rate": "false-alarm rate"}
_USUAL_AIMS = {"region": "the best masks", "object": "the best counts", "part": "the usual balance"}
_SHARE = click.FloatRange(0, 1)
_OF_REGIONS = ("Smallest region", "Regions found", "Clean images flagged", "False regions", "IoU")
_OF_OBJECTS = ("Smallest object", "Objects found", "False objects", "Error of the count")
_SHOWN_THRESHOLDS, _MOST_BEST = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99), 8


@click.command()
@data_option
@model_option
@runtime_option("onnxruntime, as in the gate")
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
    if not config.data.all_sources:
        raise InputError("No data is named.\nGive --data a folder of images and masks.")

    from maskline.modules.environment import tensorflow_silenced
    from maskline.modules.evaluation.labelled_data import describe_seen, samples_to_score, seen_among, survey_for
    from maskline.modules.evaluation.scoring import score_samples
    from maskline.modules.events import Warnings
    from maskline.modules.inference.model import Model
    from maskline.modules.releases.data_history import data_history, pictures_seen_by
    from maskline.modules.wording import counted
    from maskline.pipeline.cli.display import print_json, say, short_path
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.cli.scores import print_scores
    from maskline.pipeline.workdir import find_model, workdir_of

    path = find_model(model, shared.workdir)
    stored = shared.stored_model(path)
    runtime = stored.runtime_for(runtime)
    home = workdir_of(path, shared.workdir).root
    seen = pictures_seen_by(stored, home)
    with ProgressDisplay(shared.verbose) as progress:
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
        from maskline.modules.training.validation.validator import score_checkpoints, wait_for_job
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


@click.command()
@click.argument("a")
@click.argument("b")
@data_option
@click.option("--split", type=click.Choice(["train", "validation", "test", "all"]), help="The pairs to compare on.")
@shared_options
def compare(shared: Shared, a: str, b: str, data: tuple[str, ...], split: str | None) -> int:
    """Judge whether model A may replace model B, by the gate's rules.

    Each is a version, a run's id, a model, or a folder of masks named as `predict` names them. Nothing is changed.
    Exits 0 if A passes, and 3 if it does not.
    """
    config = shared.config(data)

    from maskline.modules.wording import counted, describe_difference
    from maskline.pipeline import comparison
    from maskline.pipeline.cli.display import print_json, say
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.cli.scores import print_reasons, print_scores

    with ProgressDisplay(shared.verbose) as progress:
        result = comparison.compare(a, b, config=config, workdir=shared.workdir, split=split, listener=progress)
    passed = result.decision == "passed"
    if shared.as_json:
        print_json(asdict(result))
        return 0 if passed else REJECTED

    a, b = (f"version {name}" if name.isdigit() else name for name in (a, b))
    pairs = counted(result.pairs, "pair")
    which = {"all": f"all {pairs}", "unseen": f"the {pairs} that neither was trained on"}
    say(f"Scores of {a} (A) and {b} (B) on {which.get(result.split, f'the {pairs} of the {result.split} split')}:")
    print_scores(result.metrics, result.baseline_metrics, "B")
    if result.difference:
        say(describe_difference(result.difference, b))
    for warning in progress.not_yet_shown(result.warnings):
        say(warning, "yellow")
    say("\n" + _VERDICTS[result.decision].format(a="A", b="B"), "bold green" if passed else "bold red")
    print_reasons(result.reasons, result.advice, "--json lists them all")
    return 0 if passed else REJECTED


@click.command()
@click.option("--min-recall", type=_SHARE, metavar="R", help="The share of true regions to find, such as 0.9.")
@click.option(
    "--max-false-alarms", type=_SHARE, metavar="F", help="The share of clean images that may have anything marked."
)
@click.option("--plot", metavar="FILE", help="Where the plot goes, as SVG.  [default: tune.svg in the workdir]")
@data_option
@model_option
@shared_options
def tune(
    shared: Shared,
    min_recall: float | None,
    max_false_alarms: float | None,
    plot: str | None,
    data: tuple[str, ...],
    model: str | None,
) -> int:
    """Show the trade between defects found and false alarms.

    It tries least scores, or thresholds and smallest regions, and gives the settings that meet your aim.
    It changes no model. Give the settings to `maskline run`, which then needs no training.
    """
    config = shared.config(data)

    from maskline.modules.environment import tensorflow_silenced
    from maskline.pipeline import tuning
    from maskline.pipeline.cli.display import print_json, say
    from maskline.pipeline.cli.progress import ProgressDisplay

    with ProgressDisplay(shared.verbose) as progress, tensorflow_silenced():
        result = tuning.tune(
            min_recall,
            max_false_alarms,
            model=model,
            config=config,
            workdir=shared.workdir,
            plot=plot,
            listener=progress,
        )
    if shared.as_json:
        print_json(asdict(result))
    else:
        _show(result)
    for warning in progress.not_yet_shown(result.warnings):
        say(warning, "yellow", stderr=shared.as_json)
    return 0


def _show(result: "TuneResult") -> None:
    from maskline.modules.evaluation.operating_points import Aim
    from maskline.pipeline.cli.display import say, short_path

    unit, aim = result.current["unit"], Aim(**result.aim)
    (_show_least_scores if unit == "part" else _show_thresholds)(result)
    say(f"The plot is {short_path(result.plot)}")
    if result.settings:
        wanted = aim.describe(unit) or _USUAL_AIMS[unit]
        say(f"The suggested settings give {wanted}. Add them to your `maskline run` command:")
        say("  " + " ".join(f"--set {key}={value}" for key, value in result.settings.items()))
        for name, (low, high) in result.intervals.items():
            say(f"On new images, expect a {_PROMISES[name]} of {low:.0%} to {high:.0%} (95% interval).")
        say("With the same data as before, that run trains nothing. The gate still judges it.")
    elif result.chosen:
        say("No other settings are clearly better than the model's own, so keep those.")
    elif unit == "part" and not result.current["regions"]:
        say(f"No settings are known to give {aim.describe(unit)}.")
    elif aim:
        say(f"No settings give {aim.describe(unit)}.")
        say("Ask for less, or improve the model with more labels or a longer --time-budget.")
    else:
        say("The model finds no true region, with any settings.")


def _show_least_scores(result: "TuneResult") -> None:
    from maskline.modules.wording import counted, describe_share
    from maskline.pipeline.cli.display import print_table, say, short_path

    named = [*(("", point) for point in result.curve), ("suggested", result.chosen), ("now", result.current)]
    points = {point["min_score"]: (name, point) for name, point in named if point}
    rows = [
        [
            name,
            score,
            describe_share(point["false_alarms"], point["clean_images"], "part"),
            describe_share(point["found"], point["regions"], "part") if point["regions"] else "not known",
        ]
        for score, (name, point) in sorted(points.items(), reverse=True)
    ]
    say(f"\n{short_path(result.model)} on {counted(result.images, 'part')} that it had not seen, with 95% intervals:")
    print_table(["", "Least score", "Good parts flagged", "Defective parts flagged"], rows)


def _show_thresholds(result: "TuneResult") -> None:
    from maskline.modules.evaluation.operating_points import Point, false_count, frontier
    from maskline.modules.wording import counted, figure
    from maskline.pipeline.cli.display import print_table, say, short_path

    def share(part: int, whole: int) -> str:
        return f"{part:,} of {whole:,} ({part / whole:.0%})" if whole else "n/a"

    def row(name: str, point: Point) -> list[object]:
        settings = ("its own" if value is None else value for value in (point.threshold, point.min_region))
        start = name, *settings, share(point.found, point.regions)
        if point.unit == "object":
            return [*start, point.false_regions, f"{point.count_error:.1%}"]
        return [*start, share(point.false_alarms, point.clean_images), point.false_regions, figure(point.iou)]

    points, chosen = [Point(**fields) for fields in result.curve], Point(**result.chosen) if result.chosen else None
    best, size = frontier(points), (chosen and chosen.min_region) or 0
    sweep = [point for point in points if point.min_region == size and point.threshold in _SHOWN_THRESHOLDS]
    names = dict.fromkeys([*sweep, *best[:: -(-len(best) // _MOST_BEST) or 1], *best[-1:]], "")
    names |= {Point(**result.current): "now"} | ({chosen: "suggested"} if chosen and result.settings else {})
    headings = _OF_OBJECTS if result.current["unit"] == "object" else _OF_REGIONS
    say(f"\n{short_path(result.model)} on {counted(result.images, 'image')} that it was not trained on:")
    print_table(
        ["", "Threshold", *headings],
        [
            row(names[point], point)
            for point in sorted(names, key=lambda point: (false_count(point), point.found, point.false_regions))
        ],
    )
