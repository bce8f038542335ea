"""The `data` section: where the data is, and anything about it that shouldn't be inferred."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from maskline.modules.config.values import Length, Pattern, Section, as_list

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
GOOD_LAYOUT = "good-parts"
UNLABELLED: Literal["unlabelled"] = "unlabelled"  # the layout and the split of such images
Pages = Literal["depth", "time", "channels"]

# Grey values, colours (#rrggbb or r,g,b) or the names that a data set gives its classes.
Labels = Annotated[tuple[str, ...], BeforeValidator(as_list)]


class LayoutSettings(Section):
    """How to find pairs. Given under `data`, or for one source."""

    layout: str | None = Field(None, description="The layout's name; detected by default.")
    images: str | None = Field(None, description="The images' folder inside the source; may hold `*`.")
    masks: str | None = Field(None, description="The masks' folder, or the annotation or manifest file.")
    image_pattern: Pattern | None = Field(None, description="Pairs an image by its name's first group.")
    mask_pattern: Pattern | None = Field(None, description="Pairs a mask by its name's first group.")
    group_pattern: Pattern | None = Field(None, description="Its first group names an image's scene.")
    exclude: Labels | None = Field(
        None, description="Files or folders in the source that are no part of the data; may hold `*`."
    )
    match_by: Literal["file_name", "image_path"] | None = Field(
        None, description="What finds a LabelMe file's image, where its own name and its `imagePath` disagree."
    )
    class_table: str | None = Field(None, description="The file that names the classes, where several could.")
    class_field: str | None = Field(
        None, description="The property or column that gives a shape's class, or `none` for one class."
    )
    annotator: str | None = Field(None, description="Whose Label Studio annotations count, or `latest`.")
    run_order: Literal["columns", "rows"] | None = Field(None, description="How a run-length CSV counts pixels.")
    other_shapes: Literal["skip", "drop"] | None = Field(
        None, description="For lines and points, which enclose nothing: skip their images, or drop only them."
    )
    missing_masks: Literal["error", "empty", "skip"] | None = Field(
        None, description="What an image with no mask is; by default, what the layout says."
    )


class Source(LayoutSettings):
    path: str = Field(min_length=1, description="A folder, manifest, archive, URL, bucket or catalog name.")
    name: str | None = Field(None, description="Its name in slices; by default the end of its path.")
    weight: float | None = Field(None, gt=0, description="Its share of training batches, as a ratio.")
    split: Split | None = Field(None, description="Puts the whole source in one split.")
    sha256: str | None = Field(None, pattern=r"^[0-9a-fA-F]{64}$", description="An archive's checksum.")

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"path": os.fspath(given)} if isinstance(given, str | os.PathLike) else given


class DeclaredClass(Section):
    name: str = Field(min_length=1)
    value: Labels = ()


class DataConfig(LayoutSettings):
    sources: Annotated[tuple[Source, ...], BeforeValidator(as_list)] = Field(
        (), description="The labelled data. With none, and no good parts, `run` uses the demo."
    )
    good: Annotated[tuple[Source, ...], BeforeValidator(as_list)] = Field(
        (), description="Folders of images that hold no defect. They need no masks."
    )
    unlabelled: Annotated[tuple[Source, ...], BeforeValidator(as_list)] = Field(
        (), description="Folders of images with no labels. With `model.max_latency`, they teach the quick model."
    )
    classes: tuple[DeclaredClass, ...] = Field(
        (), description="Names in order of value, or a mapping from each name to its values."
    )
    background: str | None = Field(None, description="The background's name, value or colour.")
    ignore_value: Labels | None = Field(None, description="Values that count nowhere, or `none`.")
    binary: bool | None = Field(None, description="Whether all that isn't background is one class.")
    objects: bool | None = Field(
        None, description="Whether each object is kept apart. By default only if the masks number their objects."
    )
    palette: Literal["indices", "colours"] | None = Field(None, description="How palette masks are read.")
    blended_edges: Literal["error", "nearest", "ignore"] = Field(
        "error", description="What becomes of pixels blended from several classes."
    )
    other_values: Literal["background", "ignore"] | None = Field(
        None, description="What becomes of mask values that belong to no class; by default they are an error."
    )
    pages: Pages | None = Field(None, description="What the pages of a TIFF are, where the file doesn't say.")
    empty_slices: Literal["background", "unlabelled"] | None = Field(
        None, description="What a slice is whose mask has nothing drawn; by default, Maskline asks if it is unclear."
    )
    neighbours: int | None = Field(
        None, ge=0, le=4, description="How many slices on each side a model sees: those 1, 2, 4 and 8 slices away."
    )
    pixel_size: Length | None = Field(None, description="A pixel's side, such as `0.05mm`, for measuring regions.")
    on_error: Literal["stop", "skip"] = Field("stop", description="Whether a bad pair stops a run.")
    splits: dict[str, Split] = Field({}, description="Maps the data's own split or folder names to ours.")
    resplit: bool = Field(False, description="Disregards the splits that the data gives.")
    near_duplicates: Literal["group", "separate"] = Field(
        "group", description="Whether pictures that are nearly the same stay in one split."
    )
    test_share: float = Field(0.2, gt=0, lt=1, description="The share of the pairs that go to `test`.")
    validation_share: float = Field(0.1, gt=0, lt=1, description="The share that go to `validation`.")
    hold_out: Labels = Field((), description="Names of pairs that always go to `test`.")
    checked: Labels = Field((), description="Names of pairs whose suggested masks you have found right as they are.")
    leave_out: Labels = Field((), description="Names of pairs that are not trained on. Those in `test` stay there.")

    @field_validator("classes", mode="before")
    @classmethod
    def _from_names_or_mapping(cls, given: Any) -> Any:
        if isinstance(given, dict):
            if given and all(str(key).isdigit() and isinstance(v, str) for key, v in given.items()):
                given = _by_name(given)
            if unset := [name for name, value in given.items() if value is None]:
                raise ValueError(f"should give {unset[0]} a value (a colour needs quotes: '#ff0000')")
            return [{"name": name, "value": value} for name, value in given.items()]
        if isinstance(given, str):
            given = [name.strip() for name in given.split(",")]
        return [{"name": item} if isinstance(item, str | int) else item for item in as_list(given)]

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: tuple[DeclaredClass, ...]) -> tuple[DeclaredClass, ...]:
        if len({item.name for item in classes}) < len(classes) or len(classes) == 1:
            raise ValueError("should name two or more different classes, the background among them")
        if len({bool(item.value) for item in classes}) > 1:
            raise ValueError("should give values for all classes or for none")
        return classes

    @model_validator(mode="after")
    def _leaves_training_data(self) -> "DataConfig":
        if self.test_share + self.validation_share >= 1:
            raise ValueError("should have test_share and validation_share add up to less than 1")
        return self

    @property
    def all_sources(self) -> tuple[Source, ...]:
        """The labelled sources, and then those of good parts."""
        return (*self.sources, *(source.model_copy(update={"layout": GOOD_LAYOUT}) for source in self.good))

    @property
    def sources_to_read(self) -> tuple[Source, ...]:
        return (*self.all_sources, *(source.model_copy(update={"layout": UNLABELLED}) for source in self.unlabelled))

    @property
    def record_splits(self) -> tuple[str, ...]:
        return (*SPLITS, UNLABELLED) if self.unlabelled else SPLITS

    def settings_for(self, source: Source) -> Source:
        """Gives the source, with what it leaves open taken from this section. Good parts have no masks to find."""
        keys = ["group_pattern"] if source.layout in (GOOD_LAYOUT, UNLABELLED) else LayoutSettings.model_fields
        shared = {key: getattr(self, key) for key in keys}
        return source.model_copy(update={k: v for k, v in shared.items() if getattr(source, k) is None})


def _by_name(names_by_value: dict[Any, str]) -> dict[str, Any]:
    """Turns {0: background, 1: crack} round, unless the names are numbers too."""
    if all(name.isdigit() for name in names_by_value.values()):
        return names_by_value
    values: dict[str, list[Any]] = {}
    for value, name in names_by_value.items():
        values.setdefault(name, []).append(value)
    return values
