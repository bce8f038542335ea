"""What the server tells Prometheus, and its log, of the requests."""

import math
from collections import deque

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.responses import Response

from maskline.modules.inference.unfamiliarity.drift import drift_warnings
from maskline.modules.inference.unfamiliarity.examination import Unfamiliarity
from maskline.modules.server.admission import Admission
from maskline.modules.server.live_model import LiveModel

_RECENT, _ENOUGH = 100, 20  # images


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
        return sum(own.is_unfamiliar for own in self._recent) / len(self._recent) if self._recent else math.nan

    def page(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
