"""`maskline compare`"""

from dataclasses import asdict

import click

from maskline.pipeline.cli.commands.run import REJECTED
from maskline.pipeline.cli.options import Shared, data_option, shared_options

_VERDICTS = {
    "passed": "Passed. {a} is no worse than {b}, and may replace it.",
    "worse": "Worse. {a} should not replace {b}.",
    "undecided": "Undecided. These images can't show that {a} is as good as {b}.",
    "below_floor": "Below a floor. {a} is not good enough to be released.",
}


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

    with ProgressDisplay() as progress:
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
