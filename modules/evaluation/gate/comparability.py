"""Whether an earlier model can be scored on today's data, and on which classes."""

from maskline.modules.config.gate import GateConfig
from maskline.modules.data.decoding.images import DEPTH_NAMES, convertible
from maskline.modules.data.description import Description
from maskline.modules.data.labels.class_list import match_classes
from maskline.modules.errors import InputError
from maskline.modules.exports.card import Card


def shared_classes(model: Card, data: Description) -> list[int]:
    """The positions of those of today's classes that the model knows."""
    return sorted(index for index in match_classes(model.classes, data.classes) if index is not None)


def why_incomparable(model: Card, data: Description) -> str | None:
    if model.dtype != data.dtype or not convertible(data.channels, False, model.channels):
        return (
            f"it takes {DEPTH_NAMES[model.dtype]} images of {model.channels} channels, and this data has "
            f"{DEPTH_NAMES[data.dtype]} images of {data.channels}"
        )
    if not set(shared_classes(model, data)) - {data.background}:
        return (
            f"its classes are {', '.join(item.name for item in model.classes)}, and this data's are "
            f"{', '.join(data.class_names)}"
        )
    return None


def can_compare_live(live: Card, version: int, data: Description, rules: GateConfig) -> bool:
    """False only where the user has said to start anew."""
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
