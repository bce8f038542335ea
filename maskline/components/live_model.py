"""LiveModel: whatever is served now, and the reference. The serving folder decides that, not the metadata store."""

from pathlib import Path

from tfx.dsl.component.experimental.annotations import OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Model
from tfx.utils import io_utils

from maskline.components.artifacts import model_folder
from maskline.modules.config.gate import GateConfig
from maskline.modules.serving.claims import finish_pending
from maskline.modules.serving.releases import live_release, reference_version


@component
def LiveModel(
    serving: Parameter[str], rules: Parameter[str], model: OutputArtifact[Model], reference: OutputArtifact[Model]
) -> None:
    finish_pending(Path(serving))
    live = live_release(Path(serving))
    held_to = live and reference_version(Path(serving), live, GateConfig.model_validate_json(rules))
    for artifact, version in ((model, live and live.version), (reference, held_to)):
        artifact.set_int_custom_property("version", version or 0)
        if version:
            io_utils.copy_dir(f"{serving}/{version}", str(model_folder(artifact)))
