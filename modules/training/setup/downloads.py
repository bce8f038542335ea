"""Remembers which pretrained weights could not be downloaded for a fingerprint, so that later runs try again.

A model that had to do without them has a fingerprint and a training folder of its own. So it stays `unchanged` while
the download fails, and nothing of it is reused once the download works.
"""

from pathlib import Path

from maskline.modules.data.description import Stored
from maskline.modules.digests import digest
from maskline.modules.events import Listener
from maskline.modules.files import write_atomically
from maskline.modules.models.encoders import encoder_named
from maskline.modules.models.pretrained import UnavailableError, fetch_weights

_FILE = "downloads.json"


class Downloads(Stored):
    failures: dict[str, str] = {}  # the cause for each encoder, in the order in which the planner wanted them
    recoveries: int = 0  # how often a download has worked after all; in the Trainer's cache key
    attempt: str | None = None  # on a cluster, the Trainer's execution that tried last

    def fingerprint(self, wanted: str) -> str:
        """Of the model that can be trained. `wanted` is that of the data and the settings."""
        return digest([wanted, "without", sorted(self.failures)]) if self.failures else wanted


def training_folder(training: str | Path, fingerprint: str) -> Path:
    return Path(training, fingerprint[:16])


def read_downloads(training: str | Path, wanted: str) -> Downloads:
    try:
        return Downloads.model_validate_json((training_folder(training, wanted) / _FILE).read_bytes())
    except FileNotFoundError:
        return Downloads()


def write_downloads(training: str | Path, wanted: str, downloads: Downloads) -> None:
    write_atomically(training_folder(training, wanted) / _FILE, downloads.model_dump_json())


def retry_downloads(training: str | Path, wanted: str, listener: Listener, attempt: str | None = None) -> None:
    """Once for each run. It needs no network unless a download has failed before."""
    earlier = read_downloads(training, wanted)
    if not earlier.failures or (attempt and attempt == earlier.attempt):
        return
    failures: dict[str, str] = {}
    for encoder in earlier.failures:
        try:
            fetch_weights(encoder_named(encoder).weights, listener)
            break  # the others only stood in for this one
        except UnavailableError as error:
            failures[encoder] = error.cause
    recovered = len(failures) < len(earlier.failures)
    if recovered:
        text = f"The weights of {encoder} could not be downloaded before. Now they are here, so a new model is trained."
        listener({"kind": "note", "text": text})
    else:
        text = f"Warning: the weights of {encoder} still can't be downloaded ({failures[encoder]})."
        listener({"kind": "note", "text": f"{text} The next run will try again.", "style": "yellow"})
    write_downloads(
        training, wanted, Downloads(failures=failures, recoveries=earlier.recoveries + recovered, attempt=attempt)
    )
