"""The files that a user's code reads from its own folder. They decide what it does as much as its source does."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

_STANDARD_LIBRARY = Path(os.__file__).resolve().parent
_opened: dict[Path, set[Path]] = {}
_watched: ContextVar[set[Path] | None] = ContextVar("watched", default=None)


@contextmanager
def watching(code: Path) -> Iterator[None]:
    _add_hook()
    token = _watched.set(_opened.setdefault(code.resolve(), set()))
    try:
        yield
    finally:
        _watched.reset(token)


def opened_by(code: Path) -> Iterator[Path]:
    """So far, while it was watched."""
    root = code.parent.resolve()
    for opened in sorted(_opened.get(code.resolve(), ())):
        path = Path(importlib.util.source_from_cache(opened)) if opened.parent.name == "__pycache__" else opened
        path = path.parent.resolve() / path.name
        installed = {"site-packages", "dist-packages"} & set(path.parts) or path.is_relative_to(_STANDARD_LIBRARY)
        if path.is_relative_to(root) and path.is_file() and not installed:
            yield code.parent / path.relative_to(root)


@cache
def _add_hook() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _watched.get()) is not None:
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                opened.add(Path(os.fsdecode(path)).absolute())

    sys.addaudithook(note)
