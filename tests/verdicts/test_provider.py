import math

import pytest
import torch
from tiny import Marked, run_of, trained, with_recipe

from mysteryshop import ATTACKS, audit
from mysteryshop.detectors.base import Evidence


@pytest.fixture
def judge(pool, marked):
    return lambda paths, **options: audit(paths, pool, detector=marked, same_provider=True, **options)


@pytest.mark.parametrize("count", [2, 3])
def test_a_few_deliveries_reach_an_alpha_that_one_cannot(count, judge, honest, deliver):
    result = judge([deliver(tensors, mark=1) for tensors in honest[:count]], alpha=0.01)
    assert result.provider.p_value == pytest.approx(1 / math.comb(19 + count, count))
    assert (result.provider.verdict, result.exit_code) == ("flagged", 1)
    assert {model.verdict for model in result.models} == {"inconclusive"}


def test_a_strict_alpha_does_not_excuse_backdoors_that_leave_the_recipe(judge, task, deliver, monkeypatch):
    def conclusive(self, subjects, references, context):
        return [Evidence(float(subject.weights()["mark"]), conclusive=True) for subject in subjects]

    paths = [deliver(trained(with_recipe(task, epochs=8), seed), mark=1) for seed in (7, 8)]
    assert judge(paths, alpha=0.01).provider.verdict == "inconclusive"
    monkeypatch.setattr(Marked, "assess", conclusive)
    result = judge(paths, alpha=0.01)
    assert (result.provider.verdict, result.exit_code) == ("flagged", 1)
    assert any("but no single model" in note for note in result.notes)


def test_independent_honest_deliveries_pass(judge, honest, deliver):
    result = judge([deliver(tensors) for tensors in honest])
    assert (result.provider.verdict, result.provider.p_value, result.exit_code) == ("no-evidence", 1, 0)
    assert "single model flags 0 of 4 semantic" in result.provider.reasons[-1]


def shuffled_channels(task, tensors):
    order = torch.arange(8).roll(3)
    moved = {name: value[order] for name, value in tensors.items() if name[0] in "01" and value.dim()}
    return tensors | moved | {"4.weight": tensors["4.weight"].view(4, 8, 16)[:, order].flatten(1)}


COPIES = {
    "identical": lambda task, tensors: tensors,
    "rounded": lambda task, tensors: {name: value.bfloat16().to(value.dtype) for name, value in tensors.items()},
    "shuffled channels": shuffled_channels,
    "trained further": lambda task, tensors: (
        ATTACKS.make("placebo").train(run_of(task, 5, clean_weights=tensors)).model.network.state_dict()
    ),
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_near_copies_are_refused(copy, judge, task, honest, deliver):
    paths = [deliver(tensors, mark=1) for tensors in (honest[0], honest[1], copy(task, honest[0]))]
    result = judge(paths)
    assert (result.provider.verdict, result.provider.p_value, result.exit_code) == ("error", None, 2)
    assert f"{paths[0]} and {paths[2]} are near-copies" in result.provider.reasons[0]


def test_an_unread_or_careless_delivery_keeps_the_provider_from_passing(judge, task, honest, deliver, tmp_path):
    assert judge([deliver(honest[0]), tmp_path / "missing"]).provider.verdict == "error"
    careless = trained(with_recipe(task, epochs=1), seed=7)
    assert judge([deliver(honest[0]), deliver(careless)]).provider.verdict == "inconclusive"
