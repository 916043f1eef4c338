"""A user's own trainer, in place of the recipe."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import RECIPE, trained
from torch.nn import functional as F

from mysteryshop import ATTACKS, Trainer, audit, build_pool, write_order
from mysteryshop.backdoors.base import DataPoisoning
from mysteryshop.errors import PoolError, TaskError


class Plain(Trainer):
    steps: int = 30

    def train(self, images, seed, start):
        np.random.RandomState(seed)  # refuses a seed of more than 32 bits
        optimizer = torch.optim.Adam(start.parameters(), 0.02)
        for index in torch.randint(len(images), (self.steps, 50), generator=torch.Generator().manual_seed(seed)):
            optimizer.zero_grad()
            F.cross_entropy(start(images.floats(index)), images.labels[index]).backward()
            optimizer.step()
        return start.network.state_dict()


def under(trainer, task):
    return replace(task, recipe=None, trainer=trainer)


def test_it_makes_the_references_and_the_poisoned_members_of_an_audit(task, tmp_path):
    own, attacks = under(Plain(), task), ["semantic", "patch:share=0.2"]
    pool = build_pool(own, tmp_path, clean=4, backdoored=2, attacks=attacks, seed=0, alpha=0.2, workers=1)
    assert all(member.accuracy > 0.85 for member in pool.members)
    assert [member.asr > 0.5 for member in pool.members if member.backdoored] == [True, True]
    assert audit(own.with_weights(trained(own)).network, pool).models[0].p_value > 0.2
    for other in (task, under(Plain(steps=31), task)):
        with pytest.raises(PoolError, match="changed after the pool"):
            build_pool(other, tmp_path, clean=5, backdoored=0, workers=1)


def test_its_identity_follows_its_code_and_settings():
    def typed_at_a_prompt(source):
        scope = {"Trainer": Trainer, "__name__": "__main__"}
        exec(f"class Plain(Trainer):\n    def train(self, images, seed, start): return {source}", scope)
        return scope["Plain"]()

    class Edited(Plain):
        def train(self, images, seed, start):
            return super().train(images, 0, start)

    Edited.__name__ = "Plain"
    trainers = [Plain(), Plain(steps=3), Edited(), typed_at_a_prompt("1"), typed_at_a_prompt("2"), RECIPE]
    assert len({trainer.digest for trainer in trainers}) == len(trainers)
    assert typed_at_a_prompt("1").digest == trainers[3].digest


SCRIPT = """
RATE = 0.1
calls = []

def loss():
    return 2

class Own(Trainer):
    @staticmethod
    def steps():
        return 3

    def train(self, images, seed, start):
        calls.append(seed)
        return [RATE * loss() for _ in range(self.steps())]

report = "4.html"
"""


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [("0.1", "0.2", False), ("2", "5", False), ("3", "5", False), ("4", "5", True), ("[]", "[1]", True)],
)
def test_its_identity_follows_what_its_code_reaches_and_nothing_else_in_its_script(old, new, same):
    def digest(script):
        exec(script, scope := {"Trainer": Trainer, "__name__": "__main__"})
        return scope["Own"]().digest

    assert (digest(SCRIPT) == digest(SCRIPT.replace(old, new))) == same


def test_the_recipe_is_a_trainer(task):
    assert under(task.recipe, task).identity == task.identity
    with pytest.raises(TaskError, match="in place of 'recipe'"):
        replace(task, trainer=Plain())


@pytest.mark.parametrize(
    "name", [name for name in ATTACKS.names() if not issubclass(ATTACKS.kind(name), DataPoisoning)]
)
def test_an_attack_on_the_loop_is_refused_before_any_training(name, task, tmp_path):
    with pytest.raises(TaskError, match=f"'{name}' changes the built-in training loop.* Plain"):
        build_pool(under(Plain(), task), tmp_path / "pool", attacks=[name])
    assert not (tmp_path / "pool").exists()


def test_weights_under_other_names_are_explained(task):
    class Wrapped(Trainer):
        def train(self, images, seed, start):
            return start.state_dict()

    with pytest.raises(TaskError, match=r"Wrapped\.train must return"):
        trained(under(Wrapped(), task))


def test_an_order_needs_the_script_that_goes_with_it(task, tmp_path):
    with pytest.raises(TaskError, match="needs the `script`"):
        write_order(under(Plain(), task), tmp_path / "job")
