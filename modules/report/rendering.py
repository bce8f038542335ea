"""Fills in a template. Users' text stays text."""

from pathlib import Path
from typing import Any

import jinja2

from maskline.modules import wording


def rendered(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": wording.figure, "counted": wording.counted, "number": "{:,}".format}
    return environment.get_template(template).render(**values)
