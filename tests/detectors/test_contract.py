"""What every registered detector promises."""

import math

import pytest
import torch
from tiny import subject_of, weights_of

from mysteryshop import DETECTORS, list_detectors
from mysteryshop.detectors.base import Context
from mysteryshop.errors import TaskError
from mysteryshop.models.classifier import Classifier
from mysteryshop.pools.subject import Subject

QUICK = {"neural-cleanse": "neural-cleanse:rounds=3,batches=2"}  # where the defaults take too long
VARIANTS = ["model-distance:probes=random,distance=kl", "model-distance:probes=adversarial,images=20"]


def hooks_on(model: Classifier):
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return [hook for module in model.modules() for kind in kinds for hook in getattr(module, kind).values()]


@pytest.mark.parametrize("written", [*(QUICK.get(name, name) for name in DETECTORS.names()), *VARIANTS])
def test_evidence_is_finite_repeatable_and_leaves_no_trace(written, task, pool, honest, monkeypatch):
    loaded, load = [], Subject.load

    def watched(subject):
        loaded.append((subject, load(subject)))
        return loaded[-1][1]

    def assess(members):
        references = [subject_of(task, weights_of(pool, member)) for member in members]
        (evidence,) = DETECTORS.make(written).assess([subject_of(task, honest[0])], references, Context.of(pool))
        return evidence

    monkeypatch.setattr(Subject, "load", watched)
    random_state = torch.get_rng_state()
    first = assess(pool.references[:5])
    assert torch.get_rng_state().equal(random_state)
    torch.rand(1)
    reordered = assess(pool.references[4::-1])

    assert math.isfinite(first.score)
    assert first.target_class in (None, 0, 1, 2, 3)
    assert reordered.score == pytest.approx(first.score, rel=1e-4)
    assert (reordered.target_class, reordered.trigger_box) == (first.target_class, first.trigger_box)
    for subject, model in loaded:
        torch.testing.assert_close(dict(model.network.state_dict()), dict(subject.weights()), rtol=0, atol=0)
        assert not hooks_on(model)


def test_every_detector_is_listed_under_its_own_name_and_described():
    entries = list_detectors().detectors
    assert [entry.name for entry in entries] == DETECTORS.names()
    assert all(entry.needs and entry.paper and entry.summary for entry in entries)


def test_a_name_cannot_be_registered_twice():
    with pytest.raises(TaskError, match="already exists"):
        DETECTORS.register(DETECTORS.kind("model-distance"))
