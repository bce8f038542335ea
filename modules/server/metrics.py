"""What the server tells Prometheus."""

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

from maskline.modules.server.admission import Admission
from maskline.modules.server.live_model import LiveModel


class Metrics:
    def __init__(self, live: LiveModel, admission: Admission) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        labels = ("protocol", "status")
        self._requests = Counter("maskline_requests", "Requests for masks.", labels, registry=registry)
        self._seconds = Histogram("maskline_request_seconds", "Time to a mask, with waiting.", registry=registry)
        for name, about, value in (
            ("model_version", "The version that is served.", lambda: live.served.version),
            ("skipped_versions", "Later versions that are damaged or withdrawn.", lambda: len(live.skipped)),
            ("requests_in_progress", "Requests that are waiting or worked on.", lambda: admission.admitted),
        ):
            Gauge(f"maskline_{name}", about, registry=registry).set_function(value)

    def count(self, protocol: str, status: int, seconds: float) -> None:
        self._requests.labels(protocol, status).inc()
        if status == 200:
            self._seconds.observe(seconds)

    def page(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
