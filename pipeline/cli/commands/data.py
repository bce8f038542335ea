"""`maskline check` and `list`"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskline.modules.errors import InputError, one_line, suggestion
from maskline.pipeline.cli.options import Shared, data_option, shared_options, unlabelled_option

if TYPE_CHECKING:
    from maskline.modules.data.survey.ledger import Ledger
    from maskline.modules.data.survey.objects import ObjectCensus
    from maskline.modules.data.survey.samples import Survey

_SETTINGS = {
    "models": "model.architecture",
    "encoders": "model.encoder",
    "losses": "train.loss",
    "optimisers": "train.optimiser",
    "schedules": "train.schedule",
    "activations": "model.activation",
    "initialisers": "model.initialiser",
    "strategies": "runtime.strategy",
    "precisions": "runtime.precision",
}


@click.command()
@click.argument("paths", metavar="PATH", nargs=-1)
@data_option
@unlabelled_option
@click.option("--preview", metavar="FILE", help="Draw a contact sheet of images with their masks.")
@shared_options
def check(shared: Shared, paths: tuple[str, ...], data: tuple[str, ...], preview: str | None) -> int:
    """Read and verify a data set, and train nothing.

    Exits 2 if a problem would stop a run.
    """
    config = shared.config([*paths, *data])
    if not config.data.all_sources:
        raise InputError("No data is named.\nUse: maskline check FOLDER")

    from maskline.modules.data.survey.check import check as survey_data
    from maskline.modules.data.survey.ledger import ledger_of
    from maskline.modules.data.survey.objects import census_of
    from maskline.modules.releases.data_history import data_history
    from maskline.pipeline.cli.display import print_json, say
    from maskline.pipeline.cli.progress import ProgressDisplay
    from maskline.pipeline.workdir import DEFAULT_WORKDIR, Workdir

    history = data_history(Workdir(shared.workdir or DEFAULT_WORKDIR).root)
    with ProgressDisplay(shared.verbose) as progress:
        survey = survey_data(config.data, progress, history)
    if preview and survey.description:
        from maskline.modules.data.preview import write_preview

        write_preview(survey, Path(preview).expanduser())
    census = census_of(survey) if survey.description and survey.description.has_objects and not survey.errors else None
    if shared.as_json:
        print_json(_as_json(survey, ledger_of(survey)) | {"objects": census and asdict(census)})
    else:
        _print_survey(survey, ledger_of(survey), census)
    if preview and survey.description:
        say(f"The preview is {preview}", stderr=shared.as_json)
    return 2 if survey.errors else 0


def _as_json(survey: "Survey", ledger: "Ledger") -> dict[str, Any]:
    data = survey.description
    classes = zip(data.classes, data.pixels, strict=True) if data else ()
    return {
        "layouts": survey.layouts,
        "pairs": len(survey.samples),
        "splits": data.splits if data else {},
        "channels": data and data.channels,
        "bit_depth": data and data.bit_depth,
        "sizes": data and {"smallest": data.smallest_size, "median": data.median_size, "largest": data.largest_size},
        "classes": [{"name": item.name, "value": item.value, "pixels": pixels} for item, pixels in classes],
        "class_images": data
        and {split: dict(zip(data.class_names, counts, strict=True)) for split, counts in data.class_images.items()},
        "background": data and data.class_names[data.background],
        "ignored_pixels": data.ignored_pixels if data else 0,
        "skipped": [item.file for item in data.skipped] if data else [],
        "scribbles": bool(data and data.is_scribbled("train")),
        "model_labelled": survey.model_labelled,
        "inferences": survey.inferences,
        "problems": [
            {
                "severity": problem.severity,
                "kind": problem.kind,
                "file": problem.file,
                "message": problem.message,
            }
            for problem in survey.problems
        ],
        "ledger": {name: vars(account) for name, account in ledger.accounts.items()},
        "files": [{"file": file.file, "used_as": file.used_as, "left_out": file.left_out} for file in ledger.files],
    }


def _describe_ledger(ledger: "Ledger") -> str:
    lines = []
    for name, account in ledger.accounts.items():
        used, left_out = account.used.total(), account.left_out.total()
        uses = ", ".join(f"{use}: {count:,}" for use, count in account.used.most_common() if name == "files")
        if used or left_out:
            lines.append(f"{name.capitalize()}: {used:,} used{uses and f' ({uses})'}, and {left_out:,} left out.")
        reasons = account.left_out.most_common()
        lines += [f"  {count:,} left out: {one_line(reason)}" for reason, count in reasons[:8]]
        lines += ["  ... `maskline check --json` lists the other reasons."] if reasons[8:] else []
    return "\n".join(lines)


def _print_survey(survey: "Survey", ledger: "Ledger", census: "ObjectCensus | None") -> None:
    from maskline.modules.data.decoding import codes
    from maskline.modules.data.problems import summarise
    from maskline.modules.wording import percentage
    from maskline.pipeline.cli.display import describe_pairs, print_table, say

    if survey.layouts:
        say(f"Layout: {', '.join(survey.layouts)}")
    if data := survey.description:
        say(describe_pairs(data))
        sizes = [f"{width}x{height}" for height, width in (data.smallest_size, data.median_size, data.largest_size)]
        say(f"Size: {sizes[0]}" if len(set(sizes)) == 1 else "Sizes: smallest {}, median {}, largest {}".format(*sizes))
        total = sum(data.pixels) + data.ignored_pixels

        def shown(values: tuple[codes.MaskValue, ...]) -> str:
            return ", ".join(map(codes.show_value, values[:4])) + (", ..." if len(values) > 4 else "")

        values = [shown((item.value, *item.merged_values)) for item in data.classes]
        images = [[f"{count:,}" for count in counts] for counts in zip(*data.class_images.values(), strict=True)]
        rows = list(zip(data.class_names, values, data.pixels, images, strict=True))
        rows.append(("(ignored)", shown(data.ignored_values), data.ignored_pixels, []))
        print_table(
            ["Class", "Value", "Pixels", "Share", *(f"{split.capitalize()} images" for split in data.class_images)],
            [
                (name, value, f"{pixels:,}", percentage(pixels / total), *images)
                for name, value, pixels, images in rows
                if pixels
            ],
        )
        if absent := [name for name, _, pixels, _ in rows[:-1] if not pixels]:
            say(f"Named, but in no mask: {', '.join(absent)}\n")
    if census:
        say(f"{census}\n")
    if ledger.files:
        say(_describe_ledger(ledger) + "\n")
    if survey.inferences:
        say("\n  ".join(["Inferred:", *survey.inferences]) + "\n")
    if survey.problems:
        say(summarise(survey.problems, most=10) + "\n")
    if survey.errors:
        say(f"Errors that would stop a run: {len(survey.errors)}", "bold red")
    else:
        say("Ready to train: give `maskline run` the same data and settings.", "bold green")


@click.command("list")
@click.argument("topic", required=False)
@shared_options
def list_choices(shared: Shared, topic: str | None) -> int:
    """Show the choices: models, losses, presets, layouts and more.

    `maskline list settings` shows every setting, with its value under the config given.
    """
    config = shared.config()

    from maskline.modules.config.loading import preset_names
    from maskline.modules.config.schema import describe_settings
    from maskline.modules.data.layouts import all_layouts
    from maskline.modules.data.sources.fetching import CATALOG
    from maskline.modules.models.encoders import all_encoders
    from maskline.pipeline.cli.display import print_json, print_table

    settings = describe_settings(config, found_choices={"model.encoder": ["none", *all_encoders()]})
    choices = {name: (f"--set {key}=", settings[key]["choices"]) for name, key in _SETTINGS.items()}
    choices["layouts"] = ("--set data.layout=", sorted(all_layouts()))
    choices["datasets"] = ("--data ", [*CATALOG, "tfds:NAME"])
    choices["presets"] = ("--config ", preset_names())
    if topic not in (None, "settings", *choices):
        raise InputError(f"There is no list of {topic}. {suggestion(str(topic), [*choices, 'settings'])}")

    if topic == "settings" and shared.as_json:
        print_json(settings)
    elif topic == "settings":
        print_table(["Setting", "Value", "Meaning"], [(k, s["shown"], s["meaning"]) for k, s in settings.items()], 3)
    elif shared.as_json:
        print_json({name: names for name, (_, names) in choices.items() if topic in (None, name)})
    else:
        rows = [
            (name, ", ".join(names), f"{flag}...") for name, (flag, names) in choices.items() if topic in (None, name)
        ]
        print_table(["Topic", "Choices", "Chosen with"], rows, 3)
    return 0
