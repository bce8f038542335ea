"""What the gate decided and on what grounds, and whether two models can be compared at all."""

from typing import Any, Literal

from maskline.modules.config.gate import GateConfig
from maskline.modules.data.decoding.images import DEPTH_NAMES, convertible
from maskline.modules.data.description import Description, Stored
from maskline.modules.data.labels.mapping import match_classes
from maskline.modules.errors import InputError
from maskline.modules.evaluation.metrics import headline
from maskline.modules.exports.card import Card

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
        """Gives a copy that is small enough for the metadata store."""
        scores = {name: headline(getattr(self, name)) for name in ("metrics", "baseline_metrics", "reference_metrics")}
        return self.model_copy(update=scores | {"checks": [], "not_judged": [], "withdrawn_files": []})


def shared_classes(model: Card, data: Description) -> list[int]:
    """Gives the positions of those of today's classes that the model knows."""
    return sorted(index for index in match_classes(model.classes, data.classes) if index is not None)


def why_incomparable(model: Card, data: Description) -> str | None:
    ours, theirs = (None if side is None or side.is_plain else side for side in (data.slicing, model.slicing))
    if ours != theirs:
        seen = [
            f"slices with {len(side.offsets) - 1} neighbours" if side else "single images" for side in (theirs, ours)
        ]
        return "it takes {}, and this data is read as {}".format(*seen)
    if model.dtype != data.dtype or not convertible(data.channels, False, model.channels):
        return (
            f"it takes {DEPTH_NAMES[model.dtype]} images of {model.channels} channels, and this data has "
            f"{DEPTH_NAMES[data.dtype]} images of {data.channels}"
        )
    if model.objects and not data.has_objects:
        return "it keeps objects apart, and this data is read as classes (--set data.objects=true would read objects)"
    shared = set(shared_classes(model, data))
    if not (data.background in shared if model.task == "anomalies" else shared - {data.background}):
        return (
            f"its classes are {', '.join(item.name for item in model.classes)}, and this data's are "
            f"{', '.join(data.class_names)}"
        )
    return None


def can_compare_live(live: Card, version: int, data: Description, rules: GateConfig) -> bool:
    """Says whether the live model can be compared. If it can't, this raises, unless the user has said to start anew."""
    reason = why_incomparable(live, data)
    if reason and not rules.start_anew:
        raise InputError(
            f"The live model, version {version}, can't be compared with one trained on this data: {reason}.\n"
            "For a new task, use another --workdir. For renamed classes, give the old names with data.classes.\n"
            "To replace it here with no comparison, and record why, add --start-anew REASON"
        )
    return not reason


def can_compare_reference(reference: Card, version: int, data: Description, rules: GateConfig) -> bool:
    reason = why_incomparable(reference, data)
    if reason and rules.reference == version:
        raise InputError(
            f"gate.reference is version {version}, which can't be scored on this data: {reason}.\n"
            "Pin another version, or leave the setting out."
        )
    return not reason
