import numpy as np
import pytest
import torch
from data.samples import names_of, noise, write_folder
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from mysteryshop.data.dataset import as_images, gather_data
from mysteryshop.errors import DataError

LABELS = [1, 0, 2, 1]
FLOATS = torch.from_numpy(noise()).permute(0, 3, 1, 2) / 255


class Pictures(Dataset):
    classes = ("x", "y", "z")

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Image.fromarray(noise()[index]), LABELS[index]


class Shuffled(IterableDataset):
    def __init__(self):
        self.random = np.random.default_rng(0)

    def __iter__(self):
        return ((np.full((5, 5), label, np.uint8), label) for label in self.random.permutation(9))


@pytest.mark.parametrize(
    "source",
    [
        (noise(), LABELS),
        (FLOATS.clone().requires_grad_(), torch.tensor(LABELS)),
        (list(map(Image.fromarray, noise())), LABELS),
        TensorDataset(FLOATS, torch.tensor(LABELS)),
        TensorDataset(FLOATS * 255, torch.eye(3)[LABELS]),
        list(zip(noise(), LABELS, strict=True)),
        Pictures(),
    ],
)
def test_what_a_notebook_holds(source):
    images = as_images(source)
    assert images.labels.tolist() == LABELS
    np.testing.assert_array_equal(images.pixels, noise())


def test_a_subset_keeps_its_class_names():
    assert names_of(as_images(Subset(Pictures(), [2, 0]))) == ["z", "y"]


def test_a_data_set_that_shuffles_keeps_images_with_their_labels():
    images = as_images(Shuffled())
    assert images.pixels[:, 0, 0, 0].tolist() == images.labels.tolist()


def test_images_are_converted_only_on_request():
    images = as_images(Pictures())
    assert as_images(images) is images
    reordered = as_images(images, classes=["z", "y", "x"])
    assert reordered.pixels is images.pixels
    assert reordered.labels.tolist() == [1, 2, 0, 1]
    assert as_images(images, size=(8, 7), channels=1).shape == (1, 8, 7)


def test_splits_of_different_kinds_are_gathered(tmp_path):
    write_folder(tmp_path / "test", noise(1, 9, 9), "z")
    data = gather_data(Pictures(), tmp_path / "test", outside=(noise(2, 8, 8, 1), [7, 9]))
    assert (data.classes, data.test.labels.tolist(), data.outside.classes) == (("x", "y", "z"), [2], ("7", "9"))
    assert data.train.shape == data.test.shape == data.outside.shape == (3, 6, 5)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (TensorDataset(FLOATS * 2 - 1, torch.tensor(LABELS)), {}, "normalisation"),
        ([(FLOATS[0], 0)] * 99 + [(FLOATS[0] * 255, 0)], {}, "image 99"),
        (TensorDataset(FLOATS), {}, "must be a pair"),
        (FLOATS, {}, "Cannot read a Tensor"),
        (DataLoader(Pictures()), {}, "DataLoader's dataset"),
        (Pictures(), {"size": 0}, "'size'"),
        (Pictures(), {"channels": 2}, "'channels'"),
        (Pictures(), {"classes": ["x", "x"]}, "'x' is listed 2 times"),
    ],
)
def test_mistakes_are_explained(source, options, message):
    with pytest.raises(DataError, match=message):
        as_images(source, **options)
