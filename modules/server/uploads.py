"""One uploaded photo, as from `curl -F` or the front page."""

import io
from dataclasses import asdict
from typing import Any

from starlette.responses import JSONResponse, Response

from maskline.modules.inference.batch.image_writers import Picture, encode_png, in_own_values
from maskline.modules.inference.batch.pixel_size import PixelSize, pixel_size_of, real_measures
from maskline.modules.inference.batch.predictor import overlay_of
from maskline.modules.inference.batch.region_table import verdict_of
from maskline.modules.inference.decision import Region
from maskline.modules.inference.scenes import Scene
from maskline.modules.inference.unfamiliarity.drift import drift_warnings
from maskline.modules.inference.unfamiliarity.examination import fields_of
from maskline.modules.server import answers
from maskline.modules.server.answers import Answers

_MOST_REGIONS = 1000  # in a reply
_OVERLAY_SIDE = 1600


def predict(model: Answers, file: bytes, as_json: bool, pixel_size: str | None) -> Response:
    answers.require_within_limits([file])
    served, card = model.served, model.card
    scene = Scene.of(answers.image_in(file), card)
    drawing = model.draw(scene, with_regions=as_json)

    def png(picture: Picture) -> bytes:
        encode_png(stream := io.BytesIO(), picture, f"{served.digest}:")
        return stream.getvalue()

    mask = png(in_own_values(scene.size, drawing.bands(), card.classes))
    if not as_json:
        return Response(mask, media_type="image/png")
    found, size = drawing.regions(_MOST_REGIONS), pixel_size_of(io.BytesIO(file), pixel_size)
    return JSONResponse(
        {
            "model_version": str(served.version),
            "verdict": verdict_of(found),
            "region_count": drawing.count(),
            "regions": [_entry(region, size) for region in found],
            "unit": size and size[1],
            **fields_of(model.unfamiliarity[0]),
            "warnings": drift_warnings(model.unfamiliarity),
            "mask": answers.to_base64(mask),
            "overlay": answers.to_base64(png(overlay_of(scene, drawing.bands(), card, _OVERLAY_SIDE))),
        }
    )


def _entry(region: Region, size: PixelSize | None) -> dict[str, Any]:
    fields = asdict(region)
    return {"class": fields.pop("name"), **fields, **real_measures(region, size)}
