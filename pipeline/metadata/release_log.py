"""Every release, in ML Metadata.

A release happens when its folder is renamed into the serving folder, and is copied here afterwards. So reading merges
the two, and the next command that writes catches up on whatever a kill left out.
"""

import json
from contextlib import suppress
from pathlib import Path

import ml_metadata as mlmd
from ml_metadata.proto import metadata_store_pb2 as schema

from maskline.modules.releases.serving_folder import Release, last_release, note_last_release, releases_in

RELEASE_TYPE = "release"


def _name(release: Release) -> str:
    return f"{release.version} {release.time}".strip()  # a version that was deleted by hand comes round again


class ReleaseLog:
    def __init__(self, store: mlmd.MetadataStore, serving: Path) -> None:
        self._store, self._serving = store, serving

    def _recorded(self) -> dict[str, Release]:
        return {
            context.name: Release.model_validate_json(context.custom_properties["record"].string_value)
            for context in self._store.get_contexts_by_type(RELEASE_TYPE)
        }

    def all(self) -> list[Release]:
        """Oldest first, with those that `clean` has removed."""
        merged = self._recorded() | {_name(release): release for release in releases_in(self._serving)}
        return sorted(merged.values(), key=lambda release: (release.version, release.time))

    def restore_last_release(self) -> None:
        """That second copy shows a deleted rollback. A kill may have lost it, and Maskline 0.1 kept none."""
        newest, last = max(self.all(), key=lambda release: release.time, default=None), last_release(self._serving)
        if newest and (last is None or last.time < newest.time):
            note_last_release(self._serving, newest)

    def catch_up(self) -> None:
        recorded = self._recorded()
        for release in releases_in(self._serving):
            if _name(release) not in recorded:
                with suppress(mlmd.errors.AlreadyExistsError):  # another command was quicker
                    self._record(release)

    def _record(self, release: Release) -> None:
        """An execution from the Trainer's model to the served folder, in one transaction."""
        store, loosely = self._store, {"can_omit_fields": True, "can_add_fields": True}
        context = schema.Context(
            name=_name(release), type_id=store.put_context_type(schema.ContextType(name=RELEASE_TYPE))
        )
        context.custom_properties["record"].string_value = json.dumps(release.brief())
        execution = schema.Execution(
            type_id=store.put_execution_type(schema.ExecutionType(name="maskline.Release"), **loosely),
            last_known_state=schema.Execution.COMPLETE,
        )
        execution.custom_properties["action"].string_value = release.action
        execution.custom_properties["reason"].string_value = release.reason or ""
        served = schema.Artifact(
            type_id=store.put_artifact_type(schema.ArtifactType(name="maskline.ServedModel"), **loosely),
            uri=str(self._serving / str(release.version)),
            state=schema.Artifact.LIVE,
        )
        served.custom_properties["version"].int_value = release.version
        links = [(served, schema.Event(type=schema.Event.OUTPUT))]
        for model in self._trained_models(release.run_id):
            links.append((None, schema.Event(type=schema.Event.INPUT, artifact_id=model.id)))
        store.put_execution(execution, links, [context])

    def _trained_models(self, run_id: str | None) -> list[schema.Artifact]:
        run = run_id and self._store.get_context_by_type_and_name("pipeline_run", run_id)
        artifacts = self._store.get_artifacts_by_context(run.id) if run else []
        return [artifact for artifact in artifacts if Path(artifact.uri).parts[-3:-1] == ("Trainer", "model")]
