"""When a cluster's head or this machine's node dies, Ray ends its driver with exit code 1, which means "flagged"."""

import atexit
import mmap
import os
import sys
from multiprocessing import Pipe


def supervise_ray() -> None:
    """If this process was started with --ray, go on in a child, and exit 2 unless that ends of its own accord.

    No handler runs when Ray ends a process, so it takes another one. Call this before PyTorch starts its threads.
    """
    if not hasattr(os, "fork") or not any(word.partition("=")[0] == "--ray" for word in sys.argv):
        return
    from mysteryshop.runtime.processes import leave_with

    (lifeline, held), finished = Pipe(duplex=False), mmap.mmap(-1, 1)
    if not (child := os.fork()):
        held.close()
        leave_with(lifeline)
        atexit.register(finished.write_byte, 1)
        return
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not finished[0] or code < 0:
        code = 2
        print("Error: The command was cut short, perhaps because the Ray cluster died.", file=sys.stderr, flush=True)
    os._exit(code)
