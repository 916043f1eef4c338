"""From images to a task file."""

import io
import json
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from orders.samples import NETWORK, contents, random_pixels, save_images
from PIL import Image

from mysteryshop import MysteryshopError, init_task, load_task
from mysteryshop.cli import run
from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Context
from mysteryshop.models.classifier import Classifier
from mysteryshop.orders import timing
from mysteryshop.pools.pool import DEFAULT_DETECTOR
from mysteryshop.verdicts.recipe_check import recipe_measurements


@pytest.fixture(autouse=True)
def _short_timing_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "_MOST_STEPS", 3)


def photos(folder, sizes=(10, 5, 5), seed=0, names=("cat", "dog", "eel")):
    for place, (name, size) in enumerate(zip(names, sizes, strict=True)):
        save_images(folder / name, random_pixels(size, seed + place))
    return folder


def parquet(path, size, columns=("label",)):
    files = [io.BytesIO() for _ in range(size)]
    for file, pixels in zip(files, random_pixels(size, size), strict=True):
        Image.fromarray(pixels).save(file, "PNG")
    labels = {column: np.arange(size) % (2 + place) for place, column in enumerate(columns)}
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"image": [file.getvalue() for file in files], **labels}), path)


def rows(images):
    return sorted(zip(map(bytes, images.pixels.numpy()), images.labels.tolist(), strict=True))


def test_a_split_is_stratified_complete_and_leaves_the_files_alone(tmp_path):
    before = contents(photos(tmp_path / "photos", (20, 10, 1)))
    result = init_task("photos")
    data = load_task("task.toml").data
    assert data.train.labels.bincount().tolist() == [16, 8, 1]
    assert data.test.labels.bincount().tolist() == [4, 2]
    given = [(bytes(image), label) for label, size in enumerate((20, 10, 1)) for image in random_pixels(size, label)]
    assert sorted(rows(data.train) + rows(data.test)) == sorted(given)
    assert result.notes == ["1 class(es) have no test images: 'eel'."]
    assert contents(tmp_path / "photos") == before


def test_duplicates_stay_on_one_side_even_across_classes():
    pixels = random_pixels(30)
    np.savez("all.npz", x=np.concatenate([pixels] * 3), y=np.arange(90) % 4)
    init_task("all.npz")
    data = load_task("task.toml").data
    assert (len(data.train) + len(data.test), len(data.test) % 3) == (90, 0)
    assert dict(rows(data.train)).keys().isdisjoint(dict(rows(data.test)))


@pytest.mark.parametrize("kind", ["test", "val", "parquet", "npz"])
def test_an_existing_split_is_used_where_it_lies(tmp_path, kind):
    data = tmp_path / ("data.npz" if kind == "npz" else "data")
    if kind == "npz":
        labels = np.arange(20) % 2
        np.savez(data, x_train=random_pixels(20), y_train=labels, x_test=random_pixels(6, 1), y_test=labels[:6])
    elif kind == "parquet":
        parquet(data / "train-0.parquet", 20)
        parquet(data / "test-0.parquet", 6)
    else:
        photos(data / "train")
        photos(data / kind, (2, 2, 2), seed=9)
    result = init_task(data, "tasks/one.toml")
    assert (result.split, result.train_images, result.test_images, result.notes) == (None, 20, 6, [])
    assert list(contents(tmp_path / "tasks")) == ["one.toml"]


def test_a_lone_training_split_is_split(tmp_path):
    photos(tmp_path / "data" / "train")
    assert init_task("data").test_images == 4


def test_a_test_split_that_copies_all_is_refused_and_stray_copies_are_left_out(tmp_path):
    photos(tmp_path / "all" / "train")
    photos(tmp_path / "all" / "test")
    with pytest.raises(MysteryshopError, match="20 of the 20 training images"):
        init_task("all")
    photos(tmp_path / "data" / "train")
    photos(tmp_path / "data" / "test", (1, 1, 1))
    assert "3 training image(s) are copies" in init_task("data").notes[0]
    assert len(load_task("task.toml").data.train) == 17


def test_an_ambiguous_column_can_be_named(tmp_path):
    parquet(tmp_path / "all.parquet", 30, ("label", "fine_label"))
    with pytest.raises(MysteryshopError, match="set 'label'"):
        init_task("all.parquet")
    assert len(init_task("all.parquet", label="fine_label").classes) == 3


def test_awkward_names_and_every_option_from_the_command_line(tmp_path, capsys):
    folder, names = tmp_path / '~my "é" [#1] 😀', ("a'b\"", "c\n[d]", "猫")
    photos(folder / "data" / "train", names=names)
    photos(folder / "data" / "test", seed=5, names=names)
    photos(folder / "others", seed=9)
    (folder / "net.py").write_text(NETWORK.replace("8 * 10", "6 * 7"))
    options = ["--outside", f"{folder}/others", "--size", "6x7", "--architecture", f"{folder}/net.py:build"]
    assert run(["init", f"{folder}/data", *options, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["classes"] == list(names)
    task = load_task("task.toml")
    assert (task.data.shape, len(task.data.outside), task.recipe.optimizer) == ((3, 6, 7), 20, "adamw")
    assert str(tmp_path) not in (tmp_path / "task.toml").read_text()


def test_large_photos_are_reduced_in_proportion(tmp_path):
    for seed in range(2):
        save_images(tmp_path / "photos" / str(seed), random_pixels(2, seed, (32, 448, 3)))
    result = init_task("photos")
    assert result.shape == (3, 16, 224)
    assert "reduced from 32×448" in result.notes[0]


def test_no_epoch_ends_on_a_handful_of_images(tmp_path):
    result = init_task(photos(tmp_path / "photos", (20, 20, 4)))
    assert (result.train_images, load_task("task.toml").recipe.batch_size) == (35, 23)


def test_the_estimate_scales_one_step_to_the_whole_pool(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "perf_counter", count(step=0.5).__next__)
    monkeypatch.setattr(timing, "default_workers", lambda _: 4)
    estimate = init_task(photos(tmp_path / "photos", (20, 20, 10))).estimate
    assert load_task("task.toml").recipe.epochs == 30  # of two steps each
    assert (estimate.models, estimate.seconds_per_model, estimate.seconds) == (33, 30, 9 * 30)
    assert estimate.audit_seconds == pytest.approx(10 * sum(timing.audit_passes(load_task("task.toml"))) * 0.5 / 64)


def test_the_estimate_counts_the_images_that_an_audit_really_uses(tmp_path, monkeypatch):
    init_task(photos(tmp_path / "photos", (40, 40, 40)), outside=photos(tmp_path / "others", seed=9))
    task, seen, forward = load_task("task.toml"), [0, 0], Classifier.forward

    def counting(model, images):
        seen[images.requires_grad] += len(images)
        return forward(model, images)

    context, model = Context(task, 0, range(3)), task.untrained(0).freeze()
    monkeypatch.setattr(Classifier, "forward", counting)
    for measurement in (*DETECTORS.make(DEFAULT_DETECTOR).measurements(context), *recipe_measurements(context)[1:]):
        measurement.compute(model)
    assert seen == pytest.approx(timing.audit_passes(task), rel=0.05)


@pytest.mark.parametrize("name", ["task.toml", "task-split.npz"])
def test_nothing_is_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    before = contents(photos(tmp_path / "photos").parent)
    with pytest.raises(MysteryshopError, match=f"{name} already exists"):
        init_task("photos")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("absent", {}, "does not exist"),
        ("photos/cat", {}, "no subfolders with images"),
        ("single", {}, "No class has two different images"),
        ("photos", {"size": 0}, "size: give a side"),
        ("photos", {"architecture": "small-cn"}, "Did you mean 'small-cnn'"),
        ("photos", {"architecture": "net.py:build", "size": 5}, "cannot take this task's"),
        ("photos", {"outside": "absent"}, "does not exist"),
    ],
)
def test_bad_input_is_explained_and_leaves_nothing(tmp_path, data, options, message):
    photos(tmp_path / "photos")
    photos(tmp_path / "single", (1, 1, 1))
    (tmp_path / "net.py").write_text(NETWORK)
    before = contents(tmp_path)
    with pytest.raises(MysteryshopError, match=message):
        init_task(data, **options)
    assert contents(tmp_path) == before
