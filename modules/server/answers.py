"""From what a request holds, such as an uploaded photo, to masks, by the same code as `predict`."""

import base64
import io
import logging
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from maskline.modules.data.decoding.images import DEPTH_NAMES, as_image
from maskline.modules.data.decoding.rasters import (
    Raster,
    TooLargeError,
    UnreadableError,
    decode_raster,
    pixels_in_header,
)
from maskline.modules.data.decoding.scales import PixelSize, pixel_size_of
from maskline.modules.data.decoding.stacks import Stack, may_be_stack, open_stack
from maskline.modules.data.limits import MAX_OBJECTS
from maskline.modules.data.overlays import class_colours, overlay, to_rgb
from maskline.modules.data.records import encode_mask
from maskline.modules.exports.card import Card
from maskline.modules.inference.batch.image_writers import Picture, encode_png, in_own_values, of_numbers
from maskline.modules.inference.batch.region_table import real_measures
from maskline.modules.inference.batch.runner import overlay_of
from maskline.modules.inference.batch.stack_writers import encode_stack, ending_for
from maskline.modules.inference.model import Model
from maskline.modules.inference.predictor import fits_whole, logits_of
from maskline.modules.inference.runtimes import Prediction
from maskline.modules.inference.scenes import Scene, require_flat_model
from maskline.modules.inference.unfamiliarity import Examination, Unfamiliarity, drift_warnings, fields_of
from maskline.modules.inference.volumes import busiest_slice, segmented, slicing_of, volumes_in
from maskline.modules.server.admission import Turn
from maskline.modules.server.json_bodies import Numbers, bad_request
from maskline.modules.server.live_model import Served
from maskline.modules.tasks import task_of
from maskline.modules.tasks.decoding import MaskBuilder, Region

MAX_PIXELS = 50_000_000  # in all the images of one request
MAX_IMAGES = 64
MAX_SIDE = 65_535
MAX_SLICES = 2048  # of a stack
NOT_PIXELS = "The image must be numbers, in the shape [height, width, channels]."

_MOST_REGIONS = 1000  # in a reply
_OVERLAY_SIDE = 1600
_BASE64_PIECE = 2**18  # letters; between pieces, other threads get their turn
_PIXELS_FOR_A_VALUE = 8  # a probability in a reply takes as much memory as so many pixels of a file


def as_http(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, UnreadableError):
        return HTTPException(413 if isinstance(error, TooLargeError) else 400, f"The image {error}.")
    if isinstance(error, ClientDisconnect):
        return HTTPException(499, "The client has gone.")
    logging.getLogger(__name__).error("A request failed.", exc_info=error)
    return HTTPException(500, "The server failed. Its log has the cause.")


def from_base64(text: Any) -> bytes:
    try:
        letters = "".join(text.split())
        pieces = (letters[at : at + _BASE64_PIECE] for at in range(0, len(letters), _BASE64_PIECE))
        return b"".join(base64.b64decode(piece + "=" * (-len(piece) % 4), b"-_", validate=True) for piece in pieces)
    except (AttributeError, ValueError) as error:
        raise bad_request("An image must be the file's own bytes in base64. Paths and URLs are not opened.") from error


def to_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def require_few(count: int) -> None:
    if not count:
        raise bad_request("The request holds no image.")
    if count > MAX_IMAGES:
        raise HTTPException(413, f"The request has {count:,} images, past the limit of {MAX_IMAGES}. Send fewer.")


def _require_usual_shape(size: tuple[int, ...]) -> None:
    if max(size) > MAX_SIDE:
        raise TooLargeError(
            f"has a side of {max(size):,} pixels, past the limit of {MAX_SIDE:,}; use `maskline predict`"
        )


class _Watched(Examination):
    """Stops between tiles, once nobody waits for the answer."""

    def __init__(self, model: Model, turn: Turn) -> None:
        super().__init__(model)
        self._turn = turn

    def network(self, images: np.ndarray) -> np.ndarray:
        self._turn.stop_if_abandoned()
        return super().network(images)


class Answers:
    """For one request. It notes how unfamiliar each image is."""

    def __init__(self, served: Served, turn: Turn) -> None:
        self.served, self.card, self.turn = served, served.model.card, turn
        self.unfamiliarity: list[Unfamiliarity | None] = []

    def examination(self) -> Examination:
        return _Watched(self.served.model, self.turn)

    def images_in(self, files: list[bytes]) -> Iterator[Raster]:
        """Checks the limits from the headers first, since a small file can hold a huge picture."""
        require_few(len(files))
        require_flat_model(self.card)
        if (pixels := sum(map(pixels_in_header, files))) > MAX_PIXELS:
            raise TooLargeError(
                f"has {pixels:,} pixels, past the limit of {MAX_PIXELS:,} for one request; use `maskline predict`"
            )
        self.turn.make_room(pixels)
        for file in files:
            image = as_image(decode_raster(file))
            _require_usual_shape(image.pixels.shape)
            yield image

    def draw(self, scene: Scene, with_regions: bool = False) -> MaskBuilder:
        examination, drawing = self.examination(), task_of(self.card).decoder(self.card, with_regions)
        for logits in logits_of(examination, scene):
            self.turn.stop_if_abandoned()
            drawing.add(logits)
        self.unfamiliarity.append(examination.result(scene))
        return drawing

    def masks_of_files(self, files: list[bytes]) -> list[bytes]:
        """Answers as the signature `serving_default` does, with PNGs of class indices."""
        drawings = (self.draw(Scene.of(image, self.card)) for image in self.images_in(files))
        return [encode_mask(drawing.mask()) for drawing in drawings]

    def prediction_of_pixels(self, parts: Sequence[Numbers | np.ndarray], shape: tuple[int, ...]) -> Prediction:
        """Answers as the signature `pixels` does. The parts, one after the other, fill the shape."""
        if len(shape) not in (2, 3) or min(shape) < 1:
            raise bad_request(NOT_PIXELS)
        if math.prod(shape) != (count := sum(math.prod(part.shape) for part in parts)):
            raise bad_request(f"The image has {count:,} values, which don't fill the shape {list(shape)}.")
        if not fits_whole(self.card, shape):
            raise HTTPException(413, "The image is too large for a reply with every probability. Send it as a file.")
        _require_usual_shape(shape)
        self.turn.make_room(_PIXELS_FOR_A_VALUE * max(count, math.prod(shape[:2]) * len(self.card.outputs)))
        pieces = (piece for part in parts for piece in (part.pieces() if isinstance(part, Numbers) else [part]))
        pixels = np.concatenate([_as_pixels(piece, self.card) for piece in pieces]).reshape(shape)
        examination, raster = self.examination(), Raster(np.atleast_3d(pixels))
        prediction = examination.segment(raster)
        self.unfamiliarity.append(examination.result(Scene.of(raster, self.card)))
        return prediction

    def doubts(self) -> dict[str, Any]:
        """Gives each image's unfamiliarity, for a reply's JSON."""
        images = [fields_of(score) for score in self.unfamiliarity]
        return {key: [image[key] for image in images] for key in fields_of(None)} | {
            "warnings": drift_warnings(self.unfamiliarity)
        }


def _as_pixels(pixels: np.ndarray, card: Card) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        converted = pixels.astype(card.dtype)
    if not (np.isfinite(converted).all() if card.dtype == "float32" else np.array_equal(converted, pixels)):
        raise bad_request(f"This model takes raw {DEPTH_NAMES[card.dtype]} values, and the image has others.")
    return converted


def predict(model: Answers, file: bytes, as_json: bool, pixel_size: str | None) -> Response:
    if may_be_stack(file[:348]):
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, "upload")).write_bytes(file)
            if stack := open_stack(str(copy), slicing_of(model.card).pages):
                return _predict_stack(model, stack, as_json)
    served, card = model.served, model.card
    scene = Scene.of(next(model.images_in([file])), card)
    drawing = model.draw(scene, with_regions=as_json)

    def png(picture: Picture) -> bytes:
        model.turn.stop_if_abandoned()
        encode_png(stream := io.BytesIO(), picture, f"{served.digest}:")
        return stream.getvalue()

    mask = png(in_own_values(scene.size, drawing.bands(), card.classes))
    if not as_json:
        return Response(mask, media_type="image/png")
    found, size = (
        drawing.regions(scene.rows, _MOST_REGIONS),
        pixel_size_of(io.BytesIO(file), pixel_size, card.pixel_size),
    )
    judgement, objects = drawing.judgement(), {}
    if card.objects and judgement.regions >= MAX_OBJECTS:
        raise TooLargeError(f"has {judgement.regions:,} objects, which is too many for a PNG; use `maskline predict`")
    if card.objects:
        objects["objects"] = to_base64(png(of_numbers(scene.size, drawing.numbers(), judgement.regions)))
    return JSONResponse(
        {
            "model_version": str(served.version),
            **judgement.fields(),
            "region_count": judgement.regions,
            "regions": [_entry(region, size) for region in found],
            "unit": size and size[1],
            **fields_of(model.unfamiliarity[0]),
            "warnings": drift_warnings(model.unfamiliarity),
            "mask": to_base64(mask),
            **objects,
            "overlay": to_base64(png(overlay_of(scene, drawing, card, _OVERLAY_SIDE))),
        }
    )


def _predict_stack(model: Answers, stack: Stack, as_json: bool) -> Response:
    served, card, voxels = model.served, model.card, math.prod(stack.shape)
    volumes = volumes_in([stack], card)
    slices = len(volumes) * volumes[0].shape[0]
    if voxels > MAX_PIXELS or slices > MAX_SLICES:
        raise TooLargeError(
            f"has {voxels:,} voxels in {slices:,} slices, but one request may have {MAX_PIXELS:,} in {MAX_SLICES:,}; "
            "use `maskline predict`"
        )
    _require_usual_shape(stack.shape)
    model.turn.make_room(voxels)
    with segmented(model.examination(), volumes) as result:

        def encoded(kind: Literal["mask", "pieces"]) -> bytes:
            encode_stack(stream := io.BytesIO(), result, kind, f"{served.digest}:")
            return stream.getvalue()

        if not as_json:
            return Response(encoded("mask"), media_type="application/gzip" if stack.is_nifti else "image/tiff")
        (image, mask), colours = busiest_slice(result), class_colours(len(card.classes), card.background)
        picture = Image.fromarray(overlay(to_rgb(image.pixels), mask, colours, card.background))
        picture.thumbnail((_OVERLAY_SIDE, _OVERLAY_SIDE))
        picture.save(shown := io.BytesIO(), "PNG")
        return JSONResponse(
            {
                "model_version": str(served.version),
                **result.judgement.fields(),
                "region_count": len(result.solids),
                "regions": [_entry(solid, None) for solid in result.solids[:_MOST_REGIONS]],
                "unit": stack.unit,
                **fields_of(None),
                "warnings": [],
                "mask": to_base64(encoded("mask")),
                "mask_format": ending_for(stack),
                **({"objects": to_base64(encoded("pieces"))} if card.objects else {}),
                "overlay": to_base64(shown.getvalue()),
            }
        )


def _entry(region: Region, size: PixelSize | None) -> dict[str, Any]:
    fields = asdict(region)
    return {"class": fields.pop("name"), **fields, **real_measures(region, size)}
