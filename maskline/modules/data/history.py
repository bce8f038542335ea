"""What earlier runs made of the data, which today's splits and classes must respect."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from maskline.modules.data.description import ClassInfo


@dataclass(frozen=True)
class DataHistory:
    tested: frozenset[bytes] = frozenset()  # the digest of each picture that has been in `test`
    splits: Mapping[bytes, str] = field(default_factory=dict)  # of the live model's pictures
    classes: tuple[ClassInfo, ...] = ()  # the live model's


NO_HISTORY = DataHistory()
