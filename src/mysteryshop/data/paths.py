"""Paths as users write them in task files and label lists."""

import os
from pathlib import Path


def locate(written: str, folder: Path) -> Path:
    """The absolute path meant by `written` in a file in `folder`. It may start with `~` and use backslashes."""
    return (folder / os.path.expanduser(written.replace("\\", "/"))).resolve()  # noqa: PTH111 (Path's raises on '~x')
