import sys

import numpy as np
import pytest
from data.samples import encode, names_of, noise, read, write, write_folder, write_parquet
from PIL import Image

from mysteryshop import init_task
from mysteryshop.data.dataset import as_images, gather_data
from mysteryshop.errors import DataError

PETS = ["dog", "cat", "fish"]
TWO_LEVELS = {"fine_label": PETS, "coarse_label": ["wet", "unused", "furry"]}


@pytest.mark.parametrize("image", ["img", "image", "photo"])
@pytest.mark.parametrize("label", ["label", "labels", "fine_label", "species"])
def test_columns_are_found_with_their_class_names(tmp_path, image, label):
    write_parquet(tmp_path / "a.parquet", noise(), image, {label: PETS}, **{label: [1, 0, 0, 1], "id": [5, 6, 7, 8]})
    images = read(tmp_path, "a.parquet").test
    assert (images.classes, images.labels.tolist()) == (tuple(PETS), [1, 0, 0, 1])
    np.testing.assert_array_equal(images.pixels, noise())


def test_two_levels_of_label_are_ambiguous_only_as_outside_groups(tmp_path):
    write_parquet(tmp_path / "a.parquet", noise(3), names=TWO_LEVELS, fine_label=[0, 1, 2], coarse_label=[2, 2, 0])
    with pytest.raises(DataError, match=r"set 'outside_label'.*coarse_label, fine_label"):
        read(tmp_path, "a.parquet", outside="a.parquet")
    data = read(tmp_path, "a.parquet", outside="a.parquet", outside_label="coarse_label")
    assert data.classes == tuple(PETS)
    assert (data.outside.classes, data.outside.labels.tolist()) == (("wet", "furry"), [1, 1, 0])


def test_an_ambiguous_column_names_the_key_that_settles_it(tmp_path):
    other = noise(1, seed=1)
    write_parquet(tmp_path / "a.parquet", noise(1), label=[0], labels=[1], Image=[encode(other[0])])
    with pytest.raises(DataError, match="set 'image'"):
        read(tmp_path, "a.parquet")
    with pytest.raises(DataError, match="set 'label'"):
        read(tmp_path, "a.parquet", image="Image")
    with pytest.raises(DataError, match="Did you mean 'labels'"):
        read(tmp_path, "a.parquet", image="Image", label="labelss")
    images = read(tmp_path, "a.parquet", image="Image", label="labels").test
    assert images.labels.tolist() == [1]
    np.testing.assert_array_equal(images.pixels, other)


def test_shards_are_read_in_order_and_by_split(tmp_path):
    root = tmp_path / "project [2]"
    for name, label in [("train-00001", "b"), ("train-00000", "c"), ("test-00000", "c")]:
        write_parquet(root / f"repo/data/{name}.parquet", noise(1), label=[label])
    for train in ("repo", "repo/data/train-*.parquet"):
        data = read(root, "repo", train=train)
        assert (data.classes, names_of(data.train), names_of(data.test)) == (("b", "c"), ["c", "b"], ["c"])


@pytest.mark.parametrize(
    "shard",
    ["data/{}-0000{}-of-00002", "default/{}/000{}", "{}/part-{}-af01.snappy", "cifar10_{}_part{}", "{0}/{0}{1}"],
)
def test_look_alike_splits_stay_apart(tmp_path, shard):
    for seed, split in enumerate(["train", "test", "test_corrupted", "train_extra"]):
        for number, picture in enumerate(noise(2, seed=seed)):
            write_parquet(tmp_path / f"repo/{shard.format(split, number)}.parquet", [picture], label=[number])
    if shard.startswith("cifar"):  # neither has the usual name
        with pytest.raises(DataError, match="Any of cifar10_test, cifar10_test_corrupted"):
            read(tmp_path, "repo")
        return
    data = read(tmp_path, "repo", train="repo")
    np.testing.assert_array_equal(data.train.pixels, noise(2, seed=0))
    np.testing.assert_array_equal(data.test.pixels, noise(2, seed=1))


def test_a_download_that_lacks_a_shard_drafts_no_task(tmp_path):
    for name in ("train-00000-of-00002", "test-00000-of-00001"):
        write_parquet(tmp_path / f"repo/{name}.parquet", noise(2), label=[0, 1])
    with pytest.raises(DataError, match="has 1 of its 2 parquet files"):
        init_task(tmp_path / "repo", out=tmp_path / "task.toml")


def test_configs_are_never_merged(tmp_path):
    for name in ("full/train", "full/validation", "cropped/train", "cropped/test"):
        write_parquet(tmp_path / f"repo/{name}-00000-of-00001.parquet", noise(2), label=[0, 1])
    with pytest.raises(DataError, match=r"several configs \(cropped, full\)"):
        read(tmp_path, "repo")
    assert len(read(tmp_path, "repo/full").test) == 2


@pytest.mark.parametrize("columns", [{"label": [-1, -1]}, {"label": [None, None]}, {"id": [7, 8]}])
def test_a_test_split_without_labels_gives_way_to_the_validation_split(tmp_path, columns):
    write_parquet(tmp_path / "repo/test.parquet", noise(2), **columns)
    with pytest.raises(DataError, match="label"):
        read(tmp_path, "repo")
    write_parquet(tmp_path / "repo/validation.parquet", noise(3), label=[0, 1, 1])
    assert read(tmp_path, "repo").test.labels.tolist() == [0, 1, 1]


def test_shards_must_agree_on_class_names(tmp_path):
    write_parquet(tmp_path / "test/0.parquet", noise(1), names={"label": PETS}, label=[0])
    write_parquet(tmp_path / "test/1.parquet", noise(1), names={"label": PETS[::-1]}, label=[0])
    with pytest.raises(DataError, match=r"1\.parquet and .* differ"):
        read(tmp_path)


def test_a_test_folder_follows_the_training_tables_order(tmp_path):
    write_parquet(tmp_path / "a.parquet", noise(1), names={"label": PETS}, label=[0])
    write_folder(tmp_path / "test", noise(2), ["cat", "dog"])
    assert read(tmp_path, train="a.parquet").test.labels.tolist() == [1, 0]
    write_folder(tmp_path / "test", noise(1), ["bird"])
    with pytest.raises(DataError, match="Set 'classes'"):
        read(tmp_path, train="a.parquet")


def test_classes_that_share_a_name_stay_apart(tmp_path):
    write_parquet(tmp_path / "a.parquet", noise(2), names={"label": ["crane", "owl", "crane"]}, label=[0, 2])
    assert read(tmp_path, "a.parquet").test.labels.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("second", "label", "message"),
    [(b"junk", 0, "row 1"), (None, -1, "image 1 has the label -1"), (None, 3, "label 3"), (None, None, "missing")],
)
def test_a_bad_row_is_reported(tmp_path, second, label, message):
    pixels = noise(2)
    write_parquet(tmp_path / "a.parquet", [pixels[0], second or pixels[1]], names={"label": PETS}, label=[0, label])
    with pytest.raises(DataError, match=rf"a\.parquet.*{message}"):
        read(tmp_path, "a.parquet")


@pytest.mark.parametrize("name", ["a.parquet", "a.npz"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_file_of_another_kind_is_named(tmp_path, name, content):
    write(tmp_path / name, content)
    with pytest.raises(DataError, match=name):
        read(tmp_path, name)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(DataError, match=r"\.\[datasets\]"):
        read(tmp_path, "hf:owner/name")


@pytest.fixture
def pets(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets", reason="needs the datasets extra")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=PETS)})
    table = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, noise())), "label": [0, 1, 2, 1]}, features)
    return datasets.DatasetDict(train=table, validation=table.select([3, 0]))


def test_hugging_face_objects_keep_their_selection(pets):
    images = as_images(pets["validation"].with_format("torch"))
    assert (images.classes, images.labels.tolist()) == (tuple(PETS), [1, 0])
    np.testing.assert_array_equal(images.pixels, noise()[[3, 0]])
    assert gather_data(pets, pets).test.digest == images.digest
    with pytest.raises(DataError, match="streaming"):
        as_images(pets["train"].to_iterable_dataset())


def test_hugging_face_data_sets_on_disk(tmp_path, pets):
    pets.save_to_disk(tmp_path / "saved")
    for split, table in pets.items():
        table.to_parquet(tmp_path / f"repo/data/{split}-00000-of-00001.parquet")
    expected = gather_data(pets, pets)
    for train, test in [("saved", "saved"), ("saved/train", "saved/validation"), ("hf:./repo", "hf:repo:default")]:
        data = read(tmp_path, test, train=train)
        assert (data.train.digest, data.test.digest) == (expected.train.digest, expected.test.digest)
    assert read(tmp_path, "hf:./repo#train").test.digest == expected.train.digest
    with pytest.raises(DataError, match="Did you mean 'train'"):
        read(tmp_path, "hf:./repo#trian")
