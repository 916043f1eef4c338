import numpy as np
import pytest
from data.samples import noise, read, write_folder

from mysteryshop.errors import DataError

LABELS = np.array([0, 2, 1, 2])


def read_arrays(folder, x=None, y=LABELS, **keys):
    np.savez(folder / "a.npz", x=noise() if x is None else x, y=y)
    return read(folder, "a.npz", **keys).test


@pytest.mark.parametrize("names", [("x_{}", "y_{}"), ("X_{}", "Y_{}"), ("{}_images", "{}_labels")])
def test_one_file_serves_both_splits(tmp_path, names):
    splits = {"train": (noise(), LABELS), "test": (noise(2, seed=1), [0, 1])}
    arrays = {
        name.format(split): array for split, pair in splits.items() for name, array in zip(names, pair, strict=True)
    }
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    data = read(tmp_path, "a.npz", train="a.npz")
    assert data.classes == ("0", "1", "2")
    np.testing.assert_array_equal(data.train.pixels, noise())
    np.testing.assert_array_equal(data.test.pixels, noise(2, seed=1))


def test_training_images_never_stand_in_for_test_images(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=noise(), y_train=LABELS)
    with pytest.raises(DataError, match="no split to serve as 'test'"):
        read(tmp_path, "a.npz")


def test_keys_choose_arrays_with_other_names(tmp_path):
    np.savez(tmp_path / "a.npz", scans=noise(), y=LABELS, site=[7, 7, 9, 9], classes=["p", "q", "r"])
    with pytest.raises(DataError, match=r"set 'image'.*scans"):
        read(tmp_path, "a.npz")
    data = read(tmp_path, "a.npz", image="scans", outside="a.npz", outside_image="scans", outside_label="site")
    assert data.classes == ("p", "q", "r")
    assert (data.outside.classes, data.outside.labels.tolist()) == (("7", "9"), [0, 0, 1, 1])


@pytest.mark.parametrize("y", [LABELS[:, None], np.eye(3)[LABELS], LABELS.astype(float), np.array(list("acbc"))])
def test_forms_of_label(tmp_path, y):
    assert read_arrays(tmp_path, y=y).labels.tolist() == LABELS.tolist()


def test_classes_name_bare_labels(tmp_path):
    assert read_arrays(tmp_path, classes=["z", "y", "x"]).labels.tolist() == [0, 2, 1, 2]
    assert read_arrays(tmp_path, classes=["2", "1", "0"]).labels.tolist() == [2, 0, 1, 0]
    with pytest.raises(DataError, match="label 2, but the task has 2 classes"):
        read_arrays(tmp_path, classes=["z", "y"])


def test_a_dark_image_shares_the_scale_of_the_others(tmp_path):
    pixels = noise()
    pixels[0] = 1
    np.testing.assert_array_equal(read_arrays(tmp_path, pixels.astype(np.float32)).pixels, pixels)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (noise() / 127.5 - 1, LABELS, "normalisation"),
        (noise() / 16, LABELS, r"neither in \[0, 1\] nor 0–255"),
        (noise() * 4.0, LABELS, r"neither in \[0, 1\] nor 0–255"),
        (np.where(noise() > 250, np.nan, 0.5), LABELS, "nan"),
        (noise().reshape(4, -1), LABELS, r"shape \[90\]"),
        (noise(height=3), LABELS, "first or last"),
        (noise().astype(object), LABELS, "pickled"),
        (noise(), LABELS.astype(object), "pickled"),
        (noise(), LABELS[:3], "4 images but 3 labels"),
        (noise(), LABELS / 2, "image 2 has the label 0.5"),
        (noise(), LABELS * 10**9, "image 1 has the label 2000000000"),
        (noise(), np.ones((4, 3)), "one-hot"),
        (noise(0), LABELS[:0], "no images"),
    ],
)
def test_doubtful_arrays_are_refused(tmp_path, x, y, message):
    with pytest.raises(DataError, match=rf"a\.npz.*{message}"):
        read_arrays(tmp_path, x, y)


@pytest.mark.parametrize(("channels", "outside", "shown"), [(1, [255, 0, 0], [76]), (3, [90], [90, 90, 90])])
def test_outside_images_take_the_tasks_shape(tmp_path, channels, outside, shown):
    np.savez(tmp_path / "a.npz", x=noise(channels=channels), y=LABELS)
    write_folder(tmp_path / "other", np.full((2, 9, 9, len(outside)), outside, np.uint8), ["ants", "bees"])
    images = read(tmp_path, "a.npz", outside="other").outside
    assert images.classes == ("ants", "bees")
    np.testing.assert_array_equal(images.pixels, np.full((2, 6, 5, channels), shown))


def test_binarised_bytes_are_black_and_white(tmp_path):
    assert (read_arrays(tmp_path, noise() // 128).pixels.numpy() == noise() // 128 * 255).all()
