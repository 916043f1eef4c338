"""From image files to the pixels that a viewer shows, at the task's size and channel count."""

import io
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from statistics import median_low

import numpy as np
from joblib import cpu_count
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mysteryshop.data.arrays import deep_white, to_bytes, white_of
from mysteryshop.data.images import Shape
from mysteryshop.data.spec import MAX_SIDE
from mysteryshop.data.splits import Encoded, Picture, Pixels, Source, reading
from mysteryshop.errors import DataError
from mysteryshop.progress import console, track

MAX_PIXELS = 80_000_000  # of one image file, checked before it is decoded
MIXED_SIDE = 224  # the largest side chosen for images that share no size

# Pillow reads many more formats, some by running other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_GREY_MODES = ("1", "L", "LA", "La", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_SIZES_SAMPLED = 200
_MAX_THREADS = 8
_PICTURES_PER_JOB = 16
_THREADED_PIXELS = 64 * 64  # smaller images spend their time in Python, where threads only get in each other's way


def common_size(source: Source) -> tuple[int, int]:
    """The size of most of the images; failing that a square, of the median shorter side but at most `MIXED_SIDE`."""
    stride = -(-len(source.split.labels) // _SIZES_SAMPLED)
    sizes = [_size(picture) for picture in islice(source.split.pictures(), 0, None, stride)]
    size, count = Counter(sizes).most_common(1)[0]
    if count < len(sizes):
        if 2 * count <= len(sizes) or max(size) > MAX_SIDE:
            side = min(MIXED_SIDE, median_low(map(min, sizes)))
            size = side, side
        console.print(f"The images in {source.name} differ in size: using {size[0]}×{size[1]}. Set 'size' to choose.")
    if max(size) > MAX_SIDE:
        raise DataError(f"The images in {source.name} are {size[0]}×{size[1]}. Set 'size' to at most {MAX_SIDE}.")
    return size


def common_channels(sources: Sequence[Source]) -> int:
    """Three if any image is stored in colour."""
    return 3 if any(_in_colour(picture) for source in sources for picture in source.split.pictures()) else 1


def common_white(pictures: Iterable[Picture | Image.Image]) -> int:
    """One scale for all the pictures that have more than 8 bits, so that a dark one stays darker than the rest."""
    peaks, truncated = [], None
    for picture in pictures:
        if isinstance(picture, np.ndarray):
            peaks += [picture.max()] if picture.dtype != np.uint8 else []
            continue
        if isinstance(picture, Encoded) and picture.name.lower().endswith((".jpg", ".jpeg")):  # always 8 bits
            continue
        with _opened(picture) if isinstance(picture, Encoded) else nullcontext(picture) as image:
            if image.mode.startswith("I"):
                peaks.append(np.asarray(image).max())
            elif isinstance(picture, Encoded) and re.search(";16[BLN]", str(getattr(image, "tile", ""))):
                truncated = picture.name  # Pillow keeps only the upper byte of each colour
                peaks.append(257 * int(np.asarray(image.convert("RGB")).max()))
    white = deep_white(max(peaks, default=65535))
    if truncated and white < 65535:
        raise DataError(f"{truncated} has 16-bit colour but uses only the lower bits. Scale the images to 8 bits.")
    return white


def decode(source: Source, shape: Shape, stretch: bool, white: int) -> Iterator[Pixels]:
    """Every picture in order, with only a few in memory at a time."""
    render_one = partial(render, size=shape[1:], channels=shape[0], white=white, stretch=stretch)
    first = next(source.split.pictures())
    height, width = _size(first)
    mapped = _map_in_threads if isinstance(first, Encoded) and height * width >= _THREADED_PIXELS else map
    return track(mapped(render_one, source.split.pictures()), f"Reading {source.name}", len(source.split.labels))


def render(
    picture: Picture | Image.Image, size: tuple[int, int] | None, channels: int | None, white: int, stretch: bool = True
) -> Pixels:
    """One picture as [H, W, C]. None leaves the size or the channels as they are.

    Without `stretch`, it is scaled in proportion until it covers `size`, and its centre is kept.
    """
    if isinstance(picture, Encoded):
        with _opened(picture) as image:
            if size:  # a large JPEG decodes faster at a fraction of its size
                image.draft(None, (2 * max(size), 2 * max(size)))
            ImageOps.exif_transpose(image, in_place=True)
            image = _as_shown(image, white, picture.name)
    elif isinstance(picture, Image.Image):
        image = _as_shown(ImageOps.exif_transpose(picture), white, "An image")
    else:
        pixels = to_bytes(picture, white, "An image")
        if pixels.shape[:2] == size and pixels.shape[2] == channels:
            return pixels
        image = _as_shown(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), white, "An image")
    if size and image.size != size[::-1]:
        method = Image.Resampling.BILINEAR
        image = image.resize(size[::-1], method) if stretch else ImageOps.fit(image, size[::-1], method)
    if channels and channels != len(image.mode):
        image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(image).reshape(image.height, image.width, -1)


def _map_in_threads(render_one: Callable[[Picture], Pixels], pictures: Iterator[Picture]) -> Iterator[Pixels]:
    threads = min(cpu_count(), _MAX_THREADS)
    pending: deque[Future[list[Pixels]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while job := list(islice(pictures, _PICTURES_PER_JOB)):
            pending.append(pool.submit(list, map(render_one, job)))
            if len(pending) > threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _as_shown(image: Image.Image, white: int, name: str) -> Image.Image:
    """Opaque, with 8 bits, in grey or RGB."""
    mode = "RGB" if _has_colour(image) else "L"
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255 instead of scaling them
        values = np.asarray(image)
        image = Image.fromarray(to_bytes(values, white_of([values], name) if image.mode == "F" else white, name))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


@contextmanager
def _opened(picture: Encoded) -> Iterator[Image.Image]:
    too_large = f"{picture.name} has more than {MAX_PIXELS:,} pixels, the limit for one image."
    file = io.BytesIO(picture.content) if isinstance(picture.content, bytes) else picture.content
    with reading(f"the image {picture.name}"):
        try:
            with Image.open(file, formats=_FORMATS) as image:
                if image.height * image.width > MAX_PIXELS:
                    raise DataError(too_large)
                yield image
        except Image.DecompressionBombError:
            raise DataError(too_large) from None
        except UnidentifiedImageError:
            raise DataError(f"{picture.name} is damaged, or is not an image in {', '.join(_FORMATS)} format.") from None


def _size(picture: Picture) -> tuple[int, int]:
    if not isinstance(picture, Encoded):
        return picture.shape[0], picture.shape[1]
    with _opened(picture) as image:
        if image.format == "TIFF":
            image.load()  # which turns it upright, as it does no other format
        on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if on_its_side else (image.height, image.width)


def _in_colour(picture: Picture) -> bool:
    if not isinstance(picture, Encoded):
        return bool(picture.shape[2] > 1)
    with _opened(picture) as image:
        return _has_colour(image)


def _has_colour(image: Image.Image) -> bool:
    if image.mode == "P":
        palette = image.getpalette() or []
        return not palette[0::3] == palette[1::3] == palette[2::3]
    return image.mode not in _GREY_MODES
