import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tiny import RECIPE, digests, linear_task, pictures, trained
from torch import nn
from torch.utils.data import TensorDataset

import mysteryshop
from mysteryshop import Task, audit, build_pool, gather_data, open_pool
from mysteryshop.errors import ModelError, PoolError, TaskError


def small_pool(task, out):
    return build_pool(task, out, clean=3, backdoored=1, alpha=0.25, seed=0, workers=1)


def test_every_public_name_exists():
    assert all(getattr(mysteryshop, name) for name in mysteryshop.__all__)


def test_a_dataset_and_arrays_make_the_same_pool(tmp_path):
    def dataset(seed):
        pixels, labels = map(torch.from_numpy, pictures(3, 20, noise=0.1, seed=seed))
        return TensorDataset(pixels.permute(0, 3, 1, 2) / 255, labels)

    arrays = linear_task(3, 20)
    datasets = Task(gather_data(dataset(0), dataset(1)), arrays.architecture, RECIPE)
    assert digests(small_pool(arrays, tmp_path / "a")) == digests(small_pool(datasets, tmp_path / "b"))


def test_a_module_scores_as_its_file_does_and_is_left_alone(task, pool, honest, deliver):
    module = task.with_weights(honest[0], frozen=False).network.train()
    in_memory, wrapped, saved = audit([module, nn.DataParallel(module), deliver(honest[0])], pool).models
    assert in_memory.score == wrapped.score == saved.score > 0
    assert audit(module, pool).models[0].path == "<Sequential>"
    assert module.training
    torch.testing.assert_close(dict(module.state_dict()), honest[0], rtol=0, atol=0)


def test_a_network_that_draws_random_numbers_in_eval_mode_has_not_changed(tmp_path):
    class AlwaysDropout(nn.Module):
        def forward(self, images):
            return nn.functional.dropout(images, 0.3)

    plain = linear_task(3, 20)
    task = replace(plain, architecture=lambda: nn.Sequential(AlwaysDropout(), plain.architecture()))
    pool = build_pool(task, tmp_path / "pool", clean=2, backdoored=0, seed=0, workers=1)
    assert len(open_pool(pool.path, replace(task)).references) == 2


def test_what_is_not_a_model_is_refused_by_its_type(pool, honest):
    for given, message in ((honest[0], "not a dict"), ([None], "not a NoneType"), ([], "No model")):
        with pytest.raises(ModelError, match=message):
            audit(given, pool)


def test_a_pool_made_in_python_reopens_in_a_new_process(tmp_path):
    task = linear_task(3, 20)
    pool = small_pool(task, tmp_path / "pool")
    torch.save(trained(task), tmp_path / "model.pt")
    code = (
        "import mysteryshop, tiny\n"
        "result = mysteryshop.audit('model.pt', 'pool', task=tiny.linear_task(3, 20))\n"
        "print(result.pool.fingerprint, result.models[0].score)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    fingerprint, score = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment).split()
    assert fingerprint.decode() == pool.fingerprint
    assert float(score) == pytest.approx(audit(tmp_path / "model.pt", pool).models[0].score)


def test_a_pool_made_in_python_asks_for_its_task_and_checks_it(tmp_path):
    task = linear_task(3, 20)
    small_pool(task, tmp_path)
    with pytest.raises(PoolError, match=r"made in Python.*task="):
        _ = open_pool(tmp_path).task
    other = replace(task, architecture=lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3), nn.Tanh()))
    with pytest.raises(PoolError, match=r"The architecture of the task changed"):
        _ = open_pool(tmp_path, other).task


def test_one_network_cannot_stand_for_the_architecture(task, tmp_path):
    network = task.untrained(0).network
    with pytest.raises(TaskError, match="fresh network"):
        replace(task, architecture=network)
    with pytest.raises(TaskError, match="fresh network"):
        small_pool(replace(task, architecture=lambda: network), tmp_path)


def test_normalisation_may_be_a_number_or_a_tensor(task):
    normalised = replace(task, mean=0.5, std=torch.full((3, 1, 1), 0.25))
    assert (normalised.mean, normalised.std) == ((0.5,), (0.25, 0.25, 0.25))
    with pytest.raises(TaskError, match="greater than 0"):
        replace(task, std=[0])
