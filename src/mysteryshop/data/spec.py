"""The `[data]` table of a task file."""

from collections import Counter
from numbers import Integral
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

MAX_SIDE = 2048  # of a task's images, after resizing


class ImageSettings(BaseModel):
    """What the images are made into, wherever they come from. Whatever is left out is taken from the data."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    size: int | tuple[int, int] | None = None
    channels: Literal[1, 3] | None = None
    classes: tuple[str, ...] | None = Field(default=None, min_length=1)

    @property
    def height_and_width(self) -> tuple[int, int] | None:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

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


class DataSpec(ImageSettings):
    """Where a task's images are. `label` and `image` name columns, and are needed only when the choice is ambiguous."""

    train: str | None = Field(default=None, min_length=1)
    test: str = Field(min_length=1)
    label: str | None = None
    image: str | None = None
    outside: str | None = Field(default=None, min_length=1)
    outside_label: str | None = None
    outside_image: str | None = None
