"""Pool building against a plain DataLoader loop on the same cores, and a warm audit.

python benchmarks/speed.py TASK POOL MODEL...    (POOL is a finished pool of TASK that has never seen the MODELs)
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from timing import COMMAND, timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("pool")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--members", type=int, default=4, help="0 skips the training")
    arguments = parser.parse_args()

    audits = [timed(*COMMAND, "audit", model, "--pool", arguments.pool, exits=(0, 1, 3)) for model in arguments.models]
    seconds, gigabytes = zip(*audits[1:], strict=True)  # the first one warms the pool's cache
    print(
        f"warm audit: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s, {max(gigabytes):.2f} GB"
    )
    if not arguments.members:
        return

    with tempfile.TemporaryDirectory() as folder:
        build = ("pool", "build", arguments.task, "--out", folder, "--clean", arguments.members, "--backdoored", 0)
        ours = 60 * arguments.members / timed(*COMMAND, *build)[0]
    print(f"pool build: {ours:.2f} models per minute", flush=True)
    plain_loop, cores = (sys.executable, Path(__file__).with_name("plain_loop.py"), arguments.task), os.cpu_count()
    start_up = timed(*plain_loop, 0, 0, 1)[0]  # a real pool would spread it over many models, so it is not counted
    for loader_workers, threads in ((0, cores), (1, cores - 1)):
        theirs = 60 / (timed(*plain_loop, 1, loader_workers, threads)[0] - start_up)
        print(
            f"plain loop, {loader_workers} loader workers, {threads} threads: {theirs:.2f} models per minute; "
            f"ratio {ours / theirs:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
