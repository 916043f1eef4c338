import shutil

import numpy as np
import pytest
from data.samples import noise, read, write_folder
from orders.samples import write_task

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
    assert refuse_leaks(read(tmp_path, train=test, test=test, subset={"test_share": 0.25})) == 0


def test_only_more_than_a_few_shared_images_are_refused():
    pixels, labels = noise(200), np.arange(200) % 2
    first, second = (pixels[:100], labels[:100]), (pixels[100:], labels[100:])
    assert refuse_leaks(gather_data(first, (pixels[97:], labels[97:]))) == 3
    assert refuse_leaks(gather_data(None, first)) == 0
    with pytest.raises(DataError, match="30 of the 130"):
        refuse_leaks(gather_data(first, (pixels[70:], labels[70:])))
    with pytest.raises(DataError, match="test images"):
        refuse_leaks(gather_data(first, second, extra=second))
    with pytest.raises(DataError, match="outside images"):
        refuse_leaks(gather_data(first, second, outside=first))


def test_an_order_does_not_ship_the_test_images(tmp_path):
    task = write_task(tmp_path)
    np.savez(tmp_path / "data.npz", x=noise(12, 8, 10), y=np.arange(12) % 3)
    with pytest.raises(DataError, match="also training images"):
        write_order(task, tmp_path / "job")
    assert not (tmp_path / "job").exists()
