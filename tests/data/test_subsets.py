"""Taking part of a published set, and part of each image."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from pydantic import ValidationError

from mysteryshop.data.dataset import DataSpec, read_dataset
from mysteryshop.data.images import to_pixels
from mysteryshop.errors import DataError

SIZES = {"a": 4, "b": 1, "c": 4, "d": 8, "e": 4}


@pytest.fixture
def read(tmp_path):
    """Each image's grey level is its place among them all."""
    labels = [name for name, size in SIZES.items() for _ in range(size)]
    np.savez(tmp_path / "all.npz", x=np.arange(len(labels), dtype=np.uint8).repeat(25).reshape(-1, 5, 5), y=labels)
    return lambda **subset: read_dataset(
        DataSpec(train="all.npz", test="all.npz", outside="all.npz", subset=subset), tmp_path
    )


def contents(images):
    levels = images.pixels[:, 0, 0, 0]
    return {name: levels[images.labels == index].tolist() for index, name in enumerate(images.classes)}


def test_large_classes_are_chosen_evenly_split_in_two_and_kept_out_of_the_outside_groups(read):
    data = read(classes=2, least_images=4, test_share=0.25, outside_groups=2)
    assert contents(data.train) == {"a": [0, 1, 2], "d": [9, 10, 11, 12, 13, 14]}
    assert contents(data.test) == {"a": [3], "d": [15, 16]}
    assert contents(data.outside) == {"b": [4], "c": [5, 6, 7, 8]}


def test_another_subset_is_not_taken_from_the_cache(read):
    assert read(least_images=2).classes == ("a", "c", "d", "e")
    assert read(classes=2).classes == ("a", "c")
    assert len(read().test) == 21


@pytest.mark.parametrize(
    ("subset", "message"), [({"classes": 5, "least_images": 2}, "has 4 classes"), ({"outside_groups": 1}, "no image")]
)
def test_a_subset_that_the_data_lacks_is_refused(read, subset, message):
    with pytest.raises(DataError, match=message):
        read(**subset)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"resize": 8}, "needs 'size'"),
        ({"size": 8, "resize": 6}, "even number"),
        ({"size": 8, "resize": 11}, "even number"),
        ({"train": "other", "subset": {"test_share": 0.1}}, "both 'train' and 'test'"),
        ({"subset": {"classes": 2}}, "needs 'train'"),
        ({"subset": {"outside_groups": 2}}, "needs 'outside'"),
    ],
)
def test_keys_that_do_not_fit_together_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        DataSpec(test="images", **keys)


def test_resize_keeps_proportions_and_the_network_sees_the_centre(tmp_path):
    wide = np.random.default_rng(0).integers(256, size=(8, 14, 3), dtype=np.uint8)
    (tmp_path / "cat").mkdir()
    Image.fromarray(wide).save(tmp_path / "cat/1.png")
    read_dataset(DataSpec(test=".", size=4), tmp_path)  # fills the cache with the stretched image
    images = pickle.loads(pickle.dumps(read_dataset(DataSpec(test=".", size=4, resize=8), tmp_path).test))
    assert images.select(slice(1)).shape == (3, 4, 4)
    assert torch.equal(images.pixels[0], torch.from_numpy(wide[:, 3:11]))
    assert torch.equal(to_pixels(images.floats())[0], torch.from_numpy(wide[2:6, 5:9]))
