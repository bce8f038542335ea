"""LiveModel: whatever is served now, and the references. The serving folder decides that, not the metadata store."""

from pathlib import Path

from tfx.dsl.component.experimental.annotations import OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Model, Schema
from tfx.utils import io_utils

from maskline.components.artifacts import model_folder
from maskline.components.statistics_gen import schema_allowing
from maskline.modules.config.gate import GateConfig
from maskline.modules.exports.export_file import RELEASE_FILE
from maskline.modules.releases.integrity import damage_of, require_sound
from maskline.modules.releases.serving_folder import Release, finish_pending, live_release, releases_in
from maskline.modules.releases.training_record import TRAINING_FILE
from maskline.modules.releases.upgrades import record_of, reference_versions, with_changes


@component
def LiveModel(
    serving: Parameter[str],
    rules: Parameter[str],
    model: OutputArtifact[Model],
    reference: OutputArtifact[Model],
    schema: OutputArtifact[Schema],
) -> None:
    folder = Path(serving)
    finish_pending(folder)
    live = live_release(folder)
    model.set_int_custom_property("version", live.version if live else 0)
    record = record_of(folder, live) if live else None
    io_utils.write_pbtxt_file(str(Path(schema.uri, "schema.pbtxt")), schema_allowing(record.ranges if record else {}))
    if not live:
        return
    require_sound(folder, live)
    _copy(folder, with_changes(live, folder), model_folder(model))
    held_to = reference_versions(folder, live, GateConfig.model_validate_json(rules))
    for release in releases_in(folder):
        if release.version in held_to and not damage_of(folder / str(release.version), release):
            _copy(folder, release, Path(reference.uri, str(release.version)))


def _copy(serving: Path, release: Release, copy: Path) -> None:
    """Copies a version, and completes any records that the first release did not store."""
    io_utils.copy_dir(str(serving / str(release.version)), str(copy))
    io_utils.write_string_file(str(copy / RELEASE_FILE), release.model_dump_json())
    if record := record_of(serving, release):
        io_utils.write_string_file(str(copy / TRAINING_FILE), record.model_dump_json())
