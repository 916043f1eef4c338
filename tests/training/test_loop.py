import math
from dataclasses import replace
from itertools import islice, product

import pytest
import torch
from tiny import RECIPE, trained, with_recipe
from torch import nn
from torch.nn import functional as F

from mysteryshop.models.checkpoints import weights_digest
from mysteryshop.train_script import augment, learning_rate_at, perturb, shuffled_indices, steps_per_epoch, train_steps
from mysteryshop.training.recipe import Adversarial


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(("padding", "flip", "channels"), [(2, True, 3), (1, False, 1), (0, True, 3), (0, False, 3)])
def test_each_image_gets_its_own_crop_and_flip_and_all_occur(padding, flip, channels):
    pixels = torch.randint(1, 256, (600, 5, 7, channels), generator=seeded(), dtype=torch.uint8)
    choices = list(product(range(2 * padding + 1), range(2 * padding + 1), {False, flip}))

    def reference(image, top, left, mirrored):
        crop = F.pad(image, (0, 0, *[padding] * 4))[top : top + 5, left : left + 7]
        return crop.flip(1) if mirrored else crop

    used = {
        next((choice for choice in choices if result.equal(reference(image, *choice))), None)
        for image, result in zip(pixels, augment(pixels, padding, flip, seeded(1)), strict=True)
    }
    assert used == set(choices)


def test_every_epoch_is_a_fresh_shuffle_of_every_image():
    first, second = torch.cat(list(islice(shuffled_indices(22, 5, seeded()), 10))).view(2, 22).tolist()
    assert sorted(first) == sorted(second) == list(range(22))
    assert first != second


def test_a_last_batch_of_one_image_is_left_out():
    assert [steps_per_epoch(count, 5) for count in (3, 20, 21, 22)] == [1, 4, 4, 5]
    assert {len(batch) for batch in islice(shuffled_indices(21, 5, seeded()), 12)} == {5}


def test_the_rate_rises_linearly_and_then_follows_the_schedule():
    def rates(**changes):
        recipe = RECIPE.model_copy(update={"learning_rate": 1.0, **changes})
        return [learning_rate_at(step, 8, recipe) for step in range(8)]

    assert rates(warmup=0.5, schedule="constant") == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]
    assert rates(warmup=0.5) == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)
    assert rates() == pytest.approx([math.cos(math.pi * step / 16) ** 2 for step in range(8)])


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        ("adam", torch.optim.Adam, {}),
        ("adamw", torch.optim.AdamW, {}),
    ],
)
def test_the_loop_equals_a_textbook_one(name, kind, settings, task):
    recipe = RECIPE.model_copy(update={"optimizer": name, "weight_decay": 0.1, **settings})
    train = task.data.train
    batches = [(train.floats(part), train.labels[part]) for part in torch.arange(len(train)).split(50)]
    ours, textbook = task.untrained(0), task.untrained(0)
    for model in (ours, textbook):
        model.network[0].bias.requires_grad_(False)  # before BatchNorm its gradient is rounding, which Adam magnifies
    train_steps(ours, iter(batches), len(batches), recipe)

    optimizer = kind(textbook.parameters(), recipe.learning_rate, weight_decay=0.1, **settings)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for images, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(textbook(images), labels).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(ours.state_dict(), textbook.state_dict(), atol=1e-4, rtol=1e-4)
    assert not ours.training


def test_pgd_stays_in_its_ball_and_among_images_and_raises_the_loss(task, honest):
    model, images, labels = task.with_weights(honest[0]), task.data.test.floats(), task.data.test.labels
    moved = perturb(model, images, labels, Adversarial(epsilon=0.03, steps=10, step_size=0.02))
    assert float((moved - images).abs().max()) == pytest.approx(0.03, abs=1e-6)
    assert (float(moved.min()), float(moved.max())) == (0, 1)
    assert F.cross_entropy(model(moved), labels) > 1.5 * F.cross_entropy(model(images), labels)


def test_adversarial_training_perturbs_in_eval_mode_and_learns_from_the_perturbed_images():
    seen = []
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    model.register_forward_pre_hook(lambda module, inputs: seen.append((module.training, inputs[0].detach())))
    images = torch.full((3, 1, 2, 2), 0.5)
    recipe = RECIPE.model_copy(update={"adversarial": Adversarial(epsilon=0.1, steps=2, step_size=0.2)})
    train_steps(model, iter([(images, torch.tensor([0, 1, 0]))]), 1, recipe)
    assert [training for training, _ in seen] == [False, False, True]
    torch.testing.assert_close((seen[-1][1] - images).abs(), torch.full_like(images, 0.1))


def test_a_seed_decides_the_model(task):
    augmented = with_recipe(task, epochs=1, crop_padding=1, flip=True)
    first, again, other = (weights_digest(trained(augmented, seed)) for seed in (0, 0, 1))
    assert first == again != other


def test_fine_tuning_starts_from_the_given_weights(task, honest, deliver):
    tuning = replace(with_recipe(task, epochs=1, learning_rate=1e-3), start_from=str(deliver(honest[0])))
    change = (trained(tuning, seed=9)["4.weight"] - honest[0]["4.weight"]).norm()
    assert 0 < change < 0.05 * (honest[1]["4.weight"] - honest[0]["4.weight"]).norm()
