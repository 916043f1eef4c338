"""The file that a report goes to. It imports no PyTorch, so that a command can claim the file as soon as it starts."""

import os
from datetime import datetime
from pathlib import Path

from mysteryshop.errors import MysteryshopError
from mysteryshop.files import PathLike, write_atomically

_SIGNATURE = "<!DOCTYPE html><!-- mysteryshop report -->"

_UNFINISHED = """\
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>No result</title>
<body style="font: 17px/1.5 system-ui, sans-serif; max-width: 38em; margin: 3em auto; padding: 0 1em">
<h1>There is no result.</h1>
<p>The command that was to write this report started on {started}. It is still running, or it failed or was
interrupted; its messages say which. This page says nothing about any model.</p>
</body></html>
"""


def now() -> str:
    return f"{datetime.now().astimezone():%Y-%m-%d at %H:%M %Z}"


def claim(path: PathLike) -> None:
    """Put a page that says "no result" at `path`. However the work then ends, no older verdict is left there."""
    save(_UNFINISHED.format(started=now()), path)


def save(page: str, path: PathLike) -> None:
    target = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (pathlib's raises for "~old.html")
    try:
        if os.path.lexists(target) and not _is_report(target):
            raise MysteryshopError(f"{path} exists and is not a report, so it is left alone. Choose another name.")
        if target.exists() and not os.access(target, os.W_OK):  # renaming over it would succeed
            raise MysteryshopError(f"The report {path} is read-only. Choose another name.")
        write_atomically(target, f"{_SIGNATURE}\n{page}")
    except OSError as error:
        raise MysteryshopError(f"The report cannot be written to {path}: {error.strerror}.") from None


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE.encode()
