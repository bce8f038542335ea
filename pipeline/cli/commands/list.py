"""`maskline list`"""

import click

from maskline.modules.errors import InputError, suggestion
from maskline.pipeline.cli.options import Shared, shared_options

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


@click.command("list")
@click.argument("topic", required=False)
@shared_options
def list_choices(shared: Shared, topic: str | None) -> int:
    """Show the choices: models, losses, presets, layouts and more.

    `maskline list settings` shows every setting, with its value under the config given.
    """
    config = shared.config()

    from maskline.modules.config.loading import preset_names
    from maskline.modules.config.reference import describe_settings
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
