"""Results on standard output. Text from users' files stays text: no markup and no terminal control codes."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, TypeVar

from mysteryshop.text import printable

if TYPE_CHECKING:
    from pydantic import BaseModel
    from rich.console import Console

Result = TypeVar("Result", bound="BaseModel")


@contextmanager
def working() -> Iterator[None]:
    """Around a command's work: whatever the task's own code prints must not end up among the results."""
    from mysteryshop.hardware import keep_freed_memory

    keep_freed_memory()
    with redirect_stdout(sys.stderr):
        yield


def present(result: Result, as_json: bool, show: Callable[[Result], None]) -> None:
    if as_json:
        print(json.dumps(result.model_dump(mode="json"), indent=1, allow_nan=False))
    else:
        show(result)


def _console() -> "Console":
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)


def say(text: str = "", style: str = "") -> None:
    _console().print(printable(text), style=style, soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> None:
    from rich import box
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for place, header in enumerate(headers):
        grid.add_column(header, justify="left" if place < text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*("-" if cell is None else printable(str(cell)) for cell in row))
    _console().print(grid)


def figure(value: float | None, interval: tuple[float, float] | None = None, style: str = ".3f") -> str | None:
    if value is None:
        return None
    return f"{value:{style}}" + (f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else "")
