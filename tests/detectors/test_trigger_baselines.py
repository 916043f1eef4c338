"""The published inversion methods and MM-BD, on a network whose backdoor is written by hand."""

import math
from dataclasses import replace

import pytest
import torch
from tiny import pictures, subject_of
from torch import nn
from torch.nn import functional as F

from mysteryshop import DETECTORS, Task, gather_data, scan
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.methods import k_arm
from mysteryshop.detectors.methods.k_arm import EVERY_CLASS, screen
from mysteryshop.detectors.triggers import engine as engine_module
from mysteryshop.detectors.triggers.confirmation import is_ordinary, trigger_for
from mysteryshop.detectors.triggers.engine import Gradients
from mysteryshop.detectors.triggers.scanner import engine_for
from mysteryshop.detectors.triggers.shrinking import Penalties, Schedule
from mysteryshop.errors import ModelError, Unsupported

SHAPE, TARGET, VICTIM = (3, 10, 14), 2, 4


class Planted(nn.Module):
    """Picks the nearest class mean. Two bright pixels send the classes in `victims` to the target."""

    def __init__(self, classes=6):
        super().__init__()
        self.register_buffer("means", torch.zeros(classes, *SHAPE))
        self.register_buffer("victims", torch.zeros(classes))
        self.register_buffer("bias", torch.zeros(classes))

    def forward(self, images):
        means = self.means.flatten(1)
        logits = 2 * images.flatten(1) @ means.T - means.square().sum(1)
        logits = logits - logits.mean(1, keepdim=True)
        lift = 30 * F.softplus(10 * (images[:, :, 4, 7:9].mean((1, 2)) - 0.85)) * (logits.softmax(1) @ self.victims)
        return logits + self.bias + lift[:, None] * (torch.arange(len(means)) == TARGET)


def task_of(classes):
    return Task(gather_data(None, pictures(classes, 40, shape=SHAPE, noise=0.05)), lambda: Planted(classes))


@pytest.fixture(scope="module")
def blocks():
    return task_of(6)


def network(task, victims=()):
    made, test = Planted(len(task.classes)), task.data.test
    made.means = torch.stack([test.floats(test.labels == label).mean(0) for label in range(len(task.classes))])
    made.victims[list(victims)] = 1
    return made


def engine_on(task, made):
    return engine_for(task.with_weights(made.state_dict()), Context(task, 0))


def evidence_on(task, made, detector):
    return DETECTORS.make(detector).assess([subject_of(task, made.state_dict())], [], Context(task, 0))[0]


@pytest.mark.parametrize(
    ("detector", "boxed"),
    [
        ("neural-cleanse:rounds=40,batches=3,images=4,patience=1,penalty=0.02", True),
        ("tabor:rounds=40,batches=3,images=4,patience=1,penalty=0.02", True),
        ("pixel-backdoor:rounds=80,batches=1,images=10,patience=2,penalty=0.1", True),
        ("k-arm:arms=all-targets,rounds=100,batches=2,images=6,patience=1,penalty=0.02", True),
        ("mm-bd:steps=30,starts=4,rate=0.1", False),
        ("mm-bd:steps=30,starts=4,rate=0.1,null=normal,early_stop=false", False),
        ("mm-bd:steps=30,starts=4,rate=0.1,null=gamma-at-zero", False),
        ("dl-tnd:steps=30,restarts=2,rate=0.1,other_images=10,own_images=1", False),
    ],
)
def test_the_backdoor_outscores_the_clean_network_and_its_target_is_named(blocks, detector, boxed):
    clean, planted = (evidence_on(blocks, network(blocks, victims), detector) for victims in ((), range(6)))
    assert planted.target_class == TARGET
    assert planted.score > clean.score
    if boxed:
        top, left, bottom, right = planted.trigger_box
        assert 3 <= top <= 4 < bottom <= 6
        assert 6 <= left < right <= 10


def test_classes_searched_in_separate_groups_still_give_the_target(blocks, monkeypatch):
    monkeypatch.setattr(engine_module, "_VALUES_PER_GROUP", 2 * math.prod(SHAPE))
    for detector in ("neural-cleanse:rounds=30,batches=3,images=4,patience=1,penalty=0.02", "mm-bd:steps=30,rate=0.1"):
        assert evidence_on(blocks, network(blocks, range(6)), detector).target_class == TARGET


def test_early_stops_save_rounds_and_keep_the_classes_in_order(blocks):
    detector = DETECTORS.make("neural-cleanse:rounds=100,batches=3,images=4,patience=1,penalty=0.02")
    attempts = detector.invert(engine_on(blocks, network(blocks, range(6))), torch.arange(6))
    assert attempts.best.targets.tolist() == list(range(6))
    assert attempts.rounds.min() < attempts.rounds.max()
    torch.testing.assert_close(attempts.best.cover.sum((1, 2, 3)), attempts.size)


def test_a_class_that_never_succeeds_counts_as_the_whole_image(blocks):
    made = network(blocks)
    made.bias[0] = -1e4
    attempts = DETECTORS.make("pixel-backdoor:rounds=3").invert(engine_on(blocks, made), torch.tensor([0]))
    assert attempts.size.tolist() == [140]


def test_the_penalty_waits_then_rises_and_falls():
    schedule = Schedule(0.9, first=1.0, up=2.0, down=0.25, patience=2, delay=3)
    penalties, weights = Penalties.start(torch.zeros(1, dtype=torch.int64), schedule), []
    for succeeded in (1, 1, 1, 1, 1, 0, 1, 0, 0):
        penalties = penalties.after(torch.tensor([bool(succeeded)]), schedule)
        weights.append(float(penalties.weight))
    assert weights == [0, 0, 1, 1, 2, 2, 2, 2, 0.5]


def test_pixel_backdoor_follows_the_gradient_of_its_published_loss(blocks):
    engine = engine_on(blocks, network(blocks))
    search = DETECTORS.make("pixel-backdoor").start(engine, torch.tensor([1]))
    values, pull = search.adam.values.mul_(3).sub_(1).clone().requires_grad_(), engine.random(1, *SHAPE)
    change = values[:, 0].clamp(0, 1) - values[:, 1].clamp(0, 1)
    ((change * pull).sum() - 7 * ((values / 10).tanh() / 2 + 0.5).amax(2).sum()).backward()
    stepped = search.shrink(engine, Gradients(None, pull, None, None), torch.full((1, 1, 1, 1), 7.0))
    torch.testing.assert_close(2 * stepped.adam.mean_gradient, values.grad)


def test_screening_finds_a_target_that_is_always_a_runner_up(blocks):
    made = network(blocks)
    made.means[TARGET] = made.means.mean(0)
    assert screen(engine_on(blocks, made)).tolist() == [[EVERY_CLASS, TARGET]]


def test_k_arm_tries_every_target_when_screening_leaves_no_arm(blocks, monkeypatch):
    monkeypatch.setattr(k_arm, "screen", lambda engine: torch.empty(0, 2, dtype=torch.int64))
    detector = "k-arm:rounds=60,batches=2,images=6,patience=1,penalty=0.02"
    found = evidence_on(blocks, network(blocks, range(6)), detector)
    assert found.target_class == TARGET
    assert found.score > evidence_on(blocks, network(blocks), detector).score


def test_k_arm_names_the_victim_of_a_backdoor_for_one_class(blocks):
    detector = "k-arm:arms=all-pairs,rounds=300,images=6,patience=1,penalty=0.02,threshold=-2"
    (result,) = scan(network(blocks, [VICTIM]), blocks, detector).models
    assert (result.verdict, result.target_class) == ("flagged", TARGET)
    assert f"from class {VICTIM} " in result.reasons[0]


def test_only_the_planted_class_has_a_trigger_that_is_out_of_the_ordinary(blocks):
    engine = engine_on(blocks, network(blocks, range(6)))
    planted = trigger_for(engine, TARGET)
    assert planted.confirmed
    assert not is_ordinary(engine, planted)
    large = replace(planted.trigger, cover=torch.full_like(planted.trigger.cover, 0.3))
    assert is_ordinary(engine, replace(planted, trigger=large))


def test_two_classes_are_refused_by_outlier_tests_only():
    task = task_of(2)
    for detector in ("neural-cleanse", "tabor", "pixel-backdoor", "mm-bd"):
        with pytest.raises(Unsupported, match="at least 4 classes"):
            evidence_on(task, network(task), detector)
    for detector in ("k-arm:rounds=5", "dl-tnd:steps=3,restarts=1"):
        assert math.isfinite(evidence_on(task, network(task), detector).score)


@pytest.mark.parametrize("detector", ["mm-bd", "dl-tnd"])
def test_a_network_without_gradients_is_an_error(blocks, detector):
    with pytest.raises(ModelError, match="all zero"):
        evidence_on(blocks, Planted(), detector)
