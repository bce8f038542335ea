"""Reading and writing the small artifacts that our steps exchange."""

import os

from tfx.dsl.io import fileio
from tfx.types import Artifact

from maskline.modules.data.description import DESCRIPTION_FILE, Description

Artifacts = dict[str, list[Artifact]]


def read_description(artifact: Artifact) -> Description:
    with fileio.open(os.path.join(artifact.uri, DESCRIPTION_FILE), "rb") as file:
        return Description.model_validate_json(file.read())


def live_version_in(artifact: Artifact) -> int | None:
    """LiveModel always has an output; version 0 means that nothing is live."""
    return artifact.get_int_custom_property("version") or None
