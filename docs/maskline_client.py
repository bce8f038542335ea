"""Gives the masks of `maskline predict` from an exported file, without Maskline. Copy it into your own program."""

import json
import math
import os
import zipfile
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
import xxhash
from PIL import Image
from scipy import ndimage, special


class Segmenter:
    def __init__(self, path):
        content = Path(path).read_bytes()
        if xxhash.xxh3_128_hexdigest(content[:-32]).encode() != content[-32:]:
            raise ValueError(f"{path} is damaged or was changed. Export it again.")
        self.card, self.network = load_litert(path) if content[4:8] == b"TFL3" else load_onnx(content)
        if (slicing := self.card.get("slicing")) and (slicing["offsets"], slicing["values"]) != ([0], "stored"):
            raise ValueError(f"{path} has learned from volumes. Run it with maskline.load_model.")

    def __call__(self, path):
        return self.segment(read_pixels(path, self.card["channels"], self.card["dtype"]))

    def segment(self, pixels):
        return self.decide(self.outputs(pixels)[: len(self.card["classes"])])

    def objects(self, path):
        """For a model of objects: gives 0 for the background, and each object's id."""
        card = self.card
        logits, maps = np.split(
            self.outputs(read_pixels(path, card["channels"], card["dtype"])), [len(card["classes"])]
        )
        return decode_objects(self.decide(logits), maps, card)

    def outputs(self, pixels):
        card = self.card
        require_kind(pixels, card["channels"], card["dtype"])
        logits = self.in_tiles(at_working_size(pixels, card["geometry"]))
        zoom = np.divide(pixels.shape[:2], logits.shape[:2])
        bilinear = {"order": 1, "mode": "nearest", "grid_mode": True}  # with no smoothing
        return np.array([ndimage.zoom(plane, zoom, **bilinear) for plane in np.moveaxis(logits, 2, 0)])

    def decide(self, planes):
        card = self.card
        if card.get("min_score") is not None and part_score(planes, card) < card["min_score"]:
            return np.full(planes.shape[1:], card["background"], np.uint8)
        thresholds = np.array([card["thresholds"].get(item["name"], 0.5) for item in card["classes"]])
        mask = np.argmax(planes - np.log(thresholds / (1 - thresholds))[:, None, None], 0).astype(np.uint8)
        for index, item in enumerate(card["classes"]):
            if least := card["min_region"].get(item["name"]):
                regions = ndimage.label(mask == index, np.ones((3, 3)))[0]
                mask[(regions > 0) & (np.bincount(regions.ravel()) < least)[regions]] = card["background"]
        return mask

    def in_tiles(self, pixels, axis=0):
        """Cuts the image into bands, and each band into tiles. Each piece's logits fade in from the one before."""
        geometry = self.card["geometry"]
        if axis == 2 or geometry["mode"] == "resize":
            return self.network(np.ascontiguousarray(pixels[None], np.float32))[0]
        most, overlap = geometry[("height", "width")[axis]], geometry["overlap"]
        span = max(pixels.shape[axis] - overlap, 1)
        step = 32 * math.ceil(span / math.ceil(span / (most - overlap)) / 32)
        fade = np.clip(2 * (np.arange(overlap) + 0.5) / overlap - 0.5, 0, 1)[:, None, None]
        pieces = []
        for start in range(0, span, step):
            piece = pixels.swapaxes(0, axis)[start : start + step + overlap].swapaxes(0, axis)
            logits = self.in_tiles(piece, axis + 1).swapaxes(0, axis)
            if pieces:
                pieces[-1], tail = pieces[-1][:step], pieces[-1][step:]
                logits[:overlap] = tail + fade * (logits[:overlap] - tail)
            pieces.append(logits)
        return np.concatenate(pieces).swapaxes(0, axis)


def decode_objects(mask, maps, card):
    """Takes the mask, and the maps as [3, height, width]. Pixels whose flows end together are one object."""
    inside, depth, limits = mask != card["background"], special.expit(maps[0]), card["objects"]
    steps = np.rint(1.5 * maps[1:] / np.maximum(np.hypot(*maps[1:]), 1e-6)).astype(int)
    ends = np.ravel_multi_index(np.indices(mask.shape) + steps, mask.shape, mode="clip").ravel()
    ends = np.where(inside.ravel()[ends], ends, np.arange(mask.size))
    for _ in range(10):
        ends = ends[ends]
    seeds = np.zeros(mask.shape, bool)
    seeds.flat[ends[inside.ravel()]] = True
    seeds[1:] |= seeds[:-1]
    seeds[:, 1:] |= seeds[:, :-1]
    numbers = ndimage.label(seeds | (inside & (depth >= limits["core"])), np.ones((3, 3)))[0]
    numbers, found = numbers.ravel()[ends].reshape(mask.shape) * inside, []
    for number, box in enumerate(ndimage.find_objects(numbers), start=1):
        if box and agreement(numbers, number, box, maps[1:]) >= limits["agreement"]:
            own = numbers[box] == number
            name = card["classes"][np.bincount(mask[box][own]).argmax()]["name"]
            if own.sum() >= max(limits["min_area"], card["min_region"].get(name, 0)):
                found.append((-own.sum(), box[0].start, box[1].start, number))
    ids = np.zeros(numbers.max() + 1, np.int32)
    ids[[number for *_, number in sorted(found)]] = 1 + np.arange(len(found))
    return ids[numbers]


def agreement(numbers, number, box, flow):
    """How well the flow fits the one that this object's outline implies."""
    around = tuple(slice(max(0, side.start - 1), side.stop + 1) for side in box)
    inside = numbers[around] == number
    distances = ndimage.distance_transform_edt(inside)
    slopes = np.array([ndimage.sobel(distances, axis)[inside] for axis in (0, 1)])
    return np.mean((slopes * flow[:, around[0], around[1]][:, inside]).sum(0) / (np.hypot(*slopes) + 1))


def part_score(planes, card):
    margins = np.delete(planes, card["background"], 0).max(0) - planes[card["background"]]
    score = 2 * special.logsumexp(margins[margins > 0] / 2) if margins.max() > 0 else margins.max()
    return min(score, margins.max() + 2 * np.log(card.get("score_area") or np.inf))


def at_working_size(pixels, geometry):
    height, width = geometry["height"], geometry["width"]
    if geometry["mode"] == "tiles":
        sides, multiple = np.float32(pixels.shape[:2]) * np.float32(geometry["scale"]), geometry.get("multiple", 1)
        steps = np.where(sides >= 2 * multiple, multiple, 1)
        height, width = np.maximum(np.rint(sides / steps) * steps, 1).astype(int).tolist()
    planes = np.moveaxis(pixels, 2, 0).astype(np.float32)  # as floats, since resizing bytes rounds twice
    resized = np.dstack([Image.fromarray(plane).resize((width, height), Image.BILINEAR) for plane in planes])
    return resized if pixels.dtype.kind == "f" else np.rint(resized + 0.021)  # halves go up, as in training


def load_onnx(content):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    card = json.loads(session.get_modelmeta().custom_metadata_map["maskline"])
    return card, lambda image: session.run(None, {"image": image})[0]


def load_litert(path):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(path))

    def network(image):
        index = interpreter.get_input_details()[0]["index"]
        interpreter.resize_tensor_input(index, image.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(index, image)
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("maskline.json")), network


def read_pixels(path, channels, dtype):
    """Reads raw values as [height, width, channels]. Grey and colour are converted, but never the bit depth."""
    with open(path, "rb") as file:
        start = file.read(26)
    pixels, has_alpha = read_tiff(path) if start[:2] in (b"II", b"MM") else read_photo(path, start)
    if pixels.dtype.name not in ("uint8", "uint16", "int16"):
        pixels = pixels.astype(np.float32)
    if has_alpha and channels in (1, 3):
        clear, opaque = (np.mean(pixels[..., -1] == level) for level in (0, pixels[..., -1].max()))
        if 0 < clear < 1 and clear + opaque >= 0.95:
            raise ValueError(f"{path} is partly transparent. Use `maskline predict`, which leaves those pixels out.")
        pixels = pixels[..., :-1]
    if (pixels.shape[2], channels) == (1, 3):
        pixels = np.repeat(pixels, 3, 2)
    elif (pixels.shape[2], channels) == (3, 1):
        grey = (pixels @ np.float32([0.299, 0.587, 0.114]))[..., None]
        pixels = (grey if pixels.dtype.kind == "f" else grey.round()).astype(pixels.dtype)
    require_kind(pixels, channels, dtype)
    return pixels


def read_photo(path, start):
    with Image.open(path, formats=["PNG", "JPEG", "BMP", "GIF", "WEBP"]) as image:
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise ValueError(f"{path} has several frames. Save each as a file of its own.")
        if image.format == "PNG" and start[24] == 16:  # Pillow would keep only 8 bits of a colour
            pixels = imagecodecs.png_decode(Path(path).read_bytes())
        else:
            pixels = np.asarray(image if image.mode in ("L", "LA", "RGBA") else image.convert("RGB"))
        image.load()
        exif = Image.Exif()
        exif.load(image.info.get("exif", b""))
    pixels, orientation = np.atleast_3d(pixels), exif.get(274)
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels, pixels.shape[2] in (2, 4)


def read_tiff(path):
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        page, pixels = series.keyframe, series.asarray()
        nodata = str(page.tags.valueof(42113, "nan")).replace(",", ".")
        is_plain = (
            len(file.series) == 1
            and series.axes in ("YX", "YXS", "SYX", "CYX")
            and (page.photometric in (1, 2) or (page.photometric, page.compression) == (6, 7))  # grey, RGB or JPEG
            and page.tags.valueof(274, 1) == 1
            and not any(getattr(other, "is_mask", False) for other in file.pages)
            and not np.isclose(pixels, float(nodata), rtol=1e-5, atol=0).any()
        )
    if not is_plain:
        raise ValueError(f"{path} is not one plain image, or has nodata pixels. Use `maskline predict` for it.")
    pixels = np.moveaxis(pixels, 0, 2) if series.axes[0] in "SC" else np.atleast_3d(pixels)
    return pixels, pixels.shape[2] in (2, 4) and bool({1, 2} & set(page.extrasamples))


def require_kind(pixels, channels, dtype):
    if (pixels.shape[2:], pixels.dtype.name) != ((channels,), dtype):
        raise ValueError(f"The model needs {dtype} [height, width, {channels}], not {pixels.dtype} {pixels.shape}.")
    if not np.isfinite(pixels).all():
        raise ValueError("The image has NaN or infinite values. Replace them with a number.")
