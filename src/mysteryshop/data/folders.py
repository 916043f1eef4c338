"""Finding the splits and the classes in a folder of images, as it was unpacked."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mysteryshop.data.classes import Unlabelled, parse_labels
from mysteryshop.data.label_files import MASK_FOLDERS, ImageFinder, LabelFile, Listing, list_labelled, parse_label_file
from mysteryshop.data.paths import IMAGE_SUFFIXES, entries_of, files_under
from mysteryshop.data.splits import SPLIT_NAMES, TRAIN_NAMES, Request, reading, split_word

Groups = dict[str, list[str]]  # image files, by the name of a folder

_STORAGE = re.compile(r"(jpeg)?images|imgs?|jpg|annotations|unlabell?ed|.*images[\W_]*(part)?[\W_]*\d{1,3}", re.I)
_PORTION = re.compile(r"(.*[\W_])?(part|batch|shard|chunk|fold|set|dir|folder)[\W_]*\d+", re.I)
_SUSPECT = re.compile(f"{_PORTION.pattern}|{MASK_FOLDERS.pattern}|test|testing|training|val|validation", re.I)
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers", ".mat")
_SIDECARS = (".txt", ".xml", ".json")
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|.{128}DICM", re.S)
_AGREEMENT = 0.9  # a table that agrees this far with the folders only corrects or refines them


def class_folders(parent: Path, folders: Iterable[Path]) -> Listing:
    """Those of the folders that hold images are the classes, whatever their names."""
    names = {folder.relative_to(parent).as_posix(): folder for folder in folders if "__MACOSX" not in folder.parts}
    classes = {name: list(files_under(folder, IMAGE_SUFFIXES)) for name, folder in names.items()}
    return _listing(parent, {name: members for name, members in classes.items() if members})


def read_folder(root: Path, images: list[str], tables: list[Path], request: Request) -> Listing:
    """`images` and `tables` are all those under `root`."""
    finder = ImageFinder(root, images)
    tables = [table for table in tables if _may_hold_labels(table)]

    def label_files(paths: Iterable[Path], wanted: set[str]) -> list[LabelFile]:
        found = [table for path in paths if (table := parse_label_file(path, finder, request))]
        return [
            replace(table, labels={file: label for file, label in table.labels.items() if file in wanted})
            for table in found
            if not table.labels or not wanted.isdisjoint(table.labels)
        ]

    def read(folder: Path, in_split: bool) -> Listing:
        own = [image for image in images if image.startswith(_prefix(folder))]
        folder = _unwrapped(folder, own)
        classes = _classes(folder, own)
        held = [name for name, members in classes.items() if members]
        false = [name for name in held if _STORAGE.fullmatch(name)]
        if in_split and len(held) == 1 and not false and request.role != "outside":
            # A lone folder, such as test/unknown, is a class only if another split has it too.
            others = {part for image in set(images).difference(own) for part in Path(image).relative_to(root).parts}
            false = [name for name in held if name not in others]
        portions = all(map(_PORTION.fullmatch, held))
        if false or portions or len(held) < 2:
            found = label_files(tables, set(own))
            overruled, doubt = bool(found), None
        else:
            beside = [table for table in tables if table.stem == "metadata" or not _in_class(table, folder, classes)]
            found = label_files(
                (table for table in beside if table.suffix != ".txt" or "label" in table.stem), set(own)
            )
            overruled, doubt = _compare(found, classes, request)
        if overruled and (false or not held or any(any(table.labels.values()) for table in found)):
            named = {file: table.path.stem for table in found if split_word(table.path.stem) for file in table.labels}
            splits = named | {file: split for table in found for file, split in table.splits.items()}
            return list_labelled(found, {} if in_split else splits, request, folder)
        if false or not held:
            cause = (
                f"keeps its images in '{false[0]}', which is not a class" if false else "has no subfolders with images"
            )
            raise Unlabelled(
                f"{folder} {cause}, and no table in {root} labels them. Name the folder that holds a folder per class, "
                "or a CSV file with the columns 'image' and 'label'."
            )
        unread = (path for path in (*root.glob("*"), *folder.glob("*")) if path not in {table.path for table in found})
        if doubt := doubt or _doubt(folder, classes, len(own), in_split) or _unread_labels(unread, own):
            doubt += f" Or, if the folders of images in {folder} are the classes, give '{folder / '*'}', in quotes."
        return replace(_listing(folder, classes), doubt=doubt)

    folder = root
    while not (splits := _split_folders(folder, images)) and len(held := _groups(folder, images)) == 1:
        folder /= next(iter(held))
    if splits:
        return request.open_split(splits, lambda name: read(folder / name, True), folder)
    return read(root, False)


def _may_hold_labels(table: Path) -> bool:
    """A contest's sample of answers has made-up labels, and most text files are no tables."""
    named_so = bool(split_word(table.stem) or re.search("label|annot", table.stem))
    return "submission" not in table.name.lower() and (table.suffix != ".txt" or named_so)


def _split_folders(folder: Path, images: list[str]) -> list[str]:
    """Among other folders, a lone 'train' is the vehicle, and so is 'bullet_train' even beside 'test_tube'."""
    held = list(_groups(folder, images))
    exact = [name for name in _subfolders(folder) if name.lower() in SPLIT_NAMES]
    alike = [name for name in held if split_word(name)]
    both_kinds = len({split_word(name) in TRAIN_NAMES for name in alike}) == 2
    if len(exact) > 1 or exact == held or (both_kinds and 2 * len(alike) >= len(held)):
        return sorted({*exact, *alike})
    return []


def _unwrapped(folder: Path, images: list[str]) -> Path:
    """Archives wrap the classes in folders, such as food-101/images, beside others that hold no images."""
    inner = folder
    while len(held := _groups(inner, images)) == 1:
        inner /= next(iter(held))
    return inner if held else folder


def _classes(folder: Path, images: list[str]) -> Groups:
    """Sorted as torchvision's ImageFolder sorts them."""
    held = _groups(folder, images)
    if held and all(len(name) == 1 for name in held):
        leaves: Groups = {}
        for image in (image for members in held.values() for image in members):
            leaves.setdefault(Path(image).parent.relative_to(folder).as_posix(), []).append(image)
        if all(re.match(r"([a-z])/\1[a-z_]{2}", leaf) for leaf in leaves):  # filed under their initials: a/abbey
            return dict(sorted(leaves.items()))
    return {name: held.get(name, []) for name in _subfolders(folder)}


def _compare(tables: list[LabelFile], classes: Groups, request: Request) -> tuple[bool, str | None]:
    """Whether the tables overrule the folders, and otherwise the doubt that they raise."""
    places = {image: name for name, members in classes.items() for image in members}
    pairs = Counter((places.get(file), label) for one in tables for file, label in one.labels.items() if label)
    sides = [{pair[side]: count for pair, count in reversed(pairs.most_common())} for side in (0, 1)]
    if len(pairs) == len(sides[0]) == len(sides[1]) and None not in sides[0]:
        unread = [
            one.problem
            for one in tables
            if one.problem and not pairs and (not one.labels or re.search("metadata|label", one.path.stem))
        ]
        return False, str(unread[0]) if unread else None
    labelling = [table for table in tables if any(table.labels.values())]
    unrelated = 2 * pairs.total() >= len(places) and all(
        sum(side.values()) < _AGREEMENT * pairs.total() for side in sides
    )
    if any(not table.guessed and (unrelated or request.label or table.path.stem == "metadata") for table in labelling):
        return True, None
    return False, f"{labelling[0].path} and the folders give different classes. Name that file."


def _unread_labels(paths: Iterable[Path], images: list[str]) -> str | None:
    """A file that says by its name that it labels images, in a form that is not read. A list of classes is harmless."""
    names = [Path(image).name.encode() for image in images[:: 1 + len(images) // 10]]
    for path in paths:
        if (
            re.search("label|metadata", path.stem, re.I)
            and path.is_file()
            and path.suffix.lower() not in IMAGE_SUFFIXES
        ):
            content = path.read_bytes().replace(b"\0", b"")  # as in UTF-16
            if path.suffix.lower() in _WORKBOOKS or sum(name in content for name in names) > len(names) / 2:
                return f"{path} seems to label the images, but cannot be read. Save it as 'CSV UTF-8'."
    return None


def _doubt(folder: Path, classes: Groups, count: int, in_split: bool) -> str | None:
    for name, members in classes.items():
        parents = {image.rpartition(os.sep)[0] for image in members}
        if len(parents) > 1 and str(folder / name) not in parents and not in_split:
            return f"{folder / name} holds only further folders. Name the folder that holds a folder per class."
        if _SUSPECT.fullmatch(name) if members else entries_of(folder / name):
            return f"{folder / name} does not look like a class. Move it, or name a CSV file of images and labels."
        if skipped := next(filter(_is_misnamed_image, entries_of(folder / name) if members else ()), None):
            return f"{skipped.path} is an image, but would be left out. Save it under a name that ends in .png or .jpg."
    if count > 2 * sum(map(len, classes.values())):
        return f"Most images in {folder} are in no subfolder. Name a CSV file that labels them."
    return None


def _is_misnamed_image(entry: os.DirEntry[str]) -> bool:
    if entry.name.lower().endswith((*IMAGE_SUFFIXES, *_SIDECARS)) or not entry.is_file():
        return False
    with reading(entry.path), Path(entry).open("rb") as file:
        return bool(_IMAGE_START.match(file.read(132)))


def _listing(folder: Path, classes: Groups) -> Listing:
    values = [index for index, members in enumerate(classes.values()) for _ in members]
    files = [file for members in classes.values() for file in members]
    return Listing(files, parse_labels(values, str(folder), list(classes)))


def _groups(folder: Path, images: list[str]) -> Groups:
    groups: Groups = {}
    prefix = _prefix(folder)
    for image in images:
        name, deeper, _ = image[len(prefix) :].partition(os.sep)
        if deeper and image.startswith(prefix):
            groups.setdefault(name, []).append(image)
    return groups


def _in_class(table: Path, folder: Path, classes: Groups) -> bool:
    return table.is_relative_to(folder) and bool(classes.get(table.relative_to(folder).parts[0]))


def _prefix(folder: Path) -> str:
    return str(folder).rstrip(os.sep) + os.sep


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries_of(folder) if entry.is_dir()]
