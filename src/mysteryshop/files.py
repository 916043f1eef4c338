"""Writing files whole or not at all, and naming things by their content."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
_HELP_TEXT = re.compile(r'"{3}.*?"{3}|description="[^"]*"', re.DOTALL)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A scratch name to write to. It replaces `path` only once the block has finished and the bytes are on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes, *, private: bool = False) -> None:
    with atomic_path(path) as scratch:
        if private:
            scratch.touch(0o600)
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(*values: object) -> str:
    """SHA-256 of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


@cache
def package_digest(without: tuple[str, ...] = ()) -> str:
    """Identifies this package's source, less its help texts and some of its subpackages."""
    root = Path(__file__).parent
    paths = (path for path in sorted(root.rglob("*.py")) if path.relative_to(root).parts[0] not in without)
    return digest_of([_HELP_TEXT.sub("", path.read_text("utf-8")) for path in paths])


def seed_from(*values: object) -> int:
    """A seed for one purpose, which tells nothing about the seeds derived for others."""
    return int(digest_of(*values)[:15], 16)
