import io
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from data.samples import encode, names_of, noise, read, write, write_folder
from PIL import Image

from mysteryshop.errors import DataError


def palette(colour, **info):
    image = Image.new("P", (8, 8), 1)
    image.putpalette([9, 9, 9, *colour])
    image.info.update(info)
    return image


@pytest.mark.parametrize(
    ("name", "image", "shown"),
    [
        ("grey.png", Image.new("L", (8, 8), 70), (70, 70, 70)),
        ("bits.png", Image.new("1", (8, 8), 1), (255, 255, 255)),
        ("palette.png", palette((200, 30, 60)), (200, 30, 60)),
        ("palette.gif", palette((200, 30, 60)), (200, 30, 60)),
        ("clear-palette.png", palette((200, 30, 60), transparency=1), (255, 255, 255)),
        ("opaque.png", Image.new("RGBA", (8, 8), (200, 30, 60, 255)), (200, 30, 60)),
        ("half.png", Image.new("RGBA", (8, 8), (0, 0, 255, 128)), (127, 127, 255)),
        ("clear-grey.png", Image.new("LA", (8, 8), (0, 0)), (255, 255, 255)),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), (0, 255, 255)),
        ("cmyk.tif", Image.new("CMYK", (8, 8), (0, 255, 0, 0)), (255, 0, 255)),
        ("deep.png", Image.new("I;16", (8, 8), 100 * 257), (100, 100, 100)),
        ("deep.tiff", Image.new("I;16B", (8, 8), 100 * 257), (100, 100, 100)),
        ("deep.pgm", Image.new("I;16", (8, 8), 100 * 257), (100, 100, 100)),
        ("float.tif", Image.new("F", (8, 8), 0.4), (102, 102, 102)),
        ("photo.avif", Image.new("L", (8, 8), 255), (255, 255, 255)),
        ("CAMERA.JPG", Image.new("RGB", (200, 150), (200, 30, 60)), (200, 30, 60)),
    ],
)
def test_each_kind_of_file_gives_what_a_viewer_shows(tmp_path, name, image, shown):
    (tmp_path / "test/a").mkdir(parents=True)
    image.save(tmp_path / "test/a" / name)
    pixels = read(tmp_path, size=8, channels=3).test.pixels.numpy()
    np.testing.assert_allclose(pixels, np.broadcast_to(shown, (1, 8, 8, 3)), atol=2 if "jpg" in name.lower() else 0)


@pytest.mark.parametrize(
    ("name", "dtype", "bits"),
    [
        ("png", "u2", 8),
        ("png", "u2", 10),
        ("png", "u2", 12),
        ("tif", "u2", 12),
        ("tif", "i4", 12),
        ("tif", "i4", 24),
        ("npz", "u2", 12),
    ],
)
def test_values_of_any_depth_get_their_full_range_on_one_scale(tmp_path, name, dtype, bits):
    for split, shares in (("train", [1, 0.4]), ("test", [0.2, 0.2])):
        values = (np.multiply.outer(shares, np.ones((8, 8))) * (2**bits - 1)).round().astype(dtype)
        np.savez(tmp_path / f"{split}.npz", x=values, y=[0, 1])
        for label, picture in enumerate(values if name != "npz" else []):
            (tmp_path / f"{split}.{name}/{label}").mkdir(parents=True)
            Image.fromarray(picture).save(tmp_path / f"{split}.{name}/{label}/scan.{name}")
    data = read(tmp_path, f"test.{name}", train=f"train.{name}")
    assert (data.train.pixels[:, 0, 0, 0].tolist(), data.test.pixels[:, 0, 0, 0].tolist()) == ([255, 102], [51, 51])


def test_twelve_bits_of_colour_and_negative_values_are_refused(tmp_path):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header, row = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), struct.pack(">BHHH", 0, 4000, 2000, 100)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(row), b"IEND")
    write(tmp_path / "test/a/raw.png", b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    with pytest.raises(DataError, match=r"raw\.png has 16-bit colour"):
        read(tmp_path)
    write(tmp_path / "ct/a/slice.tif", encode(np.array([[[-1000], [3000]]], "i4"), format="TIFF"))
    with pytest.raises(DataError, match=r"slice\.tif: pixel values run from -1"):
        read(tmp_path, "ct")


@pytest.mark.parametrize("kind", ["jpeg", "png", "tiff"])
def test_exif_rotation_is_applied(tmp_path, kind):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    write(tmp_path / f"test/a/photo.{kind}", encode(np.rot90(upright), format=kind, exif=exif))
    np.testing.assert_allclose(read(tmp_path).test.pixels[0], upright, atol=2)


@pytest.mark.parametrize(
    ("sizes", "chosen"),
    [
        ([(6, 9), (6, 9), (20, 20)], (6, 9)),
        ([(6, 9), (14, 10), (20, 30)], (10, 10)),
        ([(300, 400), (400, 300)], (224, 224)),
    ],
)
def test_mixed_sizes_get_one_size_and_a_message(tmp_path, capsys, sizes, chosen):
    write_folder(tmp_path / "test", [np.zeros((*size, 3), np.uint8) for size in sizes], "a" * len(sizes))
    assert read(tmp_path).shape == (3, *chosen)
    assert "Set 'size'" in capsys.readouterr().err


def test_size_is_height_then_width(tmp_path):
    write_folder(tmp_path / "test", noise(1), "a")
    assert read(tmp_path, size=[4, 9]).test.pixels.shape == (1, 4, 9, 3)


def test_one_colour_image_makes_the_task_colour(tmp_path):
    write_folder(tmp_path / "test", noise(2, channels=1), "ab")
    assert read(tmp_path).shape[0] == 1
    write_folder(tmp_path / "test", noise(1), "c")
    assert read(tmp_path).shape[0] == 3


def test_large_images_keep_their_order_across_threads(tmp_path):
    pixels = np.arange(70, dtype=np.uint8).reshape(70, 1, 1, 1) * np.ones((64, 64, 1), np.uint8)
    write_folder(tmp_path / "test", pixels, "a" * 70)
    np.testing.assert_array_equal(read(tmp_path).test.pixels, pixels)


def test_clutter_is_ignored(tmp_path):
    write_folder(tmp_path / "test", noise(2), "ab")
    for name in (".DS_Store", "README.md", "a/Thumbs.db", "a/README", "a/._000.png", "__MACOSX/a/000.png"):
        write(tmp_path / "test" / name, b"clutter")
    for name in (".ipynb_checkpoints/000.png", "b/.ipynb_checkpoints/001-checkpoint.png"):
        write(tmp_path / "test" / name, encode(noise()[0]))
    images = read(tmp_path).test
    assert images.classes == ("a", "b")
    np.testing.assert_array_equal(images.pixels, noise(2))


def test_subfolders_and_links_are_followed_once(tmp_path):
    write_folder(tmp_path / "elsewhere", noise(2), ["deep/er", "deep"])
    (tmp_path / "test").mkdir()
    (tmp_path / "test/a").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "elsewhere")
    assert names_of(read(tmp_path).test) == ["a", "a"]


def test_classes_missing_from_either_split_keep_indices_aligned(tmp_path):
    write_folder(tmp_path / "train", noise(3), ["10", "Z", "a"])
    write_folder(tmp_path / "test", noise(2), ["2", "a"])
    data = read(tmp_path, train="train")
    assert data.train.classes == data.classes == ("10", "2", "Z", "a")
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 2, 3], [1, 3])


def test_splits_with_no_class_in_common_are_refused(tmp_path):
    write_folder(tmp_path / "train", noise(2), ["cat", "dog"])
    write_folder(tmp_path / "test", noise(2), ["Cats", "Dogs"])
    with pytest.raises(DataError, match="no class in common"):
        read(tmp_path, train="train")


def test_classes_key_sets_the_order_and_must_cover_the_data(tmp_path):
    write_folder(tmp_path / "test", noise(2), ["10", "2"])
    assert read(tmp_path, classes=[1, 2, 10]).test.labels.tolist() == [2, 1]
    with pytest.raises(DataError, match="class '2', but 'classes' does not"):
        read(tmp_path, classes=["10", "20"])


def test_a_folder_of_splits_is_not_taken_for_classes(tmp_path):
    write_folder(tmp_path / "all", noise(3), ["train/car", "train/train", "val/train"])
    data = read(tmp_path, train="all", test="all")
    assert (names_of(data.train), names_of(data.test)) == (["car", "train"], ["train"])


def test_odd_characters_stay_text(tmp_path, monkeypatch):
    names = ["<b>[red]&", "=1+1", "crème brûlée"]
    write_folder(tmp_path / "mes données [1]/train", noise(3), [unicodedata.normalize("NFD", name) for name in names])
    write_folder(tmp_path / "mes données [1]/test", noise(3), names)
    monkeypatch.setenv("HOME", str(tmp_path))
    data = read(tmp_path, train="mes données [1]\\train", test="~/mes données [1]/test")
    assert names_of(data.train) == names_of(data.test) == names


@pytest.mark.parametrize("content", [b"", b"<html>", encode(noise(1, 70, 70)[0])[:-400]], ids=["empty", "text", "cut"])
def test_a_corrupt_image_is_named(tmp_path, content):
    write_folder(tmp_path / "test", noise(2, 70, 70), "ab")
    write(tmp_path / "test/b/broken.png", content)
    with pytest.raises(DataError, match=r"broken\.png"):
        read(tmp_path)


@pytest.mark.parametrize("side", [9000, 60000])
def test_a_decompression_bomb_is_refused_from_its_header(tmp_path, side):
    png = io.BytesIO(encode(noise()[0]))
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    png.seek(12)
    png.write(header + struct.pack(">I", zlib.crc32(header)))
    write(tmp_path / "test/a/bomb.png", png.getvalue())
    with pytest.raises(DataError, match=r"bomb\.png has more than"):
        read(tmp_path, size=8)


def test_huge_images_need_a_size(tmp_path):
    write_folder(tmp_path / "test", np.zeros((1, 2, 3000, 1), np.uint8), "a")
    with pytest.raises(DataError, match="Set 'size'"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("test", "message"),
    [("absent", "does not exist"), ("flat", "no subfolders with images"), ("flat/000.png", "not a kind of data")],
)
def test_what_is_not_a_data_set_is_refused(tmp_path, test, message):
    write_folder(tmp_path, noise(1), ["flat"])
    with pytest.raises(DataError, match=message):
        read(tmp_path, test)


def test_a_class_gets_only_the_images_below_its_own_folder(tmp_path):
    write_folder(tmp_path / "all", noise(5), ["test/a", "test/ab/a", "test", "testing/a", "train/a"])
    write(tmp_path / "all/test/a/metadata.parquet", b"describes the images")
    (tmp_path / "all/test/a/up").symlink_to(tmp_path / "all")
    images = read(tmp_path, "all").test
    assert names_of(images) == ["a", "ab"]
    np.testing.assert_array_equal(images.pixels, noise(5)[:2])
