"""LiveModel: whatever is served now. The serving folder decides that, not the metadata store."""

from pathlib import Path

from tfx.dsl.component.experimental.annotations import OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Model
from tfx.utils import io_utils, path_utils

from maskline.modules.serving.releases import live_version


@component
def LiveModel(serving: Parameter[str], model: OutputArtifact[Model]) -> None:
    version = live_version(Path(serving))
    model.set_int_custom_property("version", version or 0)
    if version:
        io_utils.copy_dir(f"{serving}/{version}", path_utils.serving_model_dir(model.uri))
