import io
import shutil

import numpy as np
import pytest
from data.samples import encode, noise, read, write_folder
from orders.samples import write_task
from PIL import Image

from mysteryshop.data.copies import find_copies
from mysteryshop.data.dataset import gather_data
from mysteryshop.data.leaks import refuse_leaks
from mysteryshop.errors import DataError
from mysteryshop.orders.order import write_order


@pytest.mark.parametrize("test", ["photos", "link", "copy", "copy.npz"])
def test_test_images_that_are_the_training_images_are_refused_however_they_are_named(tmp_path, test):
    write_folder(tmp_path / "photos", noise(8), "aaaabbbb")
    (tmp_path / "link").symlink_to(tmp_path / "photos")
    shutil.copytree(tmp_path / "photos", tmp_path / "copy")
    np.savez(tmp_path / "copy.npz", x=noise(8), y=[0] * 4 + [1] * 4)
    data = read(tmp_path, train="photos", test=test)  # a stored pool's task still opens
    with pytest.raises(DataError, match=r"8 of the 8 different test images.*subset\.test_share"):
        refuse_leaks(data)
    refuse_leaks(read(tmp_path, train=test, test=test, subset={"test_share": 0.25}))
    with pytest.raises(DataError, match="8 of the 8 training images"):
        read(tmp_path, train="photos", test=test, subset={"distinct": True})


def test_only_more_than_a_few_shared_images_are_refused(capsys):
    pixels, labels = noise(200), np.arange(200) % 2
    first, second = (pixels[:100], labels[:100]), (pixels[100:], labels[100:])
    refuse_leaks(gather_data(first, (pixels[99:], labels[99:])))
    assert "1 of the 101" in capsys.readouterr().err
    refuse_leaks(gather_data(None, first))
    with pytest.raises(DataError, match="3 of the 103"):
        refuse_leaks(gather_data(first, (pixels[97:], labels[97:])))
    with pytest.raises(DataError, match="test images"):
        refuse_leaks(gather_data(first, second, extra=second))
    with pytest.raises(DataError, match="outside images"):
        refuse_leaks(gather_data(first, second, outside=first))


@pytest.mark.parametrize("saved", [{"format": "JPEG", "quality": 50}, {"format": "WEBP"}], ids=["JPEG", "WebP"])
def test_copies_saved_with_loss_are_refused_or_left_out_of_training(saved, tmp_path):
    pixels = np.stack([Image.fromarray(small).resize((32, 32)) for small in noise(80, 4, 4)])
    again = [Image.open(io.BytesIO(encode(image, **saved))) for image in pixels[:3]]
    train, labels = np.stack([*pixels[39:], *again, again[0], pixels[1]]), np.arange(46) % 2
    np.savez(tmp_path / "all.npz", x_train=train, y_train=labels, x_test=pixels[:40], y_test=labels[:40])
    with pytest.raises(DataError, match=r"4 of the 40 different test images.*subset\.distinct"):
        refuse_leaks(read(tmp_path, train="all.npz", test="all.npz"))
    data = read(tmp_path, train="all.npz", test="all.npz", subset={"distinct": True})
    assert np.array_equal(data.train.pixels, pixels[40:])
    assert np.array_equal(data.train.labels, labels[1:41])
    assert np.array_equal(data.test.pixels, pixels[:40])


def test_images_that_are_merely_alike_are_no_copies():
    labels = np.arange(80) % 10
    pixels = noise(10, 16, 16)[labels] // 2 + noise(80, 16, 16, seed=1) // 64
    data = gather_data((pixels[:20], labels[:20]), (pixels[20:], labels[20:]))
    assert not find_copies(data.train, data.test)


def test_an_order_does_not_ship_the_test_images(tmp_path):
    task = write_task(tmp_path)
    np.savez(tmp_path / "data.npz", x=noise(12, 8, 10), y=np.arange(12) % 3)
    with pytest.raises(DataError, match="also training images"):
        write_order(task, tmp_path / "job")
    assert not (tmp_path / "job").exists()
