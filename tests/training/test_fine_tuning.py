"""The recipe's settings for fine-tuning, against PyTorch's own."""

from copy import deepcopy
from itertools import islice

import pytest
import torch
from tiny import run_of, trained, with_recipe
from torch.nn import functional as F

from mysteryshop import build_pool
from mysteryshop.errors import TaskError
from mysteryshop.train_script import resized_crops, train_steps


def test_smoothing_clipping_a_linear_schedule_and_spared_biases_are_a_plain_loops(task):
    settings = {"label_smoothing": 0.1, "clip_gradients": 0.3, "schedule": "linear", "decay_norms_and_biases": False}
    run = run_of(with_recipe(task, optimizer="adamw", momentum=0, weight_decay=0.5, learning_rate=0.02, **settings))
    ours, batches = run.untrained(), list(islice(run.batches(), 8))
    plain = deepcopy(ours).train()
    train_steps(ours, iter(batches), 8, run.recipe)

    groups = [
        {"params": [one for one in plain.parameters() if (one.dim() > 1) == decays], "weight_decay": 0.5 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 8)
    for images, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(plain(images), labels, label_smoothing=0.1).backward()
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.3) > 0.3
        optimizer.step()
        schedule.step()
    # The bias before BatchNorm has no gradient but rounding, which Adam magnifies.
    for name in ("0.weight", "1.weight", "1.bias", "4.weight", "4.bias"):
        torch.testing.assert_close(*(model.network.get_parameter(name) for model in (ours, plain)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("layers", "moved"), [(("4",), {"4.weight", "4.bias"}), (("1.b*", "4.weight"), {"1.bias", "4.weight"})]
)
def test_only_the_layers_that_are_named_train(layers, moved, task):
    probe = with_recipe(task, train_only=layers, weight_decay=0.1)
    start, end = dict(run_of(probe).untrained().network.named_parameters()), trained(probe)
    assert {name for name, before in start.items() if not before.equal(end[name])} == moved


def test_a_layer_that_is_not_there_is_refused_before_any_training(task, tmp_path):
    with pytest.raises(TaskError, match=r"names 'head', which the network does not train\. Choose from: 0, 1, 4"):
        build_pool(with_recipe(task, train_only=("head",)), tmp_path / "pool")
    assert not (tmp_path / "pool").exists()


def test_resized_crops_stay_inside_the_image_and_cover_the_areas_that_are_asked_for():
    places = (torch.arange(64) + 0.5) / 64
    ramps = torch.stack(torch.meshgrid(places, places, indexing="ij")).expand(500, -1, -1, -1)
    crops = resized_crops(ramps, 0.3, torch.Generator().manual_seed(0))
    # From the inner half, where a crop that left the image would not have been clamped yet, and from the whole.
    inner = torch.stack([crops[:, 0, 48, 0] - crops[:, 0, 16, 0], crops[:, 1, 0, 48] - crops[:, 1, 0, 16]], 1) * 2
    whole = (crops.amax((2, 3)) - crops.amin((2, 3))) * 64 / 63
    torch.testing.assert_close(whole, inner, atol=0.01, rtol=0)
    areas, shapes = inner.prod(1), inner[:, 0] / inner[:, 1]
    assert [areas.min(), areas.mean(), areas.max()] == pytest.approx([0.3, 0.65, 1], abs=0.02)
    assert [shapes.min(), shapes.max()] == pytest.approx([3 / 4, 4 / 3], abs=0.02)
