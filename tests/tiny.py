"""A task so small that a model trains in a tenth of a second, and ways to make variants of it."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from mysteryshop import DETECTORS, Recipe, Task, gather_data, import_pool
from mysteryshop.backdoors.base import Run, train_honestly
from mysteryshop.backdoors.groups import Groups
from mysteryshop.detectors.base import Detector, Evidence
from mysteryshop.models.checkpoints import plain_tensors, weights_digest, write_checkpoint
from mysteryshop.pools.members import read_weights
from mysteryshop.runtime.subject import Subject
from mysteryshop.runtime.workers import Workers
from mysteryshop.verdicts.rank_test import RankTest
from mysteryshop.verdicts.ranks import references_needed
from mysteryshop.verdicts.scorer import bind

CPU = torch.device("cpu")
RECIPE = Recipe(epochs=1, batch_size=40, learning_rate=0.05)

ARCHITECTURE = """\
import torch
from torch import nn


def build():
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4)]
    network = nn.Sequential(*layers)
    network.register_buffer("mark", torch.zeros(1))
    return network
"""

TASK = """\
[data]
train = "images.npz"
test = "images.npz"
outside = "outside.npz"

[model]
architecture = "network.py:build"

[recipe]
epochs = 4
batch_size = 40
learning_rate = 0.05
momentum = 0.9
"""


class Marked(Detector):
    """Scores a model by its unused `mark` buffer, so that a test decides the ranks."""

    name = "marked"
    paper = "None"
    needs = ("weights",)

    def assess(self, subjects, references, context):
        return [Evidence(float(subject.weights()["mark"]), target_class=2) for subject in subjects]


def pictures(classes, each, *, shape=(3, 8, 8), noise=0.25, kinds=0, seed=0):
    """Bytes [N, H, W, C] and labels. Each class is a pattern of coloured blocks, drawn from `kinds`, under noise."""
    patterns = torch.rand(classes, shape[0], 4, 4, generator=torch.Generator().manual_seed(kinds))
    labels = torch.arange(classes).repeat(each)
    grain = torch.randn(len(labels), *shape, generator=torch.Generator().manual_seed(1000 + seed))
    images = 0.25 + 0.5 * F.interpolate(patterns, shape[1:])[labels] + noise * grain
    return images.clamp(0, 1).mul(255).byte().permute(0, 2, 3, 1).contiguous().numpy(), labels.numpy()


def write_images(folder, *, train_seed=0, test_seed=1):
    (x_train, y_train), (x_test, y_test) = pictures(4, 50, seed=train_seed), pictures(4, 50, seed=test_seed)
    np.savez(folder / "images.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


def write_outside(folder, seed=2):
    images, groups = pictures(10, 40, kinds=1, seed=seed)
    np.savez(folder / "outside.npz", x=images, y=groups)


def write_task(folder):
    folder.mkdir(parents=True, exist_ok=True)
    write_images(folder)
    write_outside(folder)
    (folder / "network.py").write_text(ARCHITECTURE)
    (folder / "task.toml").write_text(TASK)
    return folder / "task.toml"


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def linear_task(classes, each, *, shape=(3, 8, 8), noise=0.1, recipe=RECIPE):
    train, test = (pictures(classes, each, shape=shape, noise=noise, seed=seed) for seed in (0, 1))
    size = int(np.prod(shape))
    return Task(gather_data(train, test), lambda: nn.Sequential(nn.Flatten(), nn.Linear(size, classes)), recipe)


def with_recipe(task, **changes):
    return replace(task, recipe=task.recipe.model_copy(update=changes))


def run_of(task, seed=0, **fields):
    return Run(task, seed, CPU, Groups(task, 0), **fields)


def trained(task, seed=0):
    return plain_tensors(train_honestly(run_of(task, seed)).model.network.state_dict())


def subject_of(task, tensors):
    return Subject(weights_digest(tensors), lambda: tensors, task, CPU)


def rank_test(pool, detector, alpha=0.05):
    return RankTest(bind(DETECTORS.make(detector), pool, references_needed(alpha), Workers(CPU)), alpha)


def import_runs(task, folder, runs, **options):
    """A pool of clean models, each a set of weights by its file's name."""
    for name, tensors in runs.items():
        write_checkpoint(folder / f"{name}.safetensors", tensors)
    (folder / "labels.csv").write_text("\n".join(["path,backdoored", *(f"{name}.safetensors,0" for name in runs)]))
    return import_pool(task, folder / "labels.csv", folder / "pool", seed=0, **options)


def weights_of(pool, member):
    return read_weights(pool.members_folder, member)


def rebuilding(network):
    def rebuild(tensors):
        (fresh := deepcopy(network)).load_state_dict(tensors)
        return fresh

    return rebuild


def digests(pool):
    return {member.name: member.digest for member in pool.members}
