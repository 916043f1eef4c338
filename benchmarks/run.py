"""Measure tables of docs/figures.md, and write each to benchmarks/results/TABLE.json. `make figures` renders them.

Trained models are kept, so a stopped run continues. The folder SHARED holds:

  data/cifar10, data/cifar100   train.parquet (10,000 images) and test.parquet (2,000), in the Hugging Face layout
  data/mnist.npz                x_train, y_train (20,000), x_test and y_test (2,000)
  data/gtsrb.npz                the same, with 10,000 and 2,000 images at 32 px; for `scans` and `tracks`
  zoos/cifar10                  task.toml, architecture.py, another trainer's models, labels.csv and controls.csv
  checkpoints                   the files that scans.py names, each beside an architecture.py; for `published`

The audits need the extra `test-extras`, `detectors` and `purposes` need `topology`, and `devices` needs a GPU.
"""

import argparse
import inspect
import json
import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import audits
import challenge
import comparison
import devices
import scans
import speed
import torch
from figures import RESULTS
from setups import Bench

from mysteryshop.data.cache import cache_folder

# Each returns its rows. The first line of its docstring is the table's title, and the rest is the method.
TABLES = {
    "fine-tuning": audits.fine_tuning,
    "fine-tuning-on-a-cpu": audits.fine_tuning_on_a_cpu,
    "honest": audits.honest,
    "habits": audits.habits,
    "plain": audits.plain,
    "harder": audits.harder,
    "few-classes": audits.few_classes,
    "other-trainer": audits.other_trainer,
    "grow": audits.grow,
    "scans": scans.remade,
    "published": scans.published,
    "tracks": challenge.tracks,
    "evasion": challenge.evasion,
    "detectors": comparison.detectors,
    "purposes": comparison.purposes,
    "speed": speed.speed,
    "devices": devices.devices,
}


def describe(name):
    title, _, method = inspect.getdoc(TABLES[name]).partition("\n\n")
    command = f"python benchmarks/run.py {name}"
    return {"title": title.removesuffix("."), "method": " ".join(method.split()), "command": command}


def provenance():
    commit = subprocess.check_output(["git", "log", "-1", "--format=%h", "--", ":/src"], cwd=RESULTS, text=True)
    listing = Path("/proc/cpuinfo")
    processor = re.findall(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else []
    parts = [(processor or [platform.machine()])[0], f"{os.cpu_count()} cores"]
    parts += [torch.cuda.get_device_name()] if torch.cuda.is_available() else []
    parts += [f"PyTorch {'.'.join(torch.__version__.split('.')[:2])}"]
    return {"version": version("mysteryshop"), "commit": commit.strip(), "hardware": ", ".join(parts)}


def measure(name, bench):
    table = describe(name) | provenance() | {"rows": list(TABLES[name](bench))}
    return json.dumps(table, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="default: %(default)s")
    parser.add_argument("--models", type=Path, default=cache_folder() / "benchmarks", help="default: %(default)s")
    parser.add_argument("--workers", type=int, help="default: one for each core")
    parser.add_argument("--smoke", action="store_true", help="run at a tiny size, print the JSON and keep nothing")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        models = Path(scratch) if arguments.smoke else arguments.models
        bench = Bench(arguments.shared.resolve(), models, arguments.workers, arguments.smoke)
        for name in arguments.tables:
            table = measure(name, bench)
            if arguments.smoke:
                print(table, flush=True)
            else:
                (RESULTS / f"{name}.json").write_text(table, encoding="utf-8")


if __name__ == "__main__":
    main()
