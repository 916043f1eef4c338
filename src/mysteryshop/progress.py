"""Progress bars and messages, on standard error so that results can be piped."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

Item = TypeVar("Item")

_SECONDS_PER_LINE = 15

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def track(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yield `items` under a bar with the time left. A stream that is no terminal gets a line now and then."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("left:"),
        TimeRemainingColumn(),
    )
    # The speed is averaged over the whole job: one item can take hours.
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=float("inf"),
        disable=not console.is_interactive,
    )
    logged = 0.0
    with bar:
        job = bar.add_task(description, total=total)
        bar.advance(job, 0)
        for done, item in enumerate(items, 1):
            yield item
            bar.advance(job)
            elapsed = bar.tasks[0].elapsed or 0
            if not console.is_interactive and done < total and elapsed - logged >= _SECONDS_PER_LINE:
                logged = elapsed
                console.print(f"{description}: {done}/{total}, about {elapsed / done * (total - done):.0f} s left")
