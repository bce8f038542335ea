"""`serve`: finds the model, and starts the server."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from maskline.modules.cloud.remote_models import serving_folder_at
from maskline.modules.config.loading import load_config
from maskline.modules.data.sources.buckets import Mirror
from maskline.modules.environment import usable_cores
from maskline.modules.errors import InputError
from maskline.modules.inference.batch.runner import MOST_LANES
from maskline.modules.inference.model import StoredModel
from maskline.modules.inference.runtimes import Runtime, require_available
from maskline.modules.mounts import is_remote
from maskline.modules.releases.serving_folder import live_version
from maskline.modules.server.access import TOKEN_VARIABLE, SameOriginOnly, stated_token
from maskline.modules.server.admission import Admission
from maskline.modules.server.app import Routes
from maskline.modules.server.label_studio import KEY_VARIABLE, Backend
from maskline.modules.server.listening import is_loopback, listen
from maskline.modules.server.live_model import BucketFollower, LiveModel, Loader
from maskline.pipeline.workdir import locate_model, names_one_model, workdir_of


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def serve(
    workdir: str | os.PathLike[str] | None = None,
    *,
    host: str | None = None,
    port: int | None = None,
    name: str = "maskline",
    model: str | os.PathLike[str] | None = None,
    runtime: Runtime | None = None,
    pixel_size: str | None = None,
    label_studio: str | None = None,
    on_ready: Callable[[dict[str, Any]], None] = lambda _: None,
    read: Callable[[Path], StoredModel] = StoredModel.read,
) -> None:
    """Serves the workdir's live model, and follows its releases, until the process gets SIGTERM or Ctrl-C.

    `on_ready` gets the `url`, `name` and `version`. `read` opens each version, and may change its thresholds.
    """
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        raise InputError(f"The name {name!r} can't be part of a URL.\nUse letters, digits, `-`, `_` and `.`.")
    require_available(runtime)  # or each version would be blamed for it
    token = stated_token()
    data = load_config(overrides=[{"data.pixel_size": pixel_size}]).data
    on_vertex = os.environ.get("AIP_HTTP_PORT")
    host = host or ("0.0.0.0" if on_vertex else "127.0.0.1")
    port = int(on_vertex or 8501) if port is None else port
    if not (model or workdir) and (address := os.environ.get("AIP_STORAGE_URI")):
        from maskline.modules.cloud.remote_models import fetched

        model = fetched(address)
    lanes = min(usable_cores(), MOST_LANES)
    address = os.fspath(model or workdir or "")
    remote = serving_folder_at(Mirror(address)) if is_remote(address) else None
    bucket = BucketFollower(remote, _tell) if remote else None
    source, backend = remote.local if remote else _source(model, workdir), None
    if remote and not live_version(source):
        raise InputError(f"{remote} has no live model.\n`maskline run` trains one.")
    if label_studio:
        backend = Backend(label_studio, os.environ.get(KEY_VARIABLE), workdir_of(source, workdir).create().root, _tell)
    live = LiveModel(source, Loader(lanes, _tell, runtime, read), _tell, bucket)

    is_local = is_loopback(host)

    def ready(url: str) -> None:
        _tell(f"Version {live.served.version} is served at {url}. Press Ctrl-C to stop.")
        if not (on_vertex or token or is_local):
            _tell(f"Anyone who can reach this machine can use the model. To ask for a token, set {TOKEN_VARIABLE}.")
        on_ready({"url": url, "name": name, "version": live.served.version})

    # One worker more than the network has lanes, for the time that each spends on decoding.
    admission = Admission(lanes + 1)
    app = Routes(live, name, admission, token, data.pixel_size, backend).app(os.environ)
    if not (token or on_vertex):  # Vertex AI checks who asks
        app.add_middleware(SameOriginOnly, loopback_host=host if is_local else None)
    listen(live, app, admission, host, port, ready)


def _source(model: str | os.PathLike[str] | None, workdir: str | os.PathLike[str] | None) -> Path:
    """Gives the serving folder, unless one version or one file was named."""
    path = locate_model(model, workdir)
    return path if names_one_model(model, path) else path.parent
