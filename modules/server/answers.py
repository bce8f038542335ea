"""From what a request holds to masks, by the same code as `predict`. Every protocol calls these."""

import base64
import json
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException

from maskline.modules.data.decoding.images import DEPTH_NAMES, as_image
from maskline.modules.data.decoding.rasters import Raster, TooLargeError, decode_raster, pixels_in_header
from maskline.modules.data.records import encode_mask
from maskline.modules.exports.card import Card
from maskline.modules.inference.bands import fits_whole, segment_in_bands, segment_whole
from maskline.modules.inference.model import Model
from maskline.modules.inference.prediction import Prediction

MAX_PIXELS = 50_000_000  # in all the images of one request
MAX_IMAGES = 64


def bad_request(reason: str) -> HTTPException:
    return HTTPException(400, reason)


def parse_json(body: bytes) -> dict[str, Any]:
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise bad_request(f"The request is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise bad_request("The request must be a JSON object.")
    return content


def from_base64(text: Any) -> bytes:
    try:
        letters = "".join(text.split())
        return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except (AttributeError, ValueError) as error:
        raise bad_request("An image must be the file's own bytes in base64. Paths and URLs are not opened.") from error


def to_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def require_within_limits(files: list[bytes]) -> None:
    """From the headers, since a small file can hold a huge picture."""
    if not files:
        raise bad_request("The request holds no image.")
    if len(files) > MAX_IMAGES:
        raise HTTPException(413, f"The request has {len(files):,} images, past the limit of {MAX_IMAGES}. Send fewer.")
    if (pixels := sum(map(pixels_in_header, files))) > MAX_PIXELS:
        raise TooLargeError(
            f"has {pixels:,} pixels, past the limit of {MAX_PIXELS:,} for one request; use `maskline predict`"
        )


def image_in(file: bytes) -> Raster:
    return as_image(decode_raster(file))


def masks_of_files(model: Model, files: list[bytes]) -> list[bytes]:
    """As the signature `serving_default`: PNGs of class indices."""
    require_within_limits(files)
    return [encode_mask(segment_in_bands(model, image_in(file))) for file in files]


def prediction_of_pixels(model: Model, values: Any) -> Prediction:
    """As the signature `pixels`."""
    return segment_whole(model, Raster(_as_pixels(values, model.card)))


def _as_pixels(values: Any, card: Card) -> np.ndarray:
    try:
        pixels = np.asarray(values)
    except ValueError as error:
        raise bad_request("The image's rows differ in length.") from error
    if pixels.dtype.kind not in "uif" or pixels.ndim not in (2, 3) or not pixels.size:
        raise bad_request("The image must be numbers, in the shape [height, width, channels].")
    if not fits_whole(card, pixels.shape):
        raise HTTPException(413, "The image is too large for a reply with every probability. Send it as a file.")
    with np.errstate(invalid="ignore", over="ignore"):
        own = pixels.astype(card.dtype)
    if not (np.isfinite(own).all() if card.dtype == "float32" else np.array_equal(own, pixels)):
        raise bad_request(f"This model takes raw {DEPTH_NAMES[card.dtype]} values, and the image has others.")
    return np.atleast_3d(own)
