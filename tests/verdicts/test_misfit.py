import json
import re
from dataclasses import replace

import pytest
import torch
from tiny import linear_task, subject_of, trained, weights_of, with_recipe

from mysteryshop import audit, import_pool
from mysteryshop.pools.build import accuracy_of
from mysteryshop.verdicts.misfit import find_misfit

WIRINGS = {
    "0 to 255": {"std": 1 / 255},
    "ImageNet": {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "Caffe": {"mean": (0.485, 0.456, 0.406), "std": 1 / 255},
}


def reason_for(tensors, pool, deliver):
    (result,) = audit(deliver(tensors), pool).models
    assert result.verdict == "inconclusive"
    return result.reasons[0]


def in_bgr(tensors):
    return tensors | {"0.weight": tensors["0.weight"].flip(1)}


def reordered(tensors, order, head):
    return tensors | {name: tensors[name][order] for name in (f"{head}.weight", f"{head}.bias")}


def nearest_mean(task):
    """Weights for a linear task that need no training."""
    train = task.data.train
    sums = torch.zeros(len(task.classes), 192).index_add(0, train.labels, train.floats().flatten(1))
    means = sums / train.labels.bincount()[:, None]
    return {"1.weight": means, "1.bias": -means.square().sum(1) / 2}


@pytest.mark.parametrize("wiring", WIRINGS.values(), ids=WIRINGS)
def test_the_named_normalisation_restores_the_accuracy(wiring, task, pool, deliver):
    tensors = trained(replace(task, **wiring))
    reason = reason_for(tensors, pool, deliver)
    mean, std = map(json.loads, re.search(r"mean = (\[.*?\]), std = (\[.*?\])", reason).groups())
    assert accuracy_of(replace(task, mean=mean, std=std).with_weights(tensors), task) > 0.9
    assert not re.search("BGR|class order", reason)


def test_bgr_is_named_alone(pool, honest, deliver):
    assert reason_for(in_bgr(honest[0]), pool, deliver).endswith("% with the channel order BGR.")


def test_a_failed_run_among_the_references_does_not_hide_wrong_wiring(task, pool, honest, deliver, tmp_path):
    runs = [task.template.state_dict(), *(weights_of(pool, member) for member in pool.references[:4])]
    (tmp_path / "labels.csv").write_text("\n".join(["path,backdoored", *(f"{deliver(run).name},0" for run in runs)]))
    with_failure = import_pool(task, tmp_path / "labels.csv", tmp_path / "pool", alpha=0.2, seed=0)
    assert "BGR" in reason_for(in_bgr(honest[0]), with_failure, deliver)


def test_several_faults_are_named_together(task, pool, deliver):
    reason = reason_for(reordered(in_bgr(trained(replace(task, std=1 / 255))), [1, 2, 0, 3], "4"), pool, deliver)
    assert re.search(r"0 to 255.*BGR.*permutation \[1, 2, 0, 3\]", reason)


def test_classes_sorted_as_text_are_recognised():
    task, order = linear_task(12, 10), sorted(range(12), key=str)
    reason = find_misfit(subject_of(task, reordered(nearest_mean(task), order, "1")), 1.0)
    assert f"(sorted as text), the permutation {order}" in reason


def test_among_many_classes_the_moved_ones_are_named():
    task = linear_task(100, 4)
    reason = find_misfit(subject_of(task, reordered(nearest_mean(task), [*range(70), *range(71, 100), 70], "1")), 1.0)
    assert "order: output 70 for 71, output 71 for 72," in reason


@pytest.mark.parametrize("seed", range(4))
def test_a_careless_or_untrained_model_is_given_no_setting(seed, task, pool):
    expected = min(member.accuracy for member in pool.references)
    careless = trained(with_recipe(task, epochs=2, learning_rate=0.002), seed)
    for tensors in (careless, task.untrained(seed).network.state_dict()):
        assert find_misfit(subject_of(task, tensors), expected) is None


def test_a_random_model_is_given_no_class_order_where_some_order_suits_any_model():
    task = linear_task(200, 2, noise=2.0)
    weight = torch.randn(200, 192, generator=torch.Generator().manual_seed(0))
    assert find_misfit(subject_of(task, {"1.weight": weight, "1.bias": -weight.sum(1) / 2}), 0.6) is None
