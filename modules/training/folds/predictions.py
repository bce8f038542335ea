"""What the folds' models said of each pair. It is kept on disk, so that a later command goes on from there."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from maskline.modules.files import whole_or_not_at_all, write_atomically

FOLDS_FOLDER = "folds"  # in a workdir


@dataclass(frozen=True)
class FoldRecord:
    steps: int
    seconds: float  # all that was spent since the fold before


class Predictions:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def finished(self, fold: int) -> FoldRecord | None:
        try:
            return FoldRecord(**json.loads((self.folder / f"fold-{fold}.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def finish(self, fold: int, record: FoldRecord) -> None:
        write_atomically(self.folder / f"fold-{fold}.json", json.dumps(asdict(record)))

    def write(self, pair: int, mask: np.ndarray, probabilities: np.ndarray) -> None:
        # As square roots, since bytes would round small probabilities away.
        roots = np.rint(255 * np.sqrt(probabilities)).astype(np.uint8)
        with whole_or_not_at_all(self.folder / f"{pair}.npz") as partial, partial.open("wb") as file:
            np.savez_compressed(file, mask=mask, roots=roots)

    def mask(self, pair: int) -> np.ndarray:  # -> [height, width] class indices
        with np.load(self.folder / f"{pair}.npz") as file:
            return file["mask"]

    def probabilities(self, pair: int) -> np.ndarray:  # -> [classes, rows, columns] at the working size
        with np.load(self.folder / f"{pair}.npz") as file:
            return np.square(file["roots"] / np.float32(255))
