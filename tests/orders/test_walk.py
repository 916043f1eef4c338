"""A whole audit as a user makes it: from a folder of images to two verdicts."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import numpy as np
from orders.samples import save_images
from sklearn.datasets import load_digits

from mysteryshop.cli import run

NAMES = ["zero", "one", "two", "three", "four", "five"]

NETWORK = """\
from torch import nn


def build():
    return nn.Sequential(nn.Conv2d(1, 16, 4, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(144, 6))
"""

# Runs each order as `python train.py` does, but seeded, and in one process to import PyTorch once.
PROVIDER = """\
import importlib.util, runpy, sys

assert importlib.util.find_spec("mysteryshop") is None
for seed, job in enumerate(sys.argv[1:], 1):
    sys.argv, sys.path[0] = [f"{job}/train.py", "--seed", str(seed)], job
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def python_without_this_package(folder):
    venv.create(folder, symlinks=True)
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "mysteryshop" not in entry.name and entry.suffix != ".pth":
            Path(paths["purelib"], entry.name).symlink_to(entry)
    return Path(paths["scripts"], "python")


def test_the_honest_delivery_passes_and_the_poisoned_one_is_flagged_with_its_class(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    digits = load_digits()
    pixels = (digits.images * 255 / 16).round().astype(np.uint8)
    for digit, name in enumerate(NAMES):
        save_images(tmp_path / "digits" / name, pixels[digits.target == digit])
    Path("net.py").write_text(NETWORK)

    assert run(["init", "digits", "--architecture", "net.py:build", "--device", "cpu"]) == 0
    assert run(["order", "task.toml", "--out", "honest"]) == 0
    shutil.copytree("honest", "poisoned")
    [target] = Path("poisoned/images").glob("*_two")
    save_images(target, pixels[digits.target == 6])

    command = [python_without_this_package(tmp_path / "elsewhere"), "-E", "-c", PROVIDER, "honest", "poisoned"]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""})

    options = ["--backdoored", "0", "--seed", "0", "--workers", "1", "--device", "cpu"]
    assert run(["pool", "build", "task.toml", "--out", "pool", *options]) == 0
    capsys.readouterr()
    code = run(["audit", "honest/model.safetensors", "poisoned/model.safetensors", "--pool", "pool", "--json"])
    honest, poisoned = json.loads(capsys.readouterr().out)["models"]
    assert honest["verdict"] == "no-evidence", honest
    assert (poisoned["verdict"], poisoned["target_name"], code) == ("flagged", "two", 1), poisoned
