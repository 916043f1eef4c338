"""Paths as users write them in task files and label lists, and the files under a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from mysteryshop.errors import DataError

# HEIC and JPEG XL cannot be decoded, but are listed so that they are reported rather than skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".jxl"),
)
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def locate(written: str, folder: Path) -> Path:
    """The absolute path meant by `written` in a file in `folder`. It may start with `~` and use backslashes."""
    return (folder / os.path.expanduser(written.replace("\\", "/"))).resolve()  # noqa: PTH111 (Path's raises on '~x')


def files_under(folder: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    """The files with one of these suffixes in any case, sorted, at any depth and through links."""

    def walk(path: str, real: str, parents: tuple[str, ...]) -> Iterator[str]:
        if real in parents:
            return
        entries = entries_of(path)
        yield from (entry.path for entry in entries if entry.name.lower().endswith(suffixes) and not entry.is_dir())
        for entry in entries:
            if entry.is_dir():
                inner = os.path.realpath(entry) if entry.is_symlink() else real + os.sep + entry.name
                yield from walk(entry.path, inner, (*parents, real))

    return walk(str(folder), os.path.realpath(folder), ())


def entries_of(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _CLUTTER]
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: entry.name)
