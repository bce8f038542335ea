"""The `gate` section."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from maskline.modules.config.values import Count, Section, Share

_USUAL_ALLOWANCES = {
    "max_class_drop": 0.05,
    "max_slice_drop": 0.05,
    "max_region_drop": 0.1,
    "max_false_alarm_rise": 0.1,
}


def _allowance(rule: str, what: str) -> str:
    return f"{what} By default {_USUAL_ALLOWANCES[rule]:g}, or `max_drop` if that is more."


class GateConfig(Section):
    blind_margin: Share = Field(0.08, description="The lead needed over a predictor that ignores the image.")
    min_miou: Share = Field(0.0, description="The lowest mIoU that may go live.")
    min_iou: Share | dict[str, Share] = Field(0.0, description="For all classes or by name: the lowest IoU.")
    min_slice_miou: Share = Field(0.0, description="The lowest mIoU on any slice.")
    min_region_recall: Share = Field(0.0, description="The lowest share of the true regions that is found.")
    max_false_alarm_rate: Share = Field(1.0, description="The highest share of clean images with any foreground.")

    max_drop: Share = Field(0.01, description="How far mIoU may fall below the live model's and the reference's.")
    max_class_drop: Share | None = Field(
        None, description=_allowance("max_class_drop", "The same for each class's IoU.")
    )
    max_slice_drop: Share | None = Field(None, description=_allowance("max_slice_drop", "The same for each slice."))
    max_region_drop: Share | None = Field(
        None, description=_allowance("max_region_drop", "The same for region recall, by class, size and slice.")
    )
    max_false_alarm_rise: Share | None = Field(
        None, description=_allowance("max_false_alarm_rise", "How far the false-alarm rate may rise.")
    )
    confidence: float = Field(
        0.95, ge=0, lt=1, description="Of the interval that tells a drop from noise; 0 excuses none."
    )
    min_support: Count = Field(5, description="Test images that a slice or a kind of region needs to be judged.")
    reference: Count | Literal["best", "none"] = Field(
        "best", description="A version that every model is held to as well; `best` is the best release so far."
    )
    start_anew: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = Field(
        None, description="The reason to replace a live model that can't be compared. It has no other effect."
    )

    def allowance(self, rule: str) -> float:
        stated = getattr(self, rule)
        return max(_USUAL_ALLOWANCES[rule], self.max_drop) if stated is None else stated
