"""Keeps libraries from loading optional packages that Maskline never has them use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Keras, Beam and what TFMA imports try each of these as they load, which takes seconds.
UNUSED_BY_WORKERS = ("sklearn", "IPython", "pandas")
_BEAM_CONNECTORS = ("google.cloud.bigquery", "google.cloud.bigquery_storage_v1", "google.cloud.pubsub")
UNUSED_BY_TFX = ("sklearn", "jedi", *_BEAM_CONNECTORS)


@contextmanager
def hidden(*packages: str) -> Iterator[None]:
    """They seem not to be installed. Afterwards, whoever does need one can import it."""
    names = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
