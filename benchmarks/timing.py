"""Wall time and peak memory of a command."""

import os
import subprocess
import sys
import time

COMMAND = (sys.executable, "-m", "mysteryshop")


def timed(*command, exits=(0,)):
    """Seconds, start-up included, and the peak resident gigabytes of its largest process."""
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in exits:
        raise SystemExit(f"{command} exited {process.returncode}")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20
