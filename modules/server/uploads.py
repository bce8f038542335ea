"""One uploaded photo, as from `curl -F` or the front page."""

import io
from dataclasses import asdict

from starlette.responses import JSONResponse, Response

from maskline.modules.inference.batch.image_writers import Picture, encode_png, in_own_values
from maskline.modules.inference.batch.predictor import overlay_of
from maskline.modules.inference.batch.region_table import verdict_of
from maskline.modules.inference.decision import MaskBuilder
from maskline.modules.inference.scenes import Scene
from maskline.modules.server import answers
from maskline.modules.server.live_model import Served

_MOST_REGIONS = 1000  # in a reply
_OVERLAY_SIDE = 1600


def predict(served: Served, file: bytes, as_json: bool) -> Response:
    answers.require_within_limits([file])
    card = served.model.card
    scene, drawing = Scene.of(answers.image_in(file), card), MaskBuilder(card, with_regions=as_json)
    for logits in served.model.logits(scene):
        drawing.add(logits)

    def png(picture: Picture) -> bytes:
        encode_png(stream := io.BytesIO(), picture, f"{served.digest}:")
        return stream.getvalue()

    mask = png(in_own_values(scene.size, drawing.bands(), card.classes))
    if not as_json:
        return Response(mask, media_type="image/png")
    found = drawing.regions(_MOST_REGIONS)
    return JSONResponse(
        {
            "model_version": str(served.version),
            "verdict": verdict_of(found),
            "region_count": drawing.count(),
            "regions": [{"class": own.pop("name"), **own} for own in map(asdict, found)],
            "mask": answers.to_base64(mask),
            "overlay": answers.to_base64(png(overlay_of(scene, drawing.bands(), card, _OVERLAY_SIDE))),
        }
    )
