"""Public data sets in miniature, as they unpack. An image's first pixel tells its true class."""

import json
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from data.samples import names_of, noise, read, write, write_parquet
from PIL import Image

from mysteryshop import init_task, load_task
from mysteryshop.errors import DataError
from mysteryshop.orders import init
from mysteryshop.orders.timing import Estimate

PETS, NUMBERS = ("cat", "dog", "eel"), ("0", "1", "2")
SEEDS = count()


@pytest.fixture(autouse=True)
def _untimed_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(init, "estimate_pool", lambda *_: Estimate.model_construct())


def fields(each, start=0):
    """For each image: its number i, its class c, from 1 as n and by name as pet, and its one-hot row."""
    for i in range(start, start + 3 * each):
        c = i % 3
        yield {
            "i": i,
            "c": c,
            "n": c + 1,
            "pet": PETS[c],
            "initial": PETS[c][0],
            "half": i // 3 % 2,
            "hot": ", ".join("01"[c == k] for k in range(3)),
        }


def images(pattern, each=5, start=0):
    for one in fields(each, start):
        pixels = noise(1, 8, 8, seed=next(SEEDS))[0]
        pixels[0, 0] = one["c"]
        (path := Path("set", pattern.format(**one))).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, "PNG")


def table(name, header, row, each=5, start=0):
    rows = [row(one) if callable(row) else row.format(**one) for one in fields(each, start)]
    write(Path("set", name), "\n".join([header, *rows] if header else rows).encode())


def gtsrb():
    images("GTSRB/Final_Training/Images/{c:05}/{i:05}.ppm")
    images("GTSRB/Final_Test/Images/{i:05}.ppm", 2)
    table("GTSRB/Final_Test/Images/GT-final_test.test.csv", "Filename;Width;Height", "{i:05}.ppm;8;8", 2)
    return ("00000", "00001", "00002"), 12, 3


def gtsrb_with_test_labels():
    table("GT-final_test.csv", "Filename;Width;Height;ClassId", "{i:05}.ppm;8;8;{c}", 2)
    images("GTSRB/Final_Training/Images/{c:05}/00000_{i:05}.ppm")
    images("GTSRB/Final_Test/Images/{i:05}.ppm", 2)
    table("GTSRB/Final_Test/Images/GT-final_test.test.csv", "Filename;Width;Height", "{i:05}.ppm;8;8", 2)
    return ("00000", "00001", "00002"), 15, 6


def gtsrb_from_kaggle():
    for split, row, each in (
        ("Meta", "Meta/{i}.png", 1),
        ("Train", "Train/{c}/{i}.png", 5),
        ("Test", "Test/{i}.png", 2),
    ):
        images(row, each)
        table(f"{split}.csv", "Width,ClassId,Path", "8,{c}," + row, each)
    return NUMBERS, 15, 6


def tiny_imagenet():
    images("train/{pet}/images/{pet}_{i}.JPEG")
    table("train/cat/cat_boxes.txt", "", "{pet}_{i}.JPEG\t0\t1\t7\t7")
    images("val/images/val_{i}.JPEG", 2)
    table("val/val_annotations.txt", "", "val_{i}.JPEG\t{pet}\t0\t1\t7\t7", 2)
    images("test/images/test_{i}.JPEG", 3)
    return PETS, 15, 6


def imagenette():
    images("train/{pet}/{i}.JPEG")
    images("val/{pet}/{i}.JPEG", 2)
    table(
        "noisy_imagenette.csv", "path,noisy_labels_0,noisy_labels_50,is_valid", "train/{pet}/{i}.JPEG,{pet},cat,False"
    )
    return PETS, 15, 6


def imagenet():
    images("ILSVRC/Data/CLS-LOC/train/{pet}/{i}.JPEG")
    images("ILSVRC/Data/CLS-LOC/val/val_{i}.JPEG", 2)
    table("ILSVRC/ImageSets/CLS-LOC/val.txt", "", "val_{i} {i}", 2)
    table("LOC_val_solution.csv", "ImageId,PredictionString", "val_{i},{pet} {i} 0 7 7", 2)
    return PETS, 12, 3


def cub():
    images("CUB_200_2011/images/00{n}.{pet}/{i}.jpg")
    table("CUB_200_2011/images.txt", "", "{i} 00{n}.{pet}/{i}.jpg")
    table("CUB_200_2011/image_class_labels.txt", "", "{i} {n}")
    return ("001.cat", "002.dog", "003.eel"), 12, 3


def food_dtd_caltech_dogs_and_eurosat():
    images("food-101/images/{pet}/{i}.jpg")
    table("food-101/meta/train.txt", "", "{pet}/{i}")
    table("food-101/Annotation/cat/1.xml", "", "")
    return PETS, 12, 3


def sun():
    images("SUN397/{initial}/{pet}/sun_{i}.jpg")
    return ("c/cat", "d/dog", "e/eel"), 12, 3


def intel_scenes():
    images("seg_train/seg_train/{pet}/{i}.jpg")
    images("seg_test/seg_test/{pet}/{i}.jpg", 2)
    images("seg_pred/seg_pred/{i}.jpg", 2)
    return PETS, 15, 6


def kaggle_ids():
    images("train/{i}.png")
    images("test/test/{i}.png", 4)
    table("trainLabels.csv", ",id,breed", "{i},{i},{pet}")
    table("test.csv", "id,width", "{i},8", 4)
    table("sampleSubmission.csv", "id,label", "{i},cat", 4)
    return PETS, 12, 3


def one_folder_and_a_table_per_split():
    images("images/{i}.jpg", 7)
    table("train.csv", "image_id,label", "{i},{n}")
    table("val.csv", "image_id,label", "{i},{n}", 2, 15)
    return ("1", "2", "3"), 15, 6


def a_column_of_splits():
    images("{i}.jpg", 7)
    table(
        "all.csv",
        "file,class,set",
        lambda one: f"{one['i']}.jpg,{one['pet']},{'train' if one['i'] < 15 else 'test'}",
        7,
    )
    return PETS, 15, 6


def roboflow():
    for split, each in (("train", 5), ("valid", 3), ("test", 2)):
        images(split + "/{i}_jpg.rf.af01.jpg", each)
        table(f"{split}/_classes.csv", "filename, cat, dog, eel", "{i}_jpg.rf.af01.jpg, {hot}", each)
    return PETS, 15, 6


def imagefolder_with_metadata():
    images("train/camera{half}/{i}.png")
    table("train/metadata.csv", "file_name,label", "camera{half}/{i}.png,{pet}")
    images("test/{i}.png", 2)
    table("test/metadata.jsonl", "", lambda one: json.dumps({"file_name": f"{one['i']}.png", "label": one["pet"]}), 2)
    return PETS, 15, 6


def imagefolder_with_captions():
    images("{pet}/{i}.png")
    table("metadata.csv", "file_name,text", "{pet}/{i}.png,photo {i}")
    return PETS, 12, 3


def folders_that_cut_across_the_labels():
    images("camera{half}/{i}.png")
    table("labels.csv", "image,label", "{i}.png,{pet}")
    return PETS, 12, 3


def folders_that_agree_with_the_labels():
    images("{pet}/{i}.png")
    table("metadata.csv", "file_name,label", "{pet}/{i}.png,{n}", 6)
    return PETS, 12, 3


def assert_true_classes(data, classes, train, test, **options):
    init_task(data, **options)
    data = load_task("task.toml").data
    assert (data.classes, len(data.train), len(data.test)) == (classes, train, test)
    for split in (data.train, data.test):
        assert split.labels.tolist() == split.pixels[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    "layout",
    [
        gtsrb, gtsrb_with_test_labels, gtsrb_from_kaggle, tiny_imagenet, imagenette, imagenet, cub,
        food_dtd_caltech_dogs_and_eurosat, sun, intel_scenes, kaggle_ids, one_folder_and_a_table_per_split,
        a_column_of_splits, roboflow, imagefolder_with_metadata, imagefolder_with_captions,
        folders_that_cut_across_the_labels, folders_that_agree_with_the_labels,
    ],
)  # fmt: skip
def test_a_layout_gives_the_true_classes(layout):
    assert_true_classes("set", *layout())


def test_ham10000_needs_its_column_named():
    images("HAM10000_images_part_{half}/ISIC_{i}.jpg")
    table("HAM10000_metadata.csv", "lesion_id,image_id,dx,sex", "HAM_{i},ISIC_{i},{pet},{half}")
    with pytest.raises(DataError, match=r"set 'label'.*lesion_id, dx, sex"):
        init_task("set")
    assert_true_classes("set", PETS, 12, 3, label="dx")


def test_metadata_with_unusual_columns_is_not_ignored():
    images("camera{half}/{i}.png")
    table("metadata.csv", "file_name,species,site", "camera{half}/{i}.png,{pet},{half}")
    with pytest.raises(DataError, match=r"set 'label'.*species, site"):
        init_task("set")
    assert_true_classes("set", PETS, 12, 3, label="species")


def test_oxford_pets_are_not_their_masks():
    images("images/{pet}_{i}.jpg", 7)
    images("annotations/trimaps/{pet}_{i}.png", 7, 100)
    images("annotations/trimaps/{pet}_{i}.png", 7)
    with pytest.raises(DataError, match="'annotations', which is not a class"):
        init_task("set")
    table("annotations/trainval.txt", "", "{pet}_{i} {n} 1 {n}")
    table("annotations/test.txt", "", "{pet}_{i} {n} 1 {n}", 2, 15)
    with pytest.raises(DataError, match=r"set 'label'.*2, 3, 4"):
        init_task("set")
    assert_true_classes("set", ("1", "2", "3"), 15, 6, label="2")
    named = read(Path(), "set/annotations/test.txt", label="2").test
    assert named.digest == load_task("task.toml").data.test.digest


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["jpg/image_{i}.jpg", "segmim/segmim_{i}.jpg"], "'jpg', which is not a class.*CSV"),  # Flowers-102
        (["train/{pet}.{i}.jpg", "test1/{i}.jpg"], "train has no subfolders with images.*CSV"),  # dogs against cats
        (["cars_train/cars_train/{i}.jpg", "cars_test/cars_test/{i}.jpg"], "not a class"),
        (["cifar-10-batches-py/data_batch_{i}"], r"no image files.*pickled batches.*\.npz"),
        (["train-images-idx3-ubyte"], "no image files.*idx"),
        (["train/{pet}/{i}.png", "test_a/{pet}/{i}.png", "test_b/{pet}/{i}.png"], "Any of test_a, test_b"),
        (["color/{pet}/{i}.jpg", "segmented/{pet}/{i}.jpg"], "color holds only further folders"),  # PlantVillage
        (["{pet}/{i}.jpg", "test/{i}.jpg"], "test does not look like a class"),
        (["{pet}/{i}.jpg", "notes/{i}.xml"], "notes does not look like a class"),
        (["batch_{half}/{i}.jpg"], "batch_0 does not look like a class"),
        (["photos/{i}.jpg", "masks/{i}.png"], "masks does not look like a class"),
    ],
)
def test_folders_that_are_not_classes_are_refused(patterns, message):
    for pattern in patterns:
        images(pattern)
    with pytest.raises(DataError, match=message):
        init_task("set")


def test_doubtful_folders_serve_a_written_task_and_a_pattern():
    images("{pet}/camera{half}/{i}.png")
    table("notes.csv", "image,label", "{i}.png,{pet}{half}")
    assert read(Path(), "set").classes == PETS
    with pytest.raises(DataError, match=r"notes\.csv and the folders give different classes.*set.\*"):
        init_task("set")
    assert read(Path(), "set/*").test.digest == read(Path(), "set").test.digest
    assert_true_classes("set/*", PETS, 12, 3)


@pytest.mark.parametrize(
    ("name", "encoding", "row"),
    [
        ("labels.txt", "utf-16-be", "{i}.png\t{pet}"),
        ("labels.json", "utf-8", '"{i}.png": "{pet}",'),
        ("labels.xlsx", "utf-8", "PK"),
    ],
)
def test_labels_that_cannot_be_read_are_not_passed_over_for_the_folders(name, encoding, row):
    images("site{half}/{i}.png")
    Path("set", name).write_text("\n".join(row.format(**one) for one in fields(5)), encoding)
    with pytest.raises(DataError, match=f"{name} seems to label the images"):
        init_task("set")


def test_a_list_of_the_classes_is_harmless():
    images("{pet}/{i}.png")
    Path("set/labels.txt").write_text("\n".join(PETS))
    assert_true_classes("set", PETS, 12, 3)


def test_classes_may_be_called_like_splits():
    for name in ("bullet_train", "test_tube", "cat", "dog", "train", "valid_ticket", "eel", "fox", "gnu"):
        images(name + "/{i}.png", 1)
    assert len(read(Path(), "set").classes) == 9


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.csv", "", "{i}.png,{pet}"),
        ("a.txt", "# by class", "/photos/{i}.png {pet}"),
        ("a.csv", "\ufeffOur photos, sorted\r\n;;\r\nFile Name;Label;\r\n;;\r", "photos\\{i}.PNG; {pet};\r"),
        ("a.tsv", "Datei\tTier", "{i}\t{pet}"),
        ("a.csv", "image,cat,dog,eel", "./photos/{i}.png,{hot}"),
    ],
)
def test_every_spelling_of_a_label_file_gives_the_same_images(name, header, row):
    images("photos/{i}.png")
    table(name, header, row)
    found = read(Path(), f"set/{name}").test
    assert names_of(found) == [PETS[value] for value in found.pixels[:, 0, 0, 0]]
    assert len(found) == 15


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"99.png,cat", "line 4: '99.png' is not among the image files"),
        (b"0.png,dog", "line 4: '0.png' already has another label"),
        (b"2.png,", r"gives no label to .*2\.png"),
        (b"2.png,NA", r"gives no label to .*2\.png"),
        (b"2.png,-1", "-1 and NA count as none"),
        *((f'2.png,"{cell}"'.encode(), "like several") for cell in ("cat dog", "dog;cat", "cat|dog", "['cat', 'dog']")),
        (b"2.png,cat.", "labels 'cat' and 'cat.'"),
        (b"2.png,Cat", "labels 'cat' and 'Cat'"),
        (b"2.png,caf\xe9", "line 4: this is not UTF-8"),
        (b"2.png,cat,dog", "line 4: 3 cells under 2 headers"),
    ],
)
@pytest.mark.parametrize("source", ["set", "set/metadata.csv"])
def test_a_bad_row_is_named(row, message, source):
    images("camera{half}/{i}.png")
    write(Path("set/metadata.csv"), b"file_name,label\n0.png,cat\n1.png,dog\n" + row)
    with pytest.raises(DataError, match=message):
        read(Path(), source)


@pytest.mark.parametrize("names", [("dog", "hot dog", "sea dog"), ("dog", "hot", "hot dog")])
def test_a_name_of_several_words_is_a_class_unless_all_are_and_nothing_says_so(names):
    images("{i}.png")
    table("a.csv", "image,label", lambda one: f"{one['i']}.png,{names[one['c']]}")
    assert read(Path(), "set", classes=names if "hot" in names else None).classes == names


def test_numbers_in_a_table_are_indices_only_if_they_count_from_zero():
    images("{i}.png")
    table("a.csv", "image,label", lambda one: f"{one['i']}.png,{(2, 10, 700)[one['c']]}.0")
    assert read(Path(), "set").classes == ("2", "10", "700")
    table("a.csv", "image,label", lambda one: f"{one['i']}.png,{one['c'] or '#REF!'}")
    with pytest.raises(DataError, match="'#REF!' where all others are numbers"):
        read(Path(), "set")
    table("a.csv", "image,label", "{i}.png,{c}")
    found = read(Path(), "set", classes=PETS).test
    np.testing.assert_array_equal(found.labels, found.pixels[:, 0, 0, 0])


def test_a_spreadsheets_unicode_text_is_read():
    images("photos/{i}.png")
    Path("set/labels.txt").write_text("\n".join("{i}.png\t{pet}".format(**one) for one in fields(5)), "utf-16")
    assert_true_classes("set", PETS, 12, 3)


@pytest.mark.parametrize(
    ("column", "marks"),
    [
        ("is_valid", (False, True)),
        ("is_training_image", (1, 0)),
        ("Usage", ("Training", "PublicTest")),
        ("split", ("train", "holdout")),
        ("partition", (0, 2)),
    ],
)
@pytest.mark.parametrize("name", ["labels.csv", "data.parquet"])
def test_rows_that_a_column_holds_back_are_never_trained_on(name, column, marks):
    rows = list(fields(4))
    if name == "labels.csv":
        images("photos/{i}.png", 4)
        table(name, f"image,label,{column}", lambda one: f"{one['i']}.png,{one['pet']},{marks[one['half']]}", 4)
    else:
        pixels = noise(12, 8, 8)
        pixels[:, 0, 0, 0] = [one["c"] for one in rows]
        columns = {"label": [one["pet"] for one in rows], column: [marks[one["half"]] for one in rows]}
        write_parquet(Path("set", name), pixels, **columns)
    with pytest.raises(DataError, match="in each row of 'partition'") if column == "partition" else nullcontext():
        assert_true_classes("set", PETS, 6, 6)


def test_images_without_an_ending_are_not_left_out_in_silence():
    images("{pet}/{i}.png")
    images("{pet}/download-{i}", 1)
    with pytest.raises(DataError, match="download-0 is an image"):
        init_task("set")


def test_placeholder_labels_make_no_test_split():
    for split, label, start in (("train", "{c}", 0), ("test", "0", 15)):
        images(split + "/{i}.png", start=start)
        table(f"{split}.csv", "id,label", "{i}.png," + label, start=start)
    with pytest.raises(DataError, match="placeholders"):
        init_task("set")
    assert_true_classes("set/train.csv", NUMBERS, 12, 3)
