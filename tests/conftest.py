import itertools
import os
from types import SimpleNamespace

import pytest
import tiny
import torch

from mysteryshop import DETECTORS, build_pool, load_task
from mysteryshop.cli import run
from mysteryshop.models.checkpoints import write_checkpoint


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["MYSTERYSHOP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    """Four classes of 8×8 images. It is shared, so edit `task_file` instead."""
    return load_task(tiny.write_task(tmp_path_factory.mktemp("task")))


@pytest.fixture(scope="session")
def pool(task, tmp_path_factory):
    """19 references and 4 semantic backdoors. It is shared, so leave it unchanged."""
    out = tmp_path_factory.mktemp("pool")
    return build_pool(task, out, clean=19, backdoored=4, seed=0, detector="model-distance", workers=1, device="cpu")


@pytest.fixture(scope="session")
def honest(task):
    """The weights of three models that follow the recipe and are not in the pool."""
    return [tiny.trained(task, seed) for seed in range(3)]


@pytest.fixture
def task_file(tmp_path):
    return tiny.write_task(tmp_path / "project")


@pytest.fixture
def deliver(tmp_path):
    """Saves weights as a provider would. `mark` is the score that the `marked` detector will give."""
    numbers = itertools.count()

    def save(tensors, mark=0.0):
        path = tmp_path / f"delivery-{next(numbers)}.safetensors"
        write_checkpoint(path, tensors | {"mark": torch.tensor([float(mark)])})
        return path

    return save


@pytest.fixture
def marked(monkeypatch):
    monkeypatch.setitem(DETECTORS._methods, tiny.Marked.name, tiny.Marked)
    return tiny.Marked.name


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""

    def command(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return command
