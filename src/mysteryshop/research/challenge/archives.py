"""Untrusted files and zips, read within a bound."""

import io
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mysteryshop.errors import DataError, MysteryshopError
from mysteryshop.files import atomic_path
from mysteryshop.models.checkpoints.archives import Member, open_zip, zip_members
from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.limits import Allowance, Limits


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Names the file in any error. Parsers that are given hostile bytes raise errors of every type."""
    try:
        yield
    except MysteryshopError as error:
        raise DataError(f"{name}: {error}") from None
    except OSError as error:
        raise DataError(f"{name}: {error.strerror or error}.") from None
    except Exception as error:
        raise DataError(f"{name}: It is damaged ({type(error).__name__}: {excerpt(error)}).") from error


def read_bounded(file: Path | Member, most: int) -> bytes:
    member = Member.on_disk(file) if isinstance(file, Path) else file
    if member.size > most:
        raise DataError(f"It holds {member.size:,} bytes, where at most {most:,} belong.")
    with member.open() as stream:
        return stream.read(member.size)  # without a size, a zip that understates it would be inflated whole


def members_of(path: Path, most: int, files: int = 10_000) -> dict[str, Member]:
    """`files` counts those of any uncompressed zip within it too, such as a `model.pt`."""
    content = read_bounded(path, most)
    if not zipfile.is_zipfile(io.BytesIO(content)):
        raise DataError("It is not a zip.")
    limits = Limits({})
    limits.entries = Allowance(files, f"It holds more than {files:,} files")
    return zip_members(open_zip(content, limits))


def write_zip(path: Path, files: Iterable[tuple[str, bytes]]) -> None:
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files:
            archive.writestr(name, content)
