"""A folder of predicted masks, named as `predict` names them, from Maskline or from any other program."""

from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from maskline.modules.data.decoding import codes
from maskline.modules.data.decoding.masks import MaskFile, RawMask
from maskline.modules.data.decoding.rasters import Raster, UnreadableError
from maskline.modules.data.labels.mapping import IGNORE, UNKNOWN, LabelClass, Labels
from maskline.modules.data.sources.tree import Tree, fold
from maskline.modules.data.survey.samples import Sample, Survey
from maskline.modules.errors import InputError
from maskline.modules.evaluation.counts import Predicted
from maskline.modules.inference.batch.stamps import read_stamp
from maskline.modules.wording import counted


class MaskFolder:
    def __init__(self, folder: Path, survey: Survey, samples: list[Sample]) -> None:
        """Finds every sample's mask at once. To pass one over would flatter the model."""
        self._survey, self._data, self._files = survey, survey.require_sound(), _masks_for(samples, folder)

    def __call__(self, sample: Sample, image: Raster) -> Predicted:
        """In the data's class indices."""
        file, (height, width) = self._files[sample.pair.image], image.pixels.shape[:2]
        try:
            mask = MaskFile(str(file)).read(height, width)
        except UnreadableError as error:
            raise InputError(f"{file} {error}.\nPredict this image again.") from error
        if mask.values.shape != (height, width):
            raise InputError(
                f"{file} is {mask.values.shape[1]}x{mask.values.shape[0]}, but {sample.pair.image} is "
                f"{width}x{height}.\nSave each predicted mask at its image's size."
            )
        labels, positions = self._labels_for(file, mask, sample)
        indices = labels.apply(mask)
        if indices.min() == UNKNOWN:
            known = ", ".join(f"{codes.show(item.codes[0])} for {item.name}" for item in labels.classes)
            raise InputError(
                f"{file} has the value {codes.show_some(np.unique(mask.values[indices == UNKNOWN]).tolist())}, "
                f"which is no class of the data.\nSave the predicted masks in these values: {known}."
            )
        # A model can't ignore a pixel: that counts as a class that the data doesn't have.
        return Predicted(np.where(positions == IGNORE, len(self._data.classes), positions).astype(np.uint8)[indices])

    def _labels_for(self, file: Path, mask: RawMask, sample: Sample) -> tuple[Labels, np.ndarray]:
        """How to read it, and the position of each of those classes among the data's."""
        data, source = self._data, sample.pair.source
        if read_stamp(file) is not None:  # `predict` writes the model's values, whatever this source's are
            values = [codes.from_value(item.value) for item in data.classes]
        elif len(data.classes) == 2 and data.classes[data.background].value == 0 and mask.values.max() == 1:
            values = [int(at != data.background) for at in range(2)]  # a mask of true and false
        else:
            own = self._survey.labels[source]
            strict = own if own.others == "foreground" else replace(own, others="error")
            return strict, self._survey.class_list.lookup(source)
        classes = tuple(LabelClass(name, (value,)) for name, value in zip(data.class_names, values, strict=True))
        return Labels(classes, by_index=True), np.arange(IGNORE + 1)


def _masks_for(samples: list[Sample], folder: Path) -> dict[str, Path]:
    """By image. A mask's name is its image's path from some folder on, so the longest such name is the right one."""
    files = sorted(Tree(folder).images_in(""), key=lambda file: file.lower().endswith(".png"))
    by_name = {fold(str(PurePosixPath(file).with_suffix(""))): folder / file for file in files}
    found: dict[str, Path] = {}
    owners: dict[Path, str] = {}
    for image in (sample.pair.image for sample in samples):
        parts = Path(image).absolute().with_suffix("").parts
        names = (fold("/".join(parts[start:])) for start in range(1, len(parts)))
        if file := next((by_name[name] for name in names if name in by_name), None):
            found[image] = file
            if (other := owners.setdefault(file, image)) != image:
                raise InputError(
                    f"{file} could be the mask of {other} or of {image}.\n"
                    "Keep the masks in subfolders that are named as the images' are."
                )
    if missing := [sample.pair.image for sample in samples if sample.pair.image not in found]:
        raise InputError(
            f"{folder} has no mask for {len(missing):,} of {counted(len(samples), 'image')}, such as {missing[0]}.\n"
            f"Give each a PNG of the same name, such as {Path(missing[0]).stem}.png. To compare on fewer, use --split."
        )
    return found
