"""Label Studio's ML backend. This is the one place where the server fetches an image, and only from one address."""

import json
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit
from xml.etree.ElementTree import ParseError

import urllib3
from defusedxml import ElementTree
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from maskline.modules.data.decoding.rasters import UnreadableError
from maskline.modules.errors import InputError
from maskline.modules.inference.scenes import Scene
from maskline.modules.labelling.formats import Classes, Suggestion
from maskline.modules.labelling.formats.label_studio import brush_results
from maskline.modules.releases.data_history import remember_suggestion
from maskline.modules.server.admission import MAX_BODY_BYTES
from maskline.modules.server.answers import Answers, as_http
from maskline.modules.server.json_bodies import bad_request, parse_json, to_json

KEY_VARIABLE = "LABEL_STUDIO_API_KEY"
_SECONDS = 20
_SECONDS_FOR_TASKS = 60  # Label Studio waits 100 for a reply, and then keeps none of it
_MOST_REPLY_BYTES = 64 * 2**20
_FILE_PATHS = re.compile(r"/(data/(upload|local-files)|storage-data/uploaded)/(?!.*(\.|%2e){2}).*", re.IGNORECASE)


@dataclass(frozen=True)
class Control:
    """From a project's labelling config."""

    name: str
    picture: str
    field: str  # of a task's data, which holds the image's address
    labels: frozenset[str]

    @classmethod
    def of(cls, config: Any) -> "Control":
        fix = "The labelling config needs an Image, and BrushLabels for it. `maskline suggest` writes such a config."
        try:
            view = ElementTree.fromstring(config, forbid_dtd=True)
            brush = next(view.iter("BrushLabels"))
            image = next(tag for tag in view.iter("Image") if tag.get("name") == brush.get("toName"))
            labels = frozenset(label.attrib["value"] for label in brush.iter("Label"))
            return cls(brush.attrib["name"], image.attrib["name"], image.attrib["value"].removeprefix("$"), labels)
        except (ParseError, ValueError, TypeError, KeyError, StopIteration) as error:
            raise bad_request(fix) from error


class Backend:
    def __init__(self, address: str, key: str | None, workdir: Path, tell: Callable[[str], None]) -> None:
        """`workdir` is where suggested masks are remembered."""
        if not re.fullmatch(r"https?://[^/?#@\s]+(/[^?#\s]*)?", address):
            raise InputError("--label-studio is not a plain web address.\nGive one such as http://localhost:8080")
        self._address, self._key, self._workdir, self._tell = address.rstrip("/"), key, workdir, tell
        self._client = urllib3.PoolManager(retries=False, timeout=_SECONDS)  # which follows no redirect

    def setup(self, model: Answers, body: bytes) -> Response:
        _require_labels(Control.of(parse_json(body).get("schema")), model)
        return JSONResponse({"model_version": _version_of(model)})

    def predict(self, model: Answers, body: bytes) -> Response:
        """Answers each task by itself. One that gets no mask is asked for again by the next "Retrieve predictions"."""
        request, deadline = parse_json(body), time.monotonic() + _SECONDS_FOR_TASKS
        control, tasks = Control.of(request.get("label_config")), request.get("tasks") or []
        _require_labels(control, model)
        if not isinstance(tasks, list):
            raise bad_request("`tasks` must be a list.")
        if len(tasks) == 1:
            return JSONResponse({"results": [self._draw(model, control, tasks[0], self._authorisation())]})
        model.turn.make_room(math.inf)
        results, size, headers = list[bytes](), 0, self._authorisation()
        for number, task in enumerate(tasks):
            if time.monotonic() > deadline or size > _MOST_REPLY_BYTES:
                self._tell(
                    f"Label Studio gets {number:,} of {len(tasks):,} masks. Retrieve predictions again for the rest."
                )
                break
            try:
                results.append(to_json(self._draw(model, control, task, headers)))
            except (HTTPException, UnreadableError) as error:
                self._tell(f"Label Studio's task {number + 1} of {len(tasks):,} gets no mask. {as_http(error).detail}")
                results.append(b"[]")
            size += len(results[-1])
        results += [b"[]"] * (len(tasks) - len(results))
        return Response(b'{"results":[%b]}' % b",".join(results), media_type=JSONResponse.media_type)

    def _draw(self, model: Answers, control: Control, task: Any, headers: dict[str, str]) -> dict[str, Any]:
        try:
            path, card = self._path_of(task["data"][control.field]), model.card
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise bad_request(f"Each of the `tasks` needs its image's address in `data.{control.field}`.") from error
        image = next(model.images_in([self._fetch("GET", path, headers=headers)]))
        draft = Suggestion.of(model.draw(Scene.of(image, card)), card.background)
        assert draft.mask is not None
        try:
            remember_suggestion(self._workdir, image, draft.mask)
        except OSError as error:
            reason = f"The workdir can't be written, so no mask can be marked as model-labelled: {error.strerror}."
            raise HTTPException(500, reason) from error
        regions = brush_results(draft, Classes.of(card.classes, card.background), control.name, control.picture)
        return {"model_version": _version_of(model), "result": regions}

    def _path_of(self, address: str) -> str:
        """Gives the path to fetch. It allows only Label Studio's own files, and none of its other routes."""
        path = address.removeprefix(self._address if urlsplit(address).netloc else urlsplit(self._address).path)
        if not _FILE_PATHS.fullmatch(path):
            raise bad_request(f"Images are read only from the uploads and local files of {self._address}.")
        return quote(path, safe="/?=&%+")

    def _authorisation(self) -> dict[str, str]:
        if not self._key:
            return {}
        if self._key.count(".") != 2:  # a legacy token; a personal one must be exchanged for a short-lived one
            return {"Authorization": f"Token {self._key}"}
        reply = self._fetch("POST", "/api/token/refresh/", fields={"refresh": self._key})
        return {"Authorization": f"Bearer {json.loads(reply)['access']}"}

    def _fetch(self, method: str, path: str, **options: Any) -> bytes:
        try:
            with self._client.request(
                method, self._address + path, redirect=False, preload_content=False, **options
            ) as reply:
                content = reply.read(MAX_BODY_BYTES + 1)
        except urllib3.exceptions.HTTPError as error:
            raise HTTPException(502, f"Label Studio does not answer at {self._address}.") from error
        if reply.status != 200:
            fix = f"Start the server with your token in {KEY_VARIABLE}, and check that the image opens there."
            raise HTTPException(502, f"Label Studio answered {reply.status} for {path}. {fix}")
        if len(content) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The image is past the limit of {MAX_BODY_BYTES >> 20} MiB.")
        return content


def _require_labels(control: Control, model: Answers) -> None:
    if missing := [
        colour
        for colour in Classes.of(model.card.classes, model.card.background).colours
        if colour not in control.labels
    ]:
        raise bad_request(
            f"The labelling config has no Label for {', '.join(missing)}. Add one for each of these classes."
        )


def _version_of(model: Answers) -> str:
    """Names the model by its content, since Label Studio asks for no new mask where a task has one of this name."""
    return f"maskline-{model.served.version}-{model.served.digest[:8]}"
