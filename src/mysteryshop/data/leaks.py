"""Images that are meant to stay secret, but are among those that the provider trains on."""

import hashlib

from mysteryshop.data.dataset import TaskData
from mysteryshop.data.images import Images
from mysteryshop.errors import DataError

_ORDINARY_SHARE = 0.1  # published splits do have a few images in common


def image_digests(images: Images | None) -> list[bytes]:
    return [hashlib.sha256(image.tobytes()).digest() for image in images.pixels.numpy()] if images else []


def refuse_leaks(data: TaskData) -> int:
    """Returns how many test and outside images the provider gets anyway, which is at most a few.

    Pixels are compared, not paths, so that links, copies and other formats count too.
    """
    train, leaked = set(image_digests(data.train)), 0
    for key, images, sent in (
        ("test", data.test, train.union(image_digests(data.extra))),
        ("outside", data.outside, train),
    ):
        secret = set(image_digests(images))
        shared = len(secret & sent)
        if shared > _ORDINARY_SHARE * len(secret) and shared >= min(2, len(secret)):
            raise DataError(
                f"{shared:,} of the {len(secret):,} different {key} images are also training images, so the provider "
                f"would get what the audit relies on. Name other images as '{key}'. To split one source in two, name "
                "it as 'train' and 'test' and set 'subset.test_share'."
            )
        leaked += shared
    return leaked
