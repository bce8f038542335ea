"""The two forms in which a result is recorded, and how they are compared."""

import hashlib
import json

import numpy as np

from tests.samples import random_for


def exact(*values):
    """A digest, for what involves no float32 arithmetic."""

    def plain(value):
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
            return [value.shape, hashlib.sha256(value.astype("<i8").tobytes()).hexdigest()]
        if isinstance(value, np.ndarray | np.generic):
            return plain(value.tolist())
        if isinstance(value, dict):
            return {str(key): plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return round(value, 7) if isinstance(value, float) else value

    return hashlib.sha256(json.dumps(plain(values), sort_keys=True).encode()).hexdigest()[:12]


def approximate(*arrays):
    """Of each array, its root mean square and two fixed random projections, which notice a value that has moved.

    The values should be of about the size of 1, which the tolerance is made for.
    """
    figures = []
    for array in arrays:
        values = np.asarray(array, np.float64).ravel()
        directions = random_for("directions").uniform(-1, 1, (2, values.size))
        summary = [np.sqrt(np.mean(values**2)), *(directions @ values / np.sqrt(values.size))]
        figures += summary if values.size > len(summary) else list(values)
    assert np.isfinite(figures).all()
    return [round(float(figure), 5) for figure in figures]


def agree(one, other):
    """Processors and TensorFlow's releases round float32 differently, but by far less than this."""
    if isinstance(one, str) or isinstance(other, str):
        return one == other
    return len(one) == len(other) and np.allclose(one, other, rtol=5e-4, atol=2e-4)


def changed(recorded, results):
    return [name for name in results if name in recorded and not agree(results[name], recorded[name])]
