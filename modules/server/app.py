"""The server's routes, and what it tells Prometheus."""

import math
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from maskline.modules.inference.unfamiliarity import Unfamiliarity, drift_warnings
from maskline.modules.server import answers, open_inference, tensorflow_serving
from maskline.modules.server.access import require_token
from maskline.modules.server.admission import Admission, Turn, Work
from maskline.modules.server.answers import Answers, as_http
from maskline.modules.server.json_bodies import bad_request
from maskline.modules.server.label_studio import Backend
from maskline.modules.server.live_model import LiveModel, Served

_RECENT, _ENOUGH = 100, 20  # images

VERSION_HEADER, MODEL_HEADER, UNFAMILIARITY_HEADER = "Maskline-Version", "Maskline-Model", "Maskline-Unfamiliarity"
_HOW_TO_UPLOAD = "Send one photo as a form's file `image`, such as with: curl -F image=@part.jpg"
_FRONT_PAGE = Path(__file__).with_name("front_page.html")
Handler = Callable[[Request], Awaitable[ASGIApp]]
Reader = Callable[[Request], Awaitable[Callable[[Answers], Response]]]  # receives a request, and gives the work to do


class Metrics:
    def __init__(self, live: LiveModel, admission: Admission) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        labels = ("protocol", "status")
        self._requests = Counter("maskline_requests", "Requests for masks.", labels, registry=registry)
        self._seconds = Histogram("maskline_request_seconds", "Time to a mask, with waiting.", registry=registry)
        self._images = Counter("maskline_images", "Images that got a mask.", ("unfamiliar",), registry=registry)
        self._recent, self._tell = deque[Unfamiliarity](maxlen=_RECENT), live.tell
        self._digest, self._since_warning = live.served.digest, math.inf
        for name, about, value in (
            ("unfamiliar_share", f"Of the last {_RECENT} images: unlike the training images.", self._unfamiliar_share),
            ("model_version", "The version that is served.", lambda: live.served.version),
            ("skipped_versions", "Versions that are damaged or withdrawn.", lambda: len(live.skipped)),
            ("serving_folder_up", "0 while it is gone, is empty or can't be read.", lambda: live.is_folder_up),
            ("requests_in_progress", "Requests that are waiting or worked on.", lambda: admission.admitted),
            ("held_bytes", "Of the requests and replies that are under way.", lambda: admission.held_bytes),
        ):
            Gauge(f"maskline_{name}", about, registry=registry).set_function(value)

    def count(self, protocol: str, status: int, seconds: float) -> None:
        self._requests.labels(protocol, status).inc()
        if status == 200:
            self._seconds.observe(seconds)

    def count_images(self, digest: str, images: list[Unfamiliarity]) -> None:
        if digest != self._digest:  # another model finds other images familiar
            self._digest, self._since_warning = digest, math.inf
            self._recent.clear()
        self._recent.extend(images)
        for image in images:
            self._images.labels(str(image.is_unfamiliar).lower()).inc()
        self._since_warning += len(images)
        if len(self._recent) >= _ENOUGH and self._since_warning >= 10 * _RECENT:
            for warning in drift_warnings(self._recent):
                self._tell(f"Of the latest images, {warning}")
                self._since_warning = 0

    def _unfamiliar_share(self) -> float:
        return sum(score.is_unfamiliar for score in self._recent) / len(self._recent) if self._recent else math.nan

    def page(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)


class Routes:
    def __init__(
        self,
        live: LiveModel,
        name: str,
        admission: Admission,
        token: str | None = None,
        pixel_size: str | None = None,
        backend: Backend | None = None,
    ) -> None:
        self._token, self._pixel_size, self._backend = token, pixel_size, backend
        self._live, self._name, self._admission, self._metrics = live, name, admission, Metrics(live, admission)

    def app(self, environment: Mapping[str, str]) -> Starlette:
        live, name = self._live, self._name
        healthy = self._about(lambda _: {"live": True, "ready": True, "status": "UP"}, public=True)
        predict = self._masks("tensorflow-serving", _read_json)
        upload = self._masks("upload", partial(_read_upload, pixel_size=self._pixel_size))
        get: dict[str, Handler] = {
            "/": _front_page,
            "/metrics": self._metrics_page,
            "/v2": self._about(lambda _: open_inference.server_metadata()),
            **dict.fromkeys(("/health", "/v2/health/live", "/v2/health/ready"), healthy),
        }
        tasks = self._masks("label-studio", partial(self._read_for_backend, Backend.predict))

        async def upload_or_tasks(request: Request) -> ASGIApp:
            is_json = request.headers.get("content-type", "").startswith("application/json")
            return await (tasks if is_json else upload)(request)

        post = {"/": upload, "/predict": upload_or_tasks}
        post["/setup"] = self._masks("label-studio", partial(self._read_for_backend, Backend.setup))
        post["/webhook"] = self._about(lambda _: {})  # Label Studio tells its backends of each new annotation
        for model in ("models/{name}", "models/{name}/versions/{version}"):
            get[f"/v1/{model}"] = self._about(lambda served: tensorflow_serving.status(served, name, live.skipped))
            get[f"/v1/{model}/metadata"] = self._about(partial(tensorflow_serving.metadata, name=name))
            post[f"/v1/{model}:predict"] = predict
            get[f"/v2/{model}"] = self._about(partial(open_inference.metadata, name=name))
            get[f"/v2/{model}/ready"] = self._about(lambda _: {"name": name, "ready": True}, public=True)
            post[f"/v2/{model}/infer"] = self._masks("open-inference", _read_tensors)
        # Vertex AI chooses its own paths, which may look like those above.
        vertex = (("AIP_HEALTH_ROUTE", healthy, "GET"), ("AIP_PREDICT_ROUTE", predict, "POST"))
        routes = [
            Route(environment[key], handler, methods=[method])
            for key, handler, method in vertex
            if environment.get(key)
        ]
        routes += [Route(path, handler, methods=["GET"]) for path, handler in get.items()]
        routes += [Route(path, handler, methods=["POST"]) for path, handler in post.items()]
        return Starlette(routes=routes, exception_handlers={HTTPException: lambda _, error: self._refusal(error)})

    async def _read_for_backend(
        self, answer: Callable[[Backend, Answers, bytes], Response], request: Request
    ) -> Callable[[Answers], Response]:
        if not (backend := self._backend):
            raise bad_request(f"{_HOW_TO_UPLOAD}. For Label Studio, start the server with --label-studio ADDRESS.")
        body = await request.body()
        return lambda model: answer(backend, model, body)

    def _served_for(self, request: Request) -> Served:
        served, named = self._live.served, request.path_params
        if named.get("name", self._name) != self._name:
            raise HTTPException(404, f"The model here is called {self._name}. To call it otherwise, start with --name.")
        if named.get("version", str(served.version)) != str(served.version):
            raise HTTPException(404, f"Only the live version is served, which is {served.version}.")
        return served

    def _refusal(self, error: Any) -> Response:
        headers = {**(error.headers or {}), **_naming(self._live.served)}
        return JSONResponse({"error": error.detail}, error.status_code, headers)

    def _about(self, describe: Callable[[Served], dict[str, Any]], public: bool = False) -> Handler:
        async def handle(request: Request) -> Response:
            if not public:
                require_token(request, self._token)
            served = self._served_for(request)
            return JSONResponse(describe(served), headers=_naming(served))

        return handle

    async def _metrics_page(self, request: Request) -> Response:
        require_token(request, self._token)
        return self._metrics.page()

    def _masks(self, protocol: str, read: Reader) -> Handler:
        async def handle(request: Request) -> ASGIApp:
            started, turn = time.perf_counter(), Turn()
            try:
                require_token(request, self._token)
                model = Answers(self._served_for(request), turn)

                async def work_in(limited: Request) -> Work:
                    return partial(await read(limited), model)

                response = await self._admission.answer(request, turn, work_in)
                response.headers.update(_naming(model.served))
                if scores := [score for score in model.unfamiliarity if score]:
                    response.headers[UNFAMILIARITY_HEADER] = ", ".join(str(score.score) for score in scores)
                    self._metrics.count_images(model.served.digest, scores)
                sender = self._admission.sender_of(response, turn)
            except Exception as error:
                sender = response = self._refusal(as_http(error))
                traceback.clear_frames(error.__traceback__)  # or a cycle of references keeps the request's bytes
                if protocol == "label-studio":  # which shows no reply's text, and points to this log
                    self._live.tell(f"A request from Label Studio was refused: {bytes(response.body).decode()}")
            self._metrics.count(protocol, response.status_code, time.perf_counter() - started)
            return sender

        return handle


def _naming(served: Served) -> dict[str, str]:
    return {VERSION_HEADER: str(served.version), MODEL_HEADER: served.digest}


async def _read_json(request: Request) -> Callable[[Answers], Response]:
    return partial(tensorflow_serving.predict, body=await request.body())


async def _read_tensors(request: Request) -> Callable[[Answers], Response]:
    length = request.headers.get(open_inference.LENGTH_HEADER)
    return partial(open_inference.infer, body=await request.body(), name=request.path_params["name"], length=length)


async def _read_upload(request: Request, pixel_size: str | None) -> Callable[[Answers], Response]:
    try:
        async with request.form(max_files=1, max_fields=8) as form:
            if not isinstance(upload := form.get("image"), UploadFile):
                raise bad_request(_HOW_TO_UPLOAD)
            file = await upload.read()
    except ValueError as error:  # the form's parser
        raise bad_request(_HOW_TO_UPLOAD) from error
    as_json = "application/json" in request.headers.get("accept", "")
    return partial(answers.predict, file=file, as_json=as_json, pixel_size=pixel_size)


async def _front_page(request: Request) -> Response:
    if "text/html" not in request.headers.get("accept", ""):  # KServe's client asks here whether the server is live
        return JSONResponse({"status": "alive"})
    policy = (
        "default-src 'none'; img-src data:; connect-src 'self'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
    )
    return HTMLResponse(_FRONT_PAGE.read_bytes(), headers={"Content-Security-Policy": policy})
