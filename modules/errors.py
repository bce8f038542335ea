"""The two ways in which Maskline fails on purpose."""

import difflib
import errno
import os
import re
from collections.abc import Iterable

_ONLY_FOR_TRAINING = (
    *("tensorflow", "keras", "tfx", "ml_metadata", "apache_beam", "absl", "grpc", "google", "kfp"),
    *("onnx", "tf2onnx", "huggingface_hub", "safetensors", "jinja2", "psutil"),
)
_FOR_SOME_FILES = {  # by module: its package, and what needs it
    "rasterio": ("rasterio", "Images on a map, JPEG 2000, GeoJSON and --rois"),
    "cv2": ("opencv-python-headless", "YOLO's polygons and CVAT's ellipses"),
    "nibabel": ("nibabel", "NIfTI volumes"),
}
DISK_FULL = (
    "The disk is full. No published model is lost.\nFree some space, for example with `maskline clean`, and run again."
)
LINK_LOOP = "it is a link that leads back to itself, or lies behind such a link"
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_NO_PERMISSION = ("you don't have permission", "Change the permissions there, or run as the user who owns it.")
_PATH_FAULTS = {
    errno.EACCES: _NO_PERMISSION,
    errno.EPERM: _NO_PERMISSION,
    errno.EROFS: ("it is on a read-only disk", "Mount the disk for writing, or work on a copy."),
    errno.ELOOP: (LINK_LOOP, "Remove the link, or point it at the real file or folder."),
    errno.ENAMETOOLONG: ("its name is too long", "Use a shorter name."),
}


class InputError(Exception):
    """Bad data or settings. The message names the file, the finding and the fix. Exit status 2."""


class RunError(Exception):
    """A step crashed. The message says which, and where its log is. Exit status 1."""


def one_line(name: object) -> str:
    """Gives a name for a message: line breaks and other control characters are written as escapes, such as \\n."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(name))


def path_fault(error: OSError) -> str | None:
    """Gives the cause and the fix, where the system refused a path for a reason that the user can mend."""
    if error.errno not in _PATH_FAULTS or not isinstance(error.filename, str | os.PathLike):
        return None
    finding, fix = _PATH_FAULTS[error.errno]
    return f"{one_line(error.filename)} can't be used: {finding}.\n{fix}"


def described(error: Exception) -> str:
    """Describes what a step failed with, for people. It drops the name of the stage, which Beam appends."""
    message = re.sub(r" \[while running '.*'\]$", "", str(error))
    return message if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {message[:2000]}"


def suggestion(typed: str, choices: Iterable[str]) -> str:
    """Gives a sentence that offers the nearest choice, or all of them if none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(typed, choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


def lacking(error: ModuleNotFoundError) -> InputError | None:
    """Explains a module that the light install leaves out."""
    module = (error.name or "").partition(".")[0]
    if module in _FOR_SOME_FILES:
        package, uses = _FOR_SOME_FILES[module]
        return InputError(
            f"{uses} need {package}, which the light install of Maskline leaves out.\nRun: pip install {package}"
        )
    if module not in _ONLY_FOR_TRAINING:
        return None
    return InputError(
        f"This needs {error.name}, which the light install of Maskline leaves out. That install has `predict`, `serve` "
        "and `check`, for models with an ONNX file.\n"
        "For the rest, install the whole of Maskline, with `pip install .` in its folder."
    )
