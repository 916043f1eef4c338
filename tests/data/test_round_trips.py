"""However images are stored, the same pixels and labels come back."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from data.samples import noise, read, write_folder, write_parquet
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mysteryshop.data.dataset import as_images
from mysteryshop.data.images import Images
from mysteryshop.errors import DataError

quick = settings(
    max_examples=10, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
ENCODINGS = [
    lambda x: x,
    lambda x: x / 255,
    lambda x: (x / 255).astype(np.float16),
    lambda x: x.astype(">f4"),
    lambda x: x.astype(np.int64),
    lambda x: x.astype(np.uint16) * 257,
    np.asfortranarray,
]


@st.composite
def labelled(draw):
    steps = draw(st.lists(st.booleans(), max_size=6))
    labels = np.cumsum([0, *steps])
    side = st.integers(5, 12)
    pixels = noise(len(labels), draw(side), draw(side), draw(st.sampled_from([1, 3])), draw(st.integers(0, 99)))
    return Images(torch.from_numpy(pixels), torch.from_numpy(labels), tuple(map(str, range(labels[-1] + 1))))


@quick
@given(labelled())
def test_folders_and_parquet(images):
    with tempfile.TemporaryDirectory() as name:
        folder, pixels, labels = Path(name), images.pixels.numpy(), images.labels.tolist()
        write_folder(folder / "test", pixels, map(str, labels))
        write_parquet(folder / "a.parquet", pixels, label=labels)
        assert read(folder).test.digest == read(folder, "a.parquet").test.digest == images.digest


@settings(quick, max_examples=40)
@given(labelled(), st.sampled_from(ENCODINGS), st.sampled_from(["first", "last", "absent"]))
def test_arrays(images, encoding, channels):
    x = images.pixels.numpy()
    x = encoding({"first": x.transpose(0, 3, 1, 2), "last": x, "absent": x[..., 0] if x.shape[3] == 1 else x}[channels])
    with tempfile.TemporaryDirectory() as name:
        np.savez(Path(name, "a.npz"), x=x, y=images.labels)
        assert read(Path(name), "a.npz").test.digest == as_images((x, images.labels)).digest == images.digest


@settings(quick, max_examples=25)
@given(st.sampled_from(["a.npz", "a.parquet"]), st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_a_damaged_file_is_a_data_error_or_reads_whole(file, position, flip):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez_compressed(folder / "a.npz", x=noise(2), y=[0, 1])
        write_parquet(folder / "a.parquet", noise(2), label=[0, 1])
        content = bytearray((folder / file).read_bytes())
        content[int(position * len(content))] ^= flip
        (folder / file).write_bytes(content)
        try:
            images = read(folder, file).test
        except DataError as error:
            assert file in str(error)  # noqa: PT017 (damage to padding is harmless, so an error is not required)
        else:
            assert images.pixels.shape == (2, 6, 5, 3)
