"""Holds an export's answers against those of the model that it was made from."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from maskline.modules.data.decoding.rasters import Raster, UnreadableError
from maskline.modules.exports.export_file import ExportError, in_one_line
from maskline.modules.inference.predictor import fits_whole, segment_in_bands
from maskline.modules.inference.runtimes import Segmenter
from maskline.modules.wording import counted

MOST_DIFFERING = 0.001  # of the pixels
_DRIFT, _MOST_DRIFTING = 0.05, 0.01  # of a probability; of the foreground


@dataclass(frozen=True)
class Agreement:
    images: int
    differing: float  # the share of the pixels that are of another class
    # Rare defects are less than that share, so a file that finds none would pass. Its probabilities give it away.
    drifting: float  # the share of the foreground's pixels whose probabilities differ

    def require(self, most: float = MOST_DIFFERING) -> "Agreement":
        images = counted(self.images, "image")
        if not self.images:
            raise ExportError("there is no validation image on which to compare it with the original model")
        if self.differing > most:
            raise ExportError(
                f"its masks differ in {self.differing:.2%} of the pixels from those of the original model "
                f"(on {images}; the limit is {most:.1%})"
            )
        if self.drifting > _MOST_DRIFTING:
            raise ExportError(
                f"its probabilities differ in {self.drifting:.2%} of the foreground from those of the original model, "
                f"by more than {_DRIFT} (on {images}; the limit is {_MOST_DRIFTING:.0%} of the foreground)"
            )
        return self


def compare(original: Segmenter, copy: Segmenter, images: Iterable[Raster]) -> Agreement:
    count = pixels = differing = foreground = drifting = 0
    for image in images:
        expected, actual, drifted = _both_answers(original, copy, image)
        marked = (expected != original.card.background) | (actual != original.card.background)
        count, pixels = count + 1, pixels + marked.size
        differing += np.count_nonzero(expected != actual)
        foreground += np.count_nonzero(marked)
        drifting += np.count_nonzero(marked & drifted)
    return Agreement(count, differing / max(pixels, 1), drifting / max(foreground, 1))


def _both_answers(original: Segmenter, copy: Segmenter, image: Raster) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the two masks, and the pixels at which the probabilities differ."""
    if fits_whole(original.card, image.pixels.shape):
        expected = original.segment(image)
        with _blaming_the_copy():
            actual = copy.segment(image)
        drifted = _drifted(expected.probabilities, actual.probabilities)
        if expected.objects is not None and actual.objects is not None:
            drifted |= _in_other_objects(expected.objects, actual.objects)
        return expected.mask, actual.mask, drifted
    drifted = np.empty(image.pixels.shape[:2], bool)
    with tempfile.TemporaryFile() as kept:  # the original's probabilities, which may not fit in memory

        def keep(_: slice, probabilities: np.ndarray) -> None:
            kept.write(probabilities.astype(np.float16).tobytes())

        def hold_against_kept(rows: slice, probabilities: np.ndarray) -> None:
            earlier = np.frombuffer(kept.read(2 * probabilities.size), np.float16)
            drifted[rows] = _drifted(earlier.reshape(probabilities.shape), probabilities)

        mask = segment_in_bands(original, image, keep).mask()
        kept.seek(0)
        with _blaming_the_copy():
            return mask, segment_in_bands(copy, image, hold_against_kept).mask(), drifted


def _in_other_objects(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:  # -> [height, width] bool
    """Finds the pixels that the two part in other ways, whatever numbers they give."""
    pairs, which, pixels = np.unique(expected.astype(np.int64) << 32 | actual, return_inverse=True, return_counts=True)
    larger = np.maximum(np.bincount(expected.ravel())[pairs >> 32], np.bincount(actual.ravel())[pairs & 0xFFFFFFFF])
    return (2 * pixels <= larger)[which].reshape(expected.shape)


def _drifted(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:  # [rows, width, classes] -> [rows, width]
    drift = np.abs(expected - actual) > _DRIFT
    return drift.any(-1) if drift.any() else np.zeros(drift.shape[:2], bool)


@contextmanager
def _blaming_the_copy() -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        raise ExportError(f"an image {error}") from error
    except Exception as error:  # each runtime has its own kinds
        raise ExportError(f"it fails when it is run on an image ({in_one_line(error)})") from error
