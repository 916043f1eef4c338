"""Crops from a margin, the best validation epoch and extra images."""

from dataclasses import replace
from itertools import islice

import pytest
import torch
from tiny import CPU, RECIPE, edit, pictures, with_recipe, write_outside
from torch import nn

from mysteryshop import ATTACKS, audit, build_pool, gather_data, load_task
from mysteryshop.data.images import to_pixels
from mysteryshop.errors import TaskError
from mysteryshop.train_script import Feed


def numbered(count, first=0):
    """Images of one pixel, which holds their number, as their label does."""
    numbers = torch.arange(first, first + count)
    return numbers.byte().view(-1, 1, 1, 1), numbers


def feed_of(own, extra=None, margin=0, **changes):
    return Feed(own, extra, margin, RECIPE.model_copy(update=changes), torch.Generator().manual_seed(0), CPU)


def test_crops_reach_all_of_the_margin_and_no_further():
    image = torch.arange(1, 31, dtype=torch.uint8).view(1, 5, 6, 1)
    crops = to_pixels(feed_of((image, torch.zeros(1)), margin=1).prepare(image.expand(200, -1, -1, -1)))
    windows = [image[0, top : top + 3, left : left + 4] for top in range(3) for left in range(3)]
    assert torch.equal(crops.unique(dim=0), torch.stack(windows))


def test_validation_images_are_never_trained_on():
    feed = feed_of(numbered(50), batch_size=10, validation=0.2)
    seen = torch.cat([labels for _, labels in islice(feed.batches(), feed.per_epoch)])
    assert len(seen) == 40
    assert sorted(seen.tolist() + feed.validation.tolist()) == list(range(50))


def test_extra_images_fill_their_share_of_each_batch_and_leave_the_epoch_as_long():
    feed = feed_of(numbered(60), numbered(100, first=100), batch_size=10, extra_share=0.7)
    images, labels = map(torch.stack, zip(*islice(feed.batches(), 20), strict=True))
    assert feed.steps() == 6
    assert torch.equal((images * 255).round().view(20, 10).long(), labels)
    assert sorted(labels[:, :3].flatten().tolist()) == list(range(60))
    assert labels[:, 3:].min() >= 100


def test_the_best_validation_epoch_is_kept():
    pixels, labels = map(torch.from_numpy, pictures(2, 40, noise=0.05))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(192), nn.Linear(192, 2))
    feed = feed_of((pixels, labels), epochs=4, batch_size=6, validation=0.25, schedule="constant")

    def misleading_after_two_epochs():
        for step, (images, targets) in enumerate(feed.batches()):
            assert model.training
            yield images, targets if step < 2 * feed.per_epoch else 1 - targets

    feed.train(model, misleading_after_two_epochs())
    assert feed.count_correct(model) == 20
    assert model[1].num_batches_tracked == 2 * feed.per_epoch


def test_every_attack_and_an_audit_take_the_new_keys(task, tmp_path):
    train, test, extra = (pictures(4, 20, shape=(3, 10, 14), seed=seed) for seed in range(3))
    data = gather_data(train, test, pictures(4, 12, kinds=1), size=8, resize=12, extra=extra)
    recipe = task.recipe.model_copy(update={"epochs": 2, "validation": 0.1, "extra_share": 0.5})
    attacks = ATTACKS.names()
    pool = build_pool(
        replace(task, data=data, recipe=recipe), tmp_path, clean=3, backdoored=len(attacks), attacks=attacks, workers=1
    )
    assert {member.attack for member in pool.members} == {None, *attacks}
    assert audit(tmp_path / "members/semantic-0000.safetensors", pool, alpha=0.25).models[0].p_value


def test_a_pool_notices_other_extra_images(task_file):
    edit(task_file, "[model]", 'extra = "more/outside.npz"\nclasses = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]\n[model]')
    edit(task_file, "epochs", "extra_share = 0.5\nepochs")
    (task_file.parent / "more").mkdir()
    identities = []
    for seed in (3, 4):
        write_outside(task_file.parent / "more", seed)
        identities.append(load_task(task_file).identity["training data"])
    assert identities[0] != identities[1]


def test_extra_images_and_their_share_go_together(task):
    with pytest.raises(TaskError, match="go together"):
        with_recipe(task, extra_share=0.5)
    with pytest.raises(TaskError, match="go together"):
        replace(task, data=replace(task.data, extra=task.data.test))
