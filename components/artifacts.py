"""Reading and writing the small artifacts that our steps exchange."""

from pathlib import Path

from tfx.types import Artifact
from tfx.utils import path_utils

from maskline.modules.data.description import DESCRIPTION_FILE, Description
from maskline.modules.evaluation.gate.verdict import VERDICT_FILE, Verdict
from maskline.modules.evaluation.metrics import IMAGE_RESULTS_FILE, ImageResults
from maskline.modules.releases.serving_folder import versions

Artifacts = dict[str, list[Artifact]]


def _read(artifact: Artifact, name: str) -> bytes:
    return Path(artifact.uri, name).read_bytes()


def read_description(artifact: Artifact) -> Description:
    return Description.model_validate_json(_read(artifact, DESCRIPTION_FILE))


def read_verdict(blessing: Artifact) -> Verdict:
    return Verdict.model_validate_json(_read(blessing, VERDICT_FILE))


def read_image_results(evaluation: Artifact, data: Description) -> ImageResults:
    return ImageResults(_read(evaluation, IMAGE_RESULTS_FILE).splitlines(), len(data.classes))


def model_folder(artifact: Artifact) -> Path:
    return Path(path_utils.serving_model_dir(artifact.uri))


def references_in(artifact: Artifact) -> dict[int, Path]:
    """Gives the folder of each model, by its version."""
    return {version: Path(artifact.uri, str(version)) for version in versions(Path(artifact.uri))}


def version_in(artifact: Artifact) -> int | None:
    """Gives the version that LiveModel copied, or None if no model is live."""
    return artifact.get_int_custom_property("version") or None
