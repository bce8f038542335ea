"""Small generated inputs, and the ways in which tests call Maskline."""

import json
import re
import shlex
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from maskline import load_config
from maskline.modules.data.description import ClassInfo, ClassShape, Description
from maskline.modules.data.records import RecordMaker
from maskline.modules.data.survey.check import check

ROOT = Path(__file__).parent.parent
MASKLINE = Path(sys.executable).with_name("maskline")


def command(*arguments, **options):
    return subprocess.run([MASKLINE, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options)


def command_json(*arguments, status=0, **options):
    done = command(*arguments, "--json", **options)
    assert done.returncode == status, done.stderr + done.stdout
    return json.loads(done.stdout)


def package_files(home):
    """Of a checkout, whose package has links, or of an installed copy."""
    paths = (*home.glob("maskline/*.*"), *home.glob("maskline/*/**/*.*"))
    return {path.relative_to(home) for path in paths if "__pycache__" not in path.parts}


def sets(*settings):
    return [word for setting in settings for word in ("--set", setting)]


# Enough for a tiny network to learn `write_learnable`: as a config, and as options.
QUICK_CONFIG = {"model": {"depth": 2, "width": 8}, "train": {"steps": 80, "learning_rate": 0.01}}
QUICK_SETTINGS = [f"{name}.{key}={value}" for name, section in QUICK_CONFIG.items() for key, value in section.items()]
QUICK = sets(*QUICK_SETTINGS)


def save(path, content, **options):
    """Writes text, bytes, a Pillow image or an array, making folders as needed."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif isinstance(content, np.ndarray) and path.suffix.lower() in (".tif", ".tiff"):
        tifffile.imwrite(path, content, **options)
    else:
        (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **options)
    return path


def random_for(key):
    return np.random.default_rng(zlib.crc32(str(key).encode()))


def photo(key, size=(32, 40), channels=3):
    """Noise, so that no two pictures are alike."""
    return random_for(key).integers(0, 256, (*size, channels), np.uint8).squeeze(-1 if channels == 1 else ())


def shapes(key, classes=2, size=(32, 40)):
    """Class indices: a box of each class on a background of 0, in bands so that none hides another."""
    random, mask = random_for(key), np.zeros(size, np.uint8)
    band = (size[0] - 2) // (classes - 1)
    for index in range(1, classes):
        top, left = 1 + band * (index - 1), int(random.integers(2, size[1] // 2))
        mask[top + 1 : top + max(2, band - int(random.integers(0, band // 2 + 1))), left : left + size[1] // 3] = index
    return mask


def in_values(indices, values):
    return np.array(values, np.uint8 if np.max(values) < 256 else np.uint16)[indices]


def with_palette(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette([channel for colour in colours for channel in colour])
    return image


def write_pairs(root, values=(0, 255), count=8, images="images", masks="masks", prefix="part"):
    """Returns the class indices of each pair, by stem."""
    truth = {f"{prefix}{index}": shapes(f"{prefix}{index}", len(values)) for index in range(count)}
    for name, indices in truth.items():
        save(root / images / f"{name}.png", photo((images, name)))
        save(root / masks / f"{name}.png", in_values(indices, values))
    return truth


def write_learnable(root, values=(0, 90, 200), count=40):
    """JPEGs of several sizes whose classes differ in colour, so that a tiny network learns them."""
    for index in range(count):
        size = (40 + 4 * (index % 3), 48 + 8 * (index % 2))
        indices = np.roll(shapes(index, len(values), size), random_for(index).integers(0, 40, 2), (0, 1))
        colours = np.array([(110, 110, 110), (200, 60, 60), (50, 70, 200)])[indices]
        image = (colours + random_for(index).normal(0, 12, colours.shape)).clip(0, 255).astype(np.uint8)
        save(root / "images" / f"part{index}.jpg", image, quality=92)
        save(root / "masks" / f"part{index}.png", in_values(indices, values))
    return root


def described(size=(300, 400), pixels=(9, 1), thin=None, kept=(), **facts):
    """A description with no files behind it. `pixels` are those of each class in an average image, in proportion."""
    names = ["background", "crack", *(f"class_{index}" for index in range(2, len(pixels)))]
    splits = facts.pop("splits", {"train": 300, "validation": 30, "test": 60})
    counts = {
        split: [round(share * count * size[0] * size[1] / sum(pixels)) for share in pixels]
        for split, count in splits.items()
    }
    shape = ClassShape(images=10, thin=thin or 20, thick=50, top_share=0.5, left_share=0.5, kept=kept)
    usual = {
        "digest": "test",
        "channels": 3,
        "dtype": "uint8",
        "shapes": [shape] * len(pixels),
        "ignored_values": [],
        "ignored_pixels": 0,
    }
    return Description(
        classes=[ClassInfo(name=name, value=index) for index, name in enumerate(names)],
        background=0,
        class_pixels=counts,
        splits=splits,
        **dict.fromkeys(("median_size", "smallest_size", "largest_size"), size),
        **usual | facts,
    )


def survey_of(root, *settings):
    return check(load_config(overrides=[{"data.sources": str(root)}, *settings]).data)


def read_back(survey):
    """The class indices that training would see, by the image's stem."""
    survey.require_sound()
    return {Path(sample.pair.image).stem: RecordMaker.of(survey).read(sample)[1] for sample in survey.samples}


def record_of(survey, sample):
    encoder = RecordMaker.of(survey)
    return encoder.record_of(sample, *encoder.read(sample))


def assert_reads(survey, truth):
    found = read_back(survey)
    assert sorted(found) == sorted(truth)
    for name, indices in truth.items():
        np.testing.assert_array_equal(found[name], indices, err_msg=name)


def classes_of(survey):
    return [(item.name, item.value) for item in survey.description.classes]


def offered(survey):
    """The settings that the survey's errors suggest, as a shell would pass them on."""
    return [shlex.split(text)[0] for text in re.findall(r"use --set (.+)", messages(survey))]


def messages(survey, severity="error"):
    return "\n".join(problem.message for problem in survey.problems if problem.severity == severity)
