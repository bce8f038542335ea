"""What the gate decided, and on what grounds."""

from typing import Any, Literal

from maskline.modules.data.description import Stored
from maskline.modules.evaluation.metrics import headline

VERDICT_FILE = "verdict.json"
Decision = Literal["passed", "worse", "undecided", "below_floor", "withdrawn"]


class Check(Stored):
    """One rule, applied to one measure."""

    rule: str  # the setting
    measure: str
    # `noise` and `few`: past the limit, but within noise, or on too few images to judge.
    # `undecided`: neither shown to be worse, nor shown not to be.
    outcome: Literal["passed", "failed", "undecided", "noise", "few"]
    value: float | None
    limit: float
    support: str
    against: int | None = None  # the version compared with; None for a floor
    their_value: float | None = None
    interval: tuple[float, float] | None = None  # of our value less theirs
    margin: float | None = None  # where proof is needed: the drop must be shown to be smaller than this
    more_images: int | None = None  # about how many more test images of its kind would settle it, if undecided
    text: str = ""  # for people, unless it passed


class Difference(Stored):
    """Our score less the live model's."""

    value: float
    low: float | None
    high: float | None
    confidence: float
    groups: int
    images: int | None = None


class Latency(Stored):
    """For one image of the data's median size, on the machine that ran the gate."""

    size: tuple[int, int]  # height, width
    milliseconds: float
    baseline_milliseconds: float | None = None


class Verdict(Stored):
    fingerprint: str
    reasons: list[str]  # empty if the model may go live
    decision: Decision | None = None  # None in what the first release stored
    advice: list[str] = []  # what to do about the reasons
    not_judged: list[str] = []  # measures that rest on too few test images
    withdrawn_files: list[str] = []  # pairs that a withdrawn release brought, and that are still in the data
    unchanged: bool = False  # the model is live already
    warnings: list[str] = []
    checks: list[Check] = []
    metrics: dict[str, Any] | None = None
    baseline: int | None = None  # the version that was live
    baseline_metrics: dict[str, Any] | None = None  # None if it could not be compared
    difference: Difference | None = None  # of mIoU
    latency: Latency | None = None
    reference: int | None = None
    reference_metrics: dict[str, Any] | None = None
    next_reference: int | None = None  # that later models' mIoU is held to; None is this one
    next_references: list[int] = []  # every version that is better than this one at some measure
    started_anew: str | None = None  # the user's reason
    provenance: dict[str, Any] = {}  # `data_digest`, `config` and `code`

    def brief(self) -> "Verdict":
        """Small enough for the metadata store."""
        scores = {name: headline(getattr(self, name)) for name in ("metrics", "baseline_metrics", "reference_metrics")}
        return self.model_copy(update=scores | {"checks": [], "not_judged": [], "withdrawn_files": []})
