"""The `gate` section."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from maskline.modules.config.values import Count, Section, Share

_USUAL_ALLOWANCES = {
    "max_drop": 0.01,
    "max_class_drop": 0.05,
    "max_slice_drop": 0.05,
    "max_region_drop": 0.1,
    "max_false_alarm_rise": 0.1,
    "max_f1_drop": 0.02,
    "max_count_error_rise": 0.05,
}
# Wider than the allowances: to show a model to be within those would take thousands of test images.
_USUAL_MARGINS = {
    "max_drop": 0.03,
    "max_region_drop": 0.25,
    "max_false_alarm_rise": 0.2,
    "max_f1_drop": 0.06,
    "max_count_error_rise": 0.15,
}
_USUAL_SUPPORT = 5
MOST_REFERENCES = 8  # each must be loaded, and must predict the new test images


def _allowance(rule: str, what: str) -> str:
    return f"{what} By default {_USUAL_ALLOWANCES[rule]:g}, or `max_drop` if that is more."


def _proven(rule: str, what: str) -> str:
    change = rule.rpartition("_")[2]
    return (
        f"{what} By default a clear {change} of {_USUAL_ALLOWANCES[rule]:g} fails, and the {change} must be shown "
        f"to be under {_USUAL_MARGINS[rule]:g}."
    )


class GateConfig(Section):
    blind_margin: Share = Field(0.08, description="The lead needed over a predictor that ignores the image.")
    min_miou: Share = Field(0.0, description="The lowest mIoU that may go live.")
    min_iou: Share | dict[str, Share] = Field(0.0, description="For all classes or by name: the lowest IoU.")
    min_slice_miou: Share = Field(0.0, description="The lowest mIoU on any slice.")
    min_region_recall: Share = Field(0.0, description="The lowest share of the true regions that is found.")
    max_false_alarm_rate: Share = Field(1.0, description="The highest share of clean images with any foreground.")

    undecided: Literal["keep", "push"] = Field(
        "keep", description="When the test images can't tell: `keep` the live model, or `push` the new one."
    )
    max_drop: Share | None = Field(
        None,
        description=_proven("max_drop", "How far mIoU may fall below the live model's and the best release's."),
    )
    max_class_drop: Share | None = Field(
        None, description=_allowance("max_class_drop", "The same for each class's IoU.")
    )
    max_slice_drop: Share | None = Field(None, description=_allowance("max_slice_drop", "The same for each slice."))
    max_region_drop: Share | None = Field(
        None, description=_allowance("max_region_drop", "The same for region recall, by class, size and slice.")
    )
    max_false_alarm_rise: Share | None = Field(
        None,
        description=_proven("max_false_alarm_rise", "How far the share of clean images with a false alarm may rise."),
    )
    max_f1_drop: Share | None = Field(None, description=_proven("max_f1_drop", "How far the F1 of objects may fall."))
    max_count_error_rise: Share | None = Field(
        None, description=_proven("max_count_error_rise", "How far the error of the objects' count may rise.")
    )
    confidence: float = Field(
        0.95, ge=0, lt=1, description="Of the interval that tells a drop from noise; 0 excuses none."
    )
    min_support: Count | None = Field(
        None,
        description="Test images that a slice or a kind of region needs to be judged. By default "
        f"{_USUAL_SUPPORT}, and a large drop on fewer is undecided. The loss of a whole class or slice always fails.",
    )
    reference: Count | Literal["best", "none"] = Field(
        "best", description="A version that every model is held to as well; `best` is each measure's best release."
    )
    start_anew: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = Field(
        None, description="The reason to replace a live model that can't be compared. It has no other effect."
    )

    def allowance(self, rule: str) -> float:
        """Gives the largest drop that counts as no harm. A larger one may still be noise."""
        return self._stated_or(rule, _USUAL_ALLOWANCES[rule])

    def margin(self, rule: str) -> float:
        """Gives the drop that a model must be shown to stay under, where proof is needed."""
        return self._stated_or(rule, _USUAL_MARGINS[rule])

    def _stated_or(self, rule: str, usual: float) -> float:
        stated = getattr(self, rule)
        return max(usual, self.max_drop or 0) if stated is None else stated

    @property
    def support_needed(self) -> int:
        return self.min_support or _USUAL_SUPPORT
