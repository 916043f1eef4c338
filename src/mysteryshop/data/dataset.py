"""A task's images: every split at one size, with one class list, decoded once."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path

import torch
from pydantic import ValidationError

from mysteryshop.data.cache import Decoding, cached_images, cached_json
from mysteryshop.data.classes import ClassList, groups_in, shared_classes
from mysteryshop.data.images import Images, Shape, with_margin
from mysteryshop.data.objects import object_source
from mysteryshop.data.sources import find_source
from mysteryshop.data.spec import DataSpec, ImageSettings
from mysteryshop.data.splits import Request, Role, Source
from mysteryshop.data.subsets import narrow_classes, narrow_groups
from mysteryshop.errors import DataError

__all__ = ["DataSpec", "TaskData", "as_images", "gather_data", "read_dataset"]

Size = int | Sequence[int]


@dataclass(frozen=True)
class TaskData:
    """`train`, `test` and `extra` share their classes; those of `outside` are its groups. All have one shape."""

    train: Images | None
    test: Images
    outside: Images | None = None
    extra: Images | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        return self.test.classes

    @property
    def shape(self) -> Shape:
        return self.test.shape


def read_dataset(spec: DataSpec, folder: Path) -> TaskData:
    """The images that a task file in `folder` names, mapped from the cache."""

    def find(written: str, role: Role) -> Source:
        columns = (spec.outside_label, spec.outside_image) if role == "outside" else (spec.label, spec.image)
        return find_source(written, folder, Request(role, *columns))

    train = find(spec.train, "train") if spec.train else None
    test = train if train and spec.subset.test_share else find(spec.test, "test")
    outside = find(spec.outside, "outside") if spec.outside else None
    if train:
        train, test = narrow_classes(train, test, spec.subset)
    if outside and spec.subset.outside_groups:
        outside = narrow_groups(outside, train or test, spec.subset.outside_groups)
    data = assemble(train, test, outside, spec, find(spec.extra, "train") if spec.extra else None)
    if not (spec.subset.distinct and data.train):
        return data
    from mysteryshop.data.copies import without_copies

    extra = data.extra and without_copies(data.extra, data.test)
    return replace(data, train=without_copies(data.train, data.test, data.outside), extra=extra)


def gather_data(
    train: object,
    test: object,
    outside: object = None,
    classes: Sequence[str] | None = None,
    size: Size | None = None,
    channels: int | None = None,
    *,
    resize: int | None = None,
    extra: object = None,
) -> TaskData:
    """A task's data from anything that `as_images` takes. `train` may be None."""
    settings = _settings(classes, size, channels, resize)

    def find(data: object, role: Role) -> Source:
        return object_source(data, Request(role), None if resize else settings.height_and_width)

    return assemble(
        None if train is None else find(train, "train"),
        find(test, "test"),
        None if outside is None else find(outside, "outside"),
        settings,
        None if extra is None else find(extra, "train"),
    )


def as_images(
    source: object, classes: Sequence[str] | None = None, size: Size | None = None, channels: int | None = None
) -> Images:
    """`Images`, a path, a torch or Hugging Face `Dataset`, or a pair (images, labels), as `Images`."""
    settings = _settings(classes, size, channels)
    if isinstance(source, Images) and settings == ImageSettings():
        return source
    return assemble(None, object_source(source, Request("any"), settings.height_and_width), None, settings).test


def _settings(
    classes: Sequence[str] | None, size: Size | None, channels: int | None, resize: int | None = None
) -> ImageSettings:
    try:
        return ImageSettings.model_validate({"classes": classes, "size": size, "channels": channels, "resize": resize})
    except ValidationError as error:
        problem = error.errors()[0]
        raise DataError(f"'{problem['loc'][0]}': {problem['msg']}.") from None


def assemble(
    train: Source | None, test: Source, outside: Source | None, settings: ImageSettings, extra: Source | None = None
) -> TaskData:
    sources = [test] if train is None else [train, test]
    stamps = [source.stamp for source in sources]
    key = [stamps, settings.classes, settings.height_and_width, settings.channels]
    find = partial(_shared_form, sources, settings)
    names, numbers_are_names, (channels, height, width), white = cached_json(key, find) if all(stamps) else find()
    classes, shape = ClassList(tuple(names), numbers_are_names), (channels, height, width)
    # The extra images had no say in the classes. Their bare labels are indices unless those are called by numbers.
    extra_classes = ClassList(classes.names, numbers_are_names and all(map(str.isdigit, names)))
    return TaskData(
        None if train is None else _images(train, classes, shape, settings, white),
        _images(test, classes, shape, settings, white),
        None if outside is None else _images(outside, None, shape, settings),
        None if extra is None else _images(extra, extra_classes, shape, settings),
    )


def _shared_form(sources: Sequence[Source], settings: ImageSettings) -> tuple[tuple[str, ...], bool, Shape, int]:
    """The class list, the shape and the value of white that the splits will share."""
    from mysteryshop.data.decoding import common_channels, common_size, common_white

    classes = shared_classes([source.split.labels for source in sources], settings.classes)
    for source in sources:
        classes.index(source.split.labels)  # a wrong label in the last split is reported before the first is decoded
    height, width = settings.height_and_width or common_size(sources[0])
    shape = settings.channels or common_channels(sources), height, width
    white = common_white(picture for source in sources for picture in source.split.pictures())
    return classes.names, classes.numbers_are_names, shape, white


def _images(source: Source, classes: ClassList | None, shape: Shape, settings: ImageSettings, white: int = 0) -> Images:
    """Without `classes` or `white`, the source's own are used."""
    stored, stretch = with_margin(shape, settings.margin), not settings.resize
    layout = (*stored[1:], stored[0])

    def decoding() -> Decoding:
        from mysteryshop.data.decoding import common_white, decode

        chosen = classes or groups_in(source.split.labels)
        pictures = decode(source, stored, stretch, white or common_white(source.split.pictures()))
        return Decoding(pictures, chosen.index(source.split.labels), chosen.names, layout, settings.margin)

    if source.stamp:
        return cached_images([source.stamp, classes and astuple(classes), shape, settings.resize, white], decoding)
    decoded, pixels = decoding(), source.split.pixels
    if pixels is None or pixels.shape[1:] != layout:
        pixels = torch.empty((len(decoded.labels), *layout), dtype=torch.uint8)
        rows = pixels.numpy()
        for index, picture in enumerate(decoded.pictures):
            rows[index] = picture
    return Images(pixels, torch.from_numpy(decoded.labels), decoded.classes, settings.margin)
