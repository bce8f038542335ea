"""What `rollback` and `promote` do once a model is live."""

from ml_metadata import errors

from maskline.modules.errors import InputError, RunError
from maskline.modules.releases.serving_folder import Release
from maskline.pipeline.cli.display import print_json, say, short_path
from maskline.pipeline.metadata.history import History
from maskline.pipeline.workdir import Workdir


def announce(release: Release, workdir: Workdir, store: str | None, as_json: bool, is_new: bool = True) -> None:
    _follow_up(workdir, store, release.version)
    model = workdir.serving / str(release.version)
    if as_json:
        status = {"rollback": "rolled_back", "promote": "promoted"}[release.action] if is_new else "unchanged"
        print_json({"status": status, "model": str(model), **release.brief()})
    elif not is_new and release.action == "rollback":
        say(
            f"Unchanged. It is already rolled back: the model of version {release.restores} is live, "
            f"as version {release.version}.",
            "bold",
        )
    elif not is_new:
        say(f"Unchanged. That model is live already, as version {release.version}.", "bold")
    else:
        origin = f"version {release.restores}" if release.restores else f"run {release.run_id}"
        done = "Rolled back" if release.action == "rollback" else "Promoted"
        say(f"{done}. The model of {origin} is live as version {release.version}, in {short_path(model)}", "bold green")
        # Not after a damaged version was replaced by a copy of itself, which withdraws nothing.
        if release.action == "rollback" and release.withdrawn and release.restores != release.baseline:
            out = ", ".join(str(item.version) for item in release.withdrawn)
            say(f"Withdrawn: version {out}. Only `maskline promote` brings a withdrawn model back.")
            say("A new model will be rejected too, if it repeats the change of data or settings that you just undid.")


def _follow_up(workdir: Workdir, store: str | None, version: int) -> None:
    try:
        History(workdir, store).catch_up()
    except (InputError, errors.StatusError) as error:
        say(f"The release stands, and the next run will add it to the history. {error}", "yellow", stderr=True)
    faults = []
    for cloud in workdir.deployments():
        from maskline.modules.cloud.vertex import deploy_live

        name = cloud.serving.endpoint or cloud.serving.model
        say(f"Updating {name} on Vertex AI, which can take some minutes.", stderr=True)
        try:
            deploy_live(workdir.serving, cloud)
        except (InputError, RunError) as error:
            faults.append(f"On Vertex AI, {name} still has the previous model. {error}")
    if faults:
        again = f"`maskline promote {version} --reason TEXT` tries again, as does the next run."
        raise RunError("\n".join([f"Version {version} is live in {workdir.serving}.", *faults, again]))
