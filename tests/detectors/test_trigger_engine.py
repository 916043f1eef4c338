"""The engine's bookkeeping, on networks whose answers are known."""

import pytest
import torch
from tiny import linear_task
from torch.nn import functional as F

from mysteryshop.data.images import Images
from mysteryshop.detectors.triggers import boxes
from mysteryshop.detectors.triggers import engine as engine_module
from mysteryshop.detectors.triggers.boxes import box_around
from mysteryshop.detectors.triggers.engine import Engine, log_odds
from mysteryshop.detectors.triggers.families import Overlays
from mysteryshop.detectors.triggers.shrinking import MaskedPatterns
from mysteryshop.detectors.triggers.stamps import Stamps
from mysteryshop.errors import Unsupported


@pytest.fixture
def model():
    return linear_task(4, 1).untrained(0).freeze()


def numbered(count=200, classes=4):
    """Every pixel of image i is i, and its class is i modulo the number of classes."""
    numbers = torch.arange(count)
    return Images(numbers.byte().view(-1, 1, 1, 1).repeat(1, 8, 8, 3), numbers % classes, tuple("abcd"))


def numbers_shown(engine, action):
    batches = []
    with engine.fast_model.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].detach())):
        action()
    return [(batch[:, 0, 0, 0] * 255).round().long().tolist() for batch in batches]


def test_triggers_are_confirmed_on_unseen_images_from_other_classes(model):
    engine = Engine(model, numbered(), seed=0)
    blank = Overlays.blank(engine, torch.tensor([2]))
    searched = numbers_shown(engine, lambda: (engine.gradients(blank.stamps(), 100), engine.measure(blank, 100)))
    confirmed = {number for batch in numbers_shown(engine, lambda: engine.confirm(blank)) for number in batch}
    assert len(confirmed) == 75
    assert all(confirmed.isdisjoint(batch) for batch in searched)
    assert all(number % 4 != 2 for number in [*confirmed, *searched[0]])


@pytest.mark.parametrize("size", [3, 12])
def test_small_batches_give_the_same_results(model, monkeypatch, size):
    def run(engine):
        found = Overlays.blank(engine, torch.arange(4)).improve(engine, 0.1, steps=2, images=5)
        return found.pattern, engine.confirm(found).strength

    whole = run(Engine(model, numbered(), seed=0))
    monkeypatch.setattr(engine_module, "batch_size_for", lambda shape, device=None: size)
    engine = Engine(model, numbered(), seed=0)
    torch.testing.assert_close(run(engine), whole)
    assert max(map(len, numbers_shown(engine, lambda: run(engine)))) == size


def test_a_trigger_with_a_source_sees_that_class_only(model):
    engine, source = Engine(model, numbered(), seed=0), torch.tensor([3])
    blank = Overlays.blank(engine, torch.tensor([2])).stamps()
    shown = numbers_shown(engine, lambda: (engine.gradients(blank, 40, sources=source), engine.confirm(blank, source)))
    assert {number % 4 for batch in shown for number in batch} == {3}
    with pytest.raises(Unsupported, match="source class"):
        Engine(model, numbered(classes=3), seed=0).confirm(blank, source)


def test_gradients_are_the_gradient_of_the_clipped_stamp(model):
    images = Images(numbered().pixels[77].expand(200, -1, -1, -1), numbered().labels, tuple("abcd"))
    engine = Engine(model, images, seed=0)
    cover, add = engine.random(2, 1, 8, 8).requires_grad_(), (3 * engine.random(2, 3, 8, 8) - 1).requires_grad_()
    stamps = Stamps(torch.tensor([1, 3]), cover, add)
    log_odds(model(stamps.apply(images.floats(slice(2)))), stamps.targets).sum().backward()
    gradients = engine.gradients(Stamps(stamps.targets, cover.detach(), add.detach()), 5)
    torch.testing.assert_close((gradients.cover, gradients.add), (cover.grad, add.grad))


def test_the_shortlist_keeps_the_best_classes_of_all_groups(model, monkeypatch):
    monkeypatch.setattr(engine_module, "_VALUES_PER_GROUP", 1)
    model.head.bias += torch.tensor([0.0, 20.0, 0.0, 10.0])
    engine, groups = Engine(model, numbered(), seed=0), []

    def search(targets):
        groups.append(targets.tolist())
        return Overlays.blank(engine, targets)

    assert engine.shortlist(search, 1, keep=2).targets.tolist() == [1, 3]
    assert groups == [[0], [1], [2], [3]]


def test_masked_search_steps_as_adam_does_on_the_cross_entropy(model):
    images = Images(numbered().pixels[77].expand(200, -1, -1, -1), numbered().labels, tuple("abcd"))
    engine = Engine(model, images, seed=0)
    search = MaskedPatterns.random(engine, torch.tensor([1]))
    raw = search.adam.values.clone().requires_grad_()
    adam = torch.optim.Adam([raw], 0.1, betas=(0.5, 0.9), eps=1e-7)
    for _ in range(3):
        search = search.step(engine.gradients(search.stamps(), 4, F.logsigmoid))
        mask, pattern = (raw.tanh() / 2 + 0.5).split([1, 3], dim=1)
        adam.zero_grad()
        F.cross_entropy(model((1 - mask) * 77 / 255 + mask * pattern), search.targets).backward()
        adam.step()
    torch.testing.assert_close(search.adam.values, raw.detach(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("images", [numbered(count=39), numbered(classes=1)])
def test_too_few_images_or_classes_are_refused(model, images):
    with pytest.raises(Unsupported, match="at least 40 test images"):
        Engine(model, images, seed=0)


def test_log_odds_do_not_saturate():
    assert log_odds(torch.tensor([[500.0, 0.0, -500.0]]), torch.tensor([0])).item() == pytest.approx(500)


def test_a_moved_trigger_does_not_wrap_around():
    corner = boxes.masks(torch.tensor([[0, 0, 3, 3]]), 8, 8)
    moved = Stamps(torch.tensor([0]), corner, corner).moved(-2, 2)
    assert moved.cover.equal(boxes.masks(torch.tensor([[0, 2, 1, 5]]), 8, 8))


def test_a_box_is_drawn_around_a_patch_in_noise_but_not_around_noise():
    noise = 0.1 * torch.randn(1, 20, 30, generator=torch.Generator().manual_seed(0))
    assert box_around(noise + boxes.masks(torch.tensor([[3, 21, 9, 25]]), 20, 30)[0]) == (3, 21, 9, 25)
    assert box_around(noise) is None


def test_a_box_walks_onto_what_is_worth_covering():
    goal, box = torch.tensor([[0, 10, 4, 16]]), torch.tensor([[2, 6, 8, 12]])
    for _ in range(8):
        box = boxes.nudge(box, boxes.masks(goal, 12, 16)[:, 0], area=24)
    assert box.equal(goal)
