"""The same picture in two sets. Pixels are compared, not paths, so that links and other formats count too."""

import hashlib

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mysteryshop.data.cache import Decoding, cached_images, cached_json
from mysteryshop.data.images import Images
from mysteryshop.errors import DataError

_SIDE = 4  # of the thumbnails that propose pairs: lossy formats keep the means of large blocks
_MOST_CHANGE = 12  # grey levels, as a root mean square
_NEIGHBOURS = 4
_LEAD = 3  # times as far as a copy is the next image. Distance alone would take plain, similar images for copies


def image_digests(images: Images) -> list[bytes]:
    return [hashlib.sha256(image.tobytes()).digest() for image in images.pixels.numpy()]


def find_copies(sent: Images | None, secret: Images | None) -> dict[int, bytes]:
    """The places in `sent` of images of `secret`, exact or saved again with loss, each with the original's digest."""
    if not sent or not secret:
        return {}
    from scipy.spatial import KDTree  # slow to import

    digests = image_digests(sent)
    hidden = dict(zip(image_digests(secret), secret.pixels.numpy(), strict=True))
    others = {key: image for key, image in zip(digests, sent.pixels.numpy(), strict=True) if key not in hidden}
    originals, keys = {key: key for key in hidden}, list(others)
    if len(others) >= _NEIGHBOURS:
        tree = KDTree([_thumbnail(image) for image in others.values()])
        for key, image in hidden.items():
            if tree.query(thumbnail := _thumbnail(image), distance_upper_bound=_SIDE * _MOST_CHANGE / 2)[1] < tree.n:
                near, grey = map(keys.__getitem__, np.ravel(tree.query(thumbnail, _NEIGHBOURS)[1])), _grey(image)
                best, second, *_ = sorted((np.mean((_grey(others[one]) - grey) ** 2) ** 0.5, one) for one in near)
                if best[0] < min(_MOST_CHANGE, second[0] / _LEAD):
                    originals[best[1]] = key
    return {place: originals[key] for place, key in enumerate(digests) if key in originals}


def without_copies(sent: Images, *secret: Images | None) -> Images:
    key = ["copies", sent.digest, [images and images.digest for images in secret]]
    places = cached_json(key, lambda: [place for images in secret for place in find_copies(sent, images)])
    if not places:
        return sent
    kept, pixels = np.delete(np.arange(len(sent)), places), sent.pixels.numpy()
    if len(kept) < len(sent) / 4:
        raise DataError(
            f"{len(sent) - len(kept):,} of the {len(sent):,} training images are also test or outside images. Name "
            "others as those. To split one source in two, name it as 'train' and 'test' and set 'subset.test_share'."
        )
    pictures, labels = (pixels[place] for place in kept), sent.labels.numpy()[kept]
    return cached_images([key, places], lambda: Decoding(pictures, labels, sent.classes, pixels.shape[1:], sent.margin))


def _grey(image: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.asarray(Image.fromarray(image if image.shape[2] > 1 else image[..., 0]).convert("F"))


def _thumbnail(image: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.asarray(Image.fromarray(_grey(image)).resize((_SIDE, _SIDE), Image.Resampling.BOX)).ravel()
