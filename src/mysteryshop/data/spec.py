"""The `[data]` table of a task file."""

from collections import Counter
from numbers import Integral
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationInfo, field_validator, model_validator

from mysteryshop.records import Record

MAX_SIDE = 2048  # of a task's images, after resizing


class ImageSettings(BaseModel):
    """What the images are made into, wherever they come from. Whatever is left out is taken from the data."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    size: int | tuple[int, int] | None = None
    resize: int | None = Field(default=None, ge=1, le=MAX_SIDE)
    channels: Literal[1, 3] | None = None
    classes: tuple[str, ...] | None = Field(default=None, min_length=1)

    @property
    def height_and_width(self) -> tuple[int, int] | None:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    @property
    def margin(self) -> int:
        """What `resize` leaves around `size`, on every side."""
        return (self.resize - min(self.height_and_width)) // 2 if self.resize and self.height_and_width else 0

    @field_validator("resize")
    @classmethod
    def _check_resize(cls, resize: int | None, info: ValidationInfo) -> int | None:
        if resize is None or "size" not in info.data:  # a wrong size has its own error
            return resize
        if (size := info.data["size"]) is None:
            raise ValueError("it needs 'size', the crop that the network sees")
        spare = resize - (size if isinstance(size, int) else min(size))
        if spare < 0 or spare % 2:
            raise ValueError("it must equal the shorter side of 'size', or exceed it by an even number")
        return resize

    @field_validator("size", mode="before")
    @classmethod
    def _check_size(cls, size: object) -> object:
        # Checked here because a failed union reports one error for each of its branches.
        sides = size if isinstance(size, list | tuple) and len(size) == 2 else [size]
        if size is None or all(isinstance(side, Integral) and 1 <= int(side) <= MAX_SIDE for side in sides):
            return size
        raise ValueError(f"give a side or [height, width], in whole pixels from 1 to {MAX_SIDE}")

    @field_validator("classes")
    @classmethod
    def _check_classes(cls, classes: tuple[str, ...] | None) -> tuple[str, ...] | None:
        for name, count in Counter(classes or ()).items():
            if count > 1:
                raise ValueError(f"'{name}' is listed {count} times")
        return classes


class Subset(Record):
    """The part of a larger published set that the task uses."""

    classes: int | None = Field(default=None, ge=2)
    least_images: PositiveInt = 1
    test_share: float | None = Field(default=None, gt=0, le=0.5)
    outside_groups: PositiveInt | None = None
    distinct: bool = False  # leave out the training images that are copies of test or outside images


class DataSpec(ImageSettings):
    """Where a task's images are. `label` and `image` name columns, and are needed only when the choice is ambiguous."""

    train: str | None = Field(default=None, min_length=1)
    test: str = Field(min_length=1)
    label: str | None = None
    image: str | None = None
    outside: str | None = Field(default=None, min_length=1)
    outside_label: str | None = None
    outside_image: str | None = None
    extra: str | None = Field(default=None, min_length=1)
    subset: Subset = Subset()

    @model_validator(mode="after")
    def _check_subset(self) -> Self:
        subset = self.subset
        if subset.test_share and self.test != self.train:
            raise ValueError("'subset.test_share' splits one source in two: name it as both 'train' and 'test'.")
        if (subset.classes or subset.least_images > 1) and not self.train:
            raise ValueError("'subset' chooses classes by their training images, so it needs 'train'.")
        if subset.outside_groups and not self.outside:
            raise ValueError("'subset.outside_groups' needs 'outside'.")
        return self
