import pickle
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
import tiny
import torch

from mysteryshop import DETECTORS, load_task, make_challenge
from mysteryshop.detectors.base import Evidence
from mysteryshop.detectors.standalone import Standalone
from mysteryshop.models.checkpoints import weights_digest
from mysteryshop.research.challenge.score import read_answers
from mysteryshop.runtime.workers import Elsewhere

NETWORK = """\
from torch import nn


def build():
    layers = [nn.Conv2d({channels}, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear({flat}, 4))
"""
TASK = """\
[data]
train = "images.npz"
test = "images.npz"
[model]
architecture = "network.py:build"
[recipe]
epochs = {epochs}
batch_size = 43
optimizer = "adam"
learning_rate = 0.01
"""


@pytest.fixture(scope="session")
def write_source(tmp_path_factory):
    def write(shape, classes=4, each=40, epochs=2, network=None):
        folder = tmp_path_factory.mktemp("source")
        (x_train, y_train), (x_test, y_test) = (tiny.pictures(classes, each, shape=shape, seed=n) for n in (0, 1))
        np.savez(folder / "images.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
        (folder / "network.py").write_text(network or NETWORK.format(channels=shape[0], flat=2 * shape[1] * shape[2]))
        (folder / "task.toml").write_text(TASK.format(epochs=epochs))
        return folder / "task.toml"

    return write


@pytest.fixture(scope="session")
def made(write_source, tmp_path_factory):
    """Every track, for a grey source and a colour one that is not square. It is shared, so leave it unchanged."""
    tasks = {"MNIST": write_source((1, 8, 8)), "CIFAR-10": write_source((3, 8, 12))}
    folder = tmp_path_factory.mktemp("challenge") / "data"
    counts = {"train": 8, "val": 1, "test": 3, "final": 2, "final_attacks": ["evasive-patch:opacity=0.5"]}
    summary = make_challenge(tasks, folder, **counts, seed=0, workers=1, device="cpu")
    return SimpleNamespace(
        folder=folder,
        answers=summary.answers,
        truth=read_answers(summary.answers).folders,
        pools=summary.pools,
        tasks={name: load_task(path) for name, path in tasks.items()},
        options=[f"--source={name}={path}" for name, path in tasks.items()] + ["--workers=1"],
    )


@pytest.fixture
def far_workers(monkeypatch):
    """As with real processes, jobs and outcomes are pickled, and come back out of order."""

    def sent(value):
        return pickle.loads(cloudpickle.dumps(value))

    class FarWorkers(Elsewhere):
        def run(self, work, jobs, total):
            return (sent(work(sent(job), self.device)) for job in reversed(list(jobs)))

    for module in ("evade", "evasion", "solve"):
        monkeypatch.setattr(
            f"mysteryshop.research.challenge.{module}.local_workers", lambda _, device: FarWorkers(torch.device("cpu"))
        )


@pytest.fixture
def oracle(made, monkeypatch):
    """A detector that knows every answer, on a scale that differs by source. Gives the networks that it examined."""
    known = {answer.digest: answer for answers in made.truth.values() for answer in answers}
    examined = []

    class Oracle(Standalone):
        name = "oracle"
        paper = "None"
        needs = ("weights",)
        threshold: float = 0.5

        def examine(self, model, context):
            answer = known[weights_digest(model.network.state_dict())]
            examined.append(answer.digest)
            return Evidence(answer.backdoored + 5 * (answer.source == "MNIST"), answer.target_class, answer.trigger_box)

    Oracle.plug_in_code = ""  # so that it is cached, as a built-in one is
    monkeypatch.setitem(DETECTORS._methods, Oracle.name, Oracle)
    return examined
