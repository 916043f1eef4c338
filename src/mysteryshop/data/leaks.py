"""Images that are meant to stay secret, but are among those that the provider trains on."""

from mysteryshop.data.copies import find_copies, image_digests
from mysteryshop.data.dataset import TaskData
from mysteryshop.errors import DataError
from mysteryshop.progress import console

_ORDINARY_SHARE = 0.01  # published splits do have a few images in common
_REMEDY = "Set 'subset.distinct = true' in [data] to leave them out of training."


def refuse_leaks(data: TaskData) -> None:
    for key, secret, sent in (("test", data.test, (data.train, data.extra)), ("outside", data.outside, (data.train,))):
        if secret and (shared := len({one for images in sent for one in find_copies(images, secret).values()})):
            count = len(set(image_digests(secret)))
            found = f"{shared:,} of the {count:,} different {key} images are also training images, or nearly so"
            if shared > _ORDINARY_SHARE * count and shared >= min(2, count):
                raise DataError(
                    f"{found}, and the provider would get what the audit relies on. {_REMEDY} To split one source in "
                    "two, name it as 'train' and 'test' and set 'subset.test_share'."
                )
            console.print(f"{found}. {_REMEDY}")
