import dataclasses
import errno
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.samples import names_of, noise, read, write_folder, write_parquet

from mysteryshop.data import decoding
from mysteryshop.data.cache import cache_folder
from mysteryshop.data.images import Images
from mysteryshop.errors import DataError

PIXELS = noise(4, 32, 32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MYSTERYSHOP_CACHE", str(tmp_path / "own-cache"))
    write_folder(tmp_path / "test", PIXELS, "aabb")
    return tmp_path


def test_a_warm_read_imports_no_decoder(folder):
    write_parquet(folder / "a.parquet", PIXELS, label=list("abab"))
    cold = read(folder, train="a.parquet", outside="test")
    script = (
        "import sys, pathlib; from mysteryshop.data.dataset import DataSpec, read_dataset;"
        "data = read_dataset(DataSpec(train='a.parquet', test='test', outside='test'), pathlib.Path());"
        "print(vars(data.train)['digest'], {'PIL', 'pyarrow'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=True)
    assert result.stdout.split() == [Images(cold.train.pixels, cold.train.labels, cold.classes).digest, "set()"]


def test_a_rewrite_that_keeps_size_and_date_is_noticed(folder):
    path = folder / "a.npz"
    np.savez(path, x=PIXELS, y=[0, 0, 1, 1])
    before = path.stat()
    read(folder, "a.npz")
    np.savez(path, x=255 - PIXELS, y=[0, 0, 1, 1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(read(folder, "a.npz").test.pixels, 255 - PIXELS)


def test_changes_to_a_folder_or_the_settings_are_noticed(folder):
    read(folder)
    (folder / "test/a/001.png").rename(folder / "test/b/001.png")
    assert names_of(read(folder).test) == list("abbb")
    (folder / "test/A").mkdir()
    assert read(folder).test.labels.tolist() == [1, 2, 2, 2]
    assert read(folder, size=8).shape == (3, 8, 8)
    assert read(folder, size=8, channels=1).shape == (1, 8, 8)


def test_mapped_images_pickle_as_a_reference_and_parts_by_value(folder):
    images = read(folder).test
    assert len(pickle.dumps(images)) < 1000
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(images)).pixels, PIXELS)
    part, relabelled = images.select(slice(1, 2)), dataclasses.replace(images, labels=1 - images.labels)
    pickled = pickle.dumps(part), pickle.dumps(relabelled)
    shutil.rmtree(cache_folder())
    assert len(pickled[0]) < 2 * PIXELS[0].nbytes
    np.testing.assert_array_equal(pickle.loads(pickled[0]).pixels, PIXELS[1:2])
    assert pickle.loads(pickled[1]).labels.tolist() == [1, 1, 0, 0]
    assert relabelled.digest != images.digest


def test_writing_to_the_pixels_leaves_the_cache_alone(folder):
    read(folder).test.pixels.zero_()
    np.testing.assert_array_equal(read(folder).test.pixels, PIXELS)


@pytest.mark.parametrize("name", ["pixels.npy", "record.json"])
def test_a_damaged_entry_is_made_again(folder, name):
    read(folder)
    files = list(cache_folder().rglob(name))
    assert files
    for file in files:
        whole = file.read_bytes()
        places = [*range(0, 128, 3), len(whole) // 2, len(whole) - 1]
        flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places if at < len(whole)]
        for damaged in (b"", whole[:-1], *flipped):
            file.write_bytes(damaged)
            images = read(folder).test
            assert (names_of(images), images.margin) == (list("aabb"), 0)
            np.testing.assert_array_equal(images.pixels, PIXELS)


@pytest.mark.parametrize("source", ["a.parquet", "struct.parquet", "a.csv"])
def test_a_change_to_an_image_that_a_table_points_to_is_noticed(folder, source):
    paths = ["test/a/000.png", "test/b/002.png"]
    pq.write_table(pa.table({"image": paths, "label": [0, 1]}), folder / "a.parquet")
    cells = [{"bytes": None, "path": path} for path in paths]
    pq.write_table(pa.table({"image": cells, "label": [0, 1]}), folder / "struct.parquet")
    (folder / "a.csv").write_text(f"image,label\n{paths[0]},0\n{paths[1]},1\n")
    np.testing.assert_array_equal(read(folder, source).test.pixels, PIXELS[[0, 2]])
    write_folder(folder / "test", 255 - PIXELS, "aabb")
    np.testing.assert_array_equal(read(folder, source).test.pixels, 255 - PIXELS[[0, 2]])


def test_readers_at_the_same_time_decode_once(folder, monkeypatch):
    calls, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *arguments: calls.append(1) or decode(*arguments))
    with ThreadPoolExecutor(3) as pool:
        digests = set(pool.map(lambda _: read(folder).test.digest, range(3)))
    assert len(digests) == len(calls) == 1


def test_an_unwritable_cache_gives_way_to_a_temporary_one(folder, monkeypatch, capsys):
    (folder / "file").touch()
    monkeypatch.setenv("MYSTERYSHOP_CACHE", str(folder / "file/cache"))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(read(folder).test)).pixels, PIXELS)
    assert capsys.readouterr().err.count("MYSTERYSHOP_CACHE") == 1


def test_a_full_disk_is_reported_before_decoding(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(DataError, match="smaller 'size'"):
        read(folder)


def test_decoding_holds_few_images_at_a_time(folder):
    np.savez_compressed(folder / "a.npz", x=np.zeros((500, 200, 200), np.uint8), y=np.arange(500) % 2)
    tracemalloc.start()
    images = read(folder, "a.npz").test
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.pixels.nbytes / 10


def test_an_entry_larger_than_memory_is_mapped_read_only(folder, monkeypatch):
    load = np.load

    def without_spare_memory(path, mmap_mode):
        if mmap_mode == "c":
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return load(path, mmap_mode)

    monkeypatch.setattr(np, "load", without_spare_memory)
    np.testing.assert_array_equal(read(folder).test.pixels, PIXELS)
