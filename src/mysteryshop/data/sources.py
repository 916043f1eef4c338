"""Finding out what a path or an `hf:` name refers to, and whether it has changed, without decoding it."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from mysteryshop.data.cache import cached_json, stamp_files
from mysteryshop.data.folders import class_folders, read_folder
from mysteryshop.data.label_files import Listing, read_label_file
from mysteryshop.data.npz import open_npz
from mysteryshop.data.paths import IMAGE_SUFFIXES, files_under, locate
from mysteryshop.data.splits import SPLIT_NAMES, Encoded, Request, Source, Split, split_word
from mysteryshop.data.spreadsheets import TABLE_SUFFIXES
from mysteryshop.errors import DataError, suggest
from mysteryshop.files import digest_of

_PARQUET = (".parquet", ".parq", ".pq")
_KINDS = (
    "Give a folder of images per class, a CSV file of images and labels, parquet files, an .npz archive or 'hf:NAME'. "
    "Unpack archives first, and save pickled batches, idx or .mat files as an .npz with x_train, y_train and so on."
)


def find_source(written: str, folder: Path, request: Request) -> Source:
    if written.startswith("hf:"):
        return _named_dataset(written, folder, request)
    path = locate(written, folder)
    if path.is_dir():
        return _folder(path, request)
    if not path.exists():
        pattern = str(locate(written, Path(glob.escape(str(folder.resolve())))))
        matches = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (Path.glob is relative only)
        if shards := [match for match in matches if match.suffix.lower() in _PARQUET]:
            return _parquet(shards, path, request)
        if folders := [match for match in matches if match.is_dir()]:
            return _listed(class_folders(next(above for above in path.parents if above.is_dir()), folders))
        raise DataError(f"The data '{written}' does not exist (looked for {path}).")
    suffixes = {path.suffix.lower(), Path(written).suffix.lower()}  # a link's target may have none
    if suffixes.intersection(_PARQUET):
        return _parquet([path], path, request)
    if ".npz" in suffixes:
        return Source(str(path), lambda: open_npz(path, request), digest_of(stamp_files([path]), astuple(request)))
    if suffixes.intersection(TABLE_SUFFIXES):  # a link keeps its place, as the images are beside it
        above, name = os.path.split(written.replace("\\", "/"))
        return _listed(read_label_file(locate(above, folder) / name, request))
    raise DataError(f"{path} is not a kind of data that can be read. {_KINDS}")


def hugging_face_source(data: Any, name: str, request: Request, files: Iterable[str] | None = None) -> Source:
    """A `Dataset`, or the split of a `DatasetDict` that serves the request. It is cached if `files` hold it."""
    from mysteryshop.data.tables import open_hugging_face

    if isinstance(data, dict):
        return request.open_split(
            data, lambda split: hugging_face_source(data[split], f"{name}#{split}", request, files), name
        )
    if files is not None and (own := [file["filename"] for file in data.cache_files]):
        return _table(name, [*own, *files], request, lambda: open_hugging_face(data, name, request))
    split = open_hugging_face(data, name, request)
    return Source(name, lambda: split)


def _listed(listing: Listing) -> Source:
    files, labels = listing.files, listing.labels
    stamp = digest_of(stamp_files(files), labels.values.tolist(), labels.names)
    split = Split(labels, lambda: (Encoded(file, Path(file)) for file in files))
    return Source(labels.source, lambda: split, stamp, listing.doubt)


def _table(name: str, files: Iterable[str | Path], request: Request, read: Callable[[], Split]) -> Source:
    """A table may hold only the paths of its images, so the stamp covers the files that it points to."""
    source = Source(name, read, digest_of(name, stamp_files(files), astuple(request)))

    def pointed_to() -> list[str]:
        contents = (picture.content for picture in source.split.pictures() if isinstance(picture, Encoded))
        return [str(content) for content in contents if isinstance(content, Path)]

    images = filter(os.path.exists, cached_json(source.stamp, pointed_to))  # a subset may need only some
    return Source(name, lambda: source.split, digest_of(source.stamp, stamp_files(images)))


def _folder(path: Path, request: Request) -> Source:
    if (path / "dataset_dict.json").exists() or all(
        (path / name).exists() for name in ("state.json", "dataset_info.json")
    ):
        saved = _load("load_from_disk", str(path), str(path))
        return hugging_face_source(saved, str(path), request, list(files_under(path, (".json",))))
    found = list(files_under(path, (*_PARQUET, *IMAGE_SUFFIXES, *TABLE_SUFFIXES)))
    tables = [Path(file) for file in found if file.lower().endswith((*_PARQUET, *TABLE_SUFFIXES))]
    # metadata.parquet only describes a folder of images.
    if shards := [table for table in tables if table.suffix.lower() in _PARQUET and table.stem != "metadata"]:
        return _repository(shards, path, request)
    if images := [file for file in found if file.lower().endswith(IMAGE_SUFFIXES)]:
        return _listed(read_folder(path, images, tables, request))
    raise DataError(f"{path} holds no image files. {_KINDS}")


def _repository(shards: list[Path], folder: Path, request: Request) -> Source:
    """A download holds every split of every config."""
    splits: dict[str, list[Path]] = {}
    for shard in shards:
        splits.setdefault(_split_of(shard.relative_to(folder)), []).append(shard)
    above = (name.rpartition("/")[0] or "." for name in splits if name != "other")
    configs = sorted({name for name in above if not split_word(name)})
    if 1 < len(configs) < len(splits):
        raise DataError(f"{folder} holds several configs ({', '.join(configs)}). Name the folder of one.")
    if len(splits) > 1 or (split_word(*splits) and folder.name.lower() not in SPLIT_NAMES):
        return request.open_split(splits, lambda name: _parquet(splits[name], folder / name, request), folder)
    source = _parquet(shards, folder, request)
    if len({shard.parent for shard in shards}) > 1:
        doubt = f"{folder} has parquet files in several folders. Name one, or all as '{folder}/**/*'."
        return replace(source, doubt=doubt)
    return source


def _split_of(shard: Path) -> str:
    """The path without the shard's number: a/test-00000-of-00002.parquet and a/test/0.parquet both give a/test."""
    folders = shard.parts[:-1]
    if numbered := re.match(r"(.+)-\d{5}-of-\d{5}", shard.stem):
        name = numbered[1]
    else:
        name = re.sub(
            r"^[\d_-]+|([-_.](part|shard|chunk|batch))?[-_.]?\d(?!.*(train|test|val)).*", "", shard.stem, flags=re.I
        )
    while not split_word(name) and split_word("/".join(folders)):
        name, folders = folders[-1], folders[:-1]
    return "/".join([*folders, name]) if split_word(name) or numbered else "other"


def _parquet(shards: list[Path], name: Path, request: Request) -> Source:
    def read() -> Split:
        from mysteryshop.data.tables import open_parquet

        return open_parquet(shards, str(name), request)

    source, total = _table(str(name), shards, request, read), re.search(r"-\d{5}-of-(\d{5})", shards[0].stem)
    if total and len(shards) < int(total[1]) and not name.is_file():
        doubt = f"{name} has {len(shards)} of its {int(total[1])} parquet files. Fetch the rest, or name one file."
        return replace(source, doubt=doubt)
    return source


def _named_dataset(written: str, folder: Path, request: Request) -> Source:
    """`hf:NAME[:CONFIG][#SPLIT]`. The package decides which revision is current, and its own files give the stamp."""
    address, _, split = written.removeprefix("hf:").partition("#")
    name, _, config = address.partition(":")
    local = locate(name, folder)
    if not name or (name.startswith((".", "/", "~")) and not local.is_dir()):
        raise DataError(f"'{written}' names no data set (looked for the folder {local}).")
    splits = _load("load_dataset", written, str(local) if local.is_dir() else name, config or None)
    if split and split not in splits:
        raise DataError(f"'{written}' has no split '{split}'. {suggest(split, splits)}")
    return hugging_face_source(splits[split] if split else splits, written, request, [])


def _load(function: str, name: str, *arguments: object) -> Any:
    try:
        import datasets
    except ImportError:
        raise DataError(
            f"Reading {name} needs the extra 'datasets': run pip install '.[datasets]' in mysteryshop's folder."
        ) from None
    try:
        return getattr(datasets, function)(*arguments)
    except Exception as error:  # the package passes on errors from the network, the file system and Arrow alike
        raise DataError(f"Cannot load {name}: {error}") from error
