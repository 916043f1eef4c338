"""Standard streams that outlast their reader, as `| head` requires."""

import errno
import io
import os
import sys
from typing import Any


def survive_closed_pipes() -> None:
    """From now on, what nobody reads is dropped, so that a process still finishes its work and writes its files."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # closed from the start
            continue
        if not stream.isatty():
            pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
            stream = io.TextIOWrapper(pipe, stream.encoding, line_buffering=True)
        stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, stream)


class _Pipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # the second is what Windows says
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            return super().write(data)
