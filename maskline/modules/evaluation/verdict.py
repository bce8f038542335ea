"""What the gate decided, and on what grounds."""

from typing import Any, Literal

from maskline.modules.data.description import Stored
from maskline.modules.evaluation.metrics import headline

VERDICT_FILE = "verdict.json"


class Check(Stored):
    """One rule, applied to one measure."""

    rule: str  # the setting
    measure: str
    # `noise` and `few`: past the limit, but within noise, or on too few images to judge.
    outcome: Literal["passed", "failed", "noise", "few"]
    value: float | None
    limit: float
    support: str
    against: int | None = None  # the version compared with; None for a floor
    their_value: float | None = None
    interval: tuple[float, float] | None = None  # of our value less theirs
    text: str = ""  # for people, unless it passed


class Difference(Stored):
    """Our score less the live model's."""

    value: float
    low: float | None
    high: float | None
    confidence: float
    groups: int


class Verdict(Stored):
    fingerprint: str
    reasons: list[str]  # empty if the model may go live
    unchanged: bool = False  # the model is live already
    warnings: list[str] = []
    checks: list[Check] = []
    metrics: dict[str, Any] | None = None
    baseline: int | None = None  # the version that was live
    baseline_metrics: dict[str, Any] | None = None  # None if it could not be compared
    difference: Difference | None = None  # of mIoU
    reference: int | None = None
    reference_metrics: dict[str, Any] | None = None
    next_reference: int | None = None  # that later models are held to; None is this one
    started_anew: str | None = None  # the user's reason
    provenance: dict[str, Any] = {}  # `data_digest`, `config` and `code`

    def brief(self) -> "Verdict":
        """Small enough for the metadata store."""
        scores = {name: headline(getattr(self, name)) for name in ("metrics", "baseline_metrics", "reference_metrics")}
        return self.model_copy(update=scores | {"checks": []})
