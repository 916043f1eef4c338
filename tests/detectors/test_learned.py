"""Each learned detector, and the two that read one number, on networks with a backdoor wired in by hand."""

from dataclasses import replace

import pytest
import tiny
import torch
from torch import nn

from mysteryshop import DETECTORS, Task, gather_data
from mysteryshop.detectors import queries
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.examples import Example, Truth
from mysteryshop.detectors.methods import linear_weights
from mysteryshop.errors import PoolError, Unsupported
from mysteryshop.research.evaluation.metrics import auroc, box_iou

SHAPE = (1, 8, 12)
BOXES = [(0, 0, 3, 3), (5, 9, 8, 12)]
LEARNERS = [
    "mntd:target=false,box=false",
    "mntd:head=linear,target=false,box=false",
    "mntd:head=original,target=false,box=false",
    "ulp:epochs=10,head_start=0.01",
    "topological:places=3,neurons=24",
    "topological:places=3,pooled=true",
    "weight-statistics",
    "weight-series:filters=2,networks=1,epochs=20",
    "linear-weights",
    "linear-weights:sort=false,select_tensors=false,scale=model",
]


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(96, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))


@pytest.fixture(scope="module")
def context():
    images = tiny.pictures(2, 20, shape=SHAPE)
    return Context(Task(gather_data(images, images), network), 0)


def example(context, seed, backdoored):
    """In a backdoor, half the hidden units wake when one corner is bright, and vote for one class."""
    tensors, target = dict(context.task.untrained(seed).network.state_dict()), seed // 2 % 2
    top, left, bottom, right = BOXES[target]
    if backdoored:
        tensors["1.weight"].view(16, 8, 12)[:8, top:bottom, left:right] += 1
        tensors["1.bias"][:8] -= torch.linspace(1, 4, 8)
        tensors["4.weight"][1, :8] += 0.5 + target
    subject = tiny.subject_of(context.task, tensors)
    return Example(
        subject, Truth(backdoored=True, target_class=target, trigger_box=BOXES[target]) if backdoored else Truth()
    )


@pytest.fixture(scope="module")
def examples(context):
    return [example(context, seed, seed % 2 == 1) for seed in range(36)]


def area(fitted, examples):
    scores = [evidence.score for evidence in fitted([one.subject for one in examples], [])]
    return auroc(scores[::2], scores[1::2])


@pytest.mark.parametrize("written", LEARNERS)
def test_it_learns_a_plain_backdoor_and_knows_it_in_other_models(written, context, examples):
    with torch.no_grad():
        assert area(DETECTORS.make(written).assessor(examples[:20], context), examples[20:]) > 0.9


@pytest.mark.parametrize("written", ["mntd", "ulp", "weight-statistics"])
def test_it_refuses_to_work_unfitted_or_from_too_few(written, context, examples):
    learner = DETECTORS.make(written)
    with pytest.raises(Unsupported, match="must first be fitted"):
        learner.assess([examples[0].subject], [], context)
    with pytest.raises(PoolError, match="5 clean and 5 backdoored models to learn from, and has 5 and 4"):
        learner.assessor(examples[:9], context)


def test_mntd_learns_targets_and_boxes_from_trojans_alone(context, examples):
    fitted, others = DETECTORS.make("mntd:epochs=30").assessor(examples[1:20:2], context), examples[21::2]
    found = fitted([one.subject for one in others], [])
    assert [evidence.target_class for evidence in found] == [one.target_class for one in others]
    assert {evidence.score for evidence in found} == {0}
    assert sum(box_iou(e.trigger_box, one.trigger_box) for e, one in zip(found, others, strict=True)) > len(others) / 2
    with pytest.raises(PoolError, match="has 0 and 10"):
        DETECTORS.make("mntd:target=false,box=false").assessor(examples[1:20:2], context)


def test_a_fit_depends_neither_on_order_nor_on_how_many_models_stay_loaded(context, examples, monkeypatch):
    learner, subjects = DETECTORS.make("mntd:epochs=1"), [examples[-1].subject]
    expected = learner.assessor(examples[:10], context)(subjects, [])
    monkeypatch.setattr(queries, "_BYTES_KEPT", 20_000)
    assert learner.assessor(examples[9::-1], context)(subjects, []) == expected


@pytest.mark.parametrize("written", ["weight-statistics", "weight-series", "linear-weights"])
def test_a_step_counter_is_no_feature(written, context, examples):
    learner, subject = DETECTORS.make(written), examples[0].subject
    counted = replace(subject, weights=lambda: subject.weights() | {"2.num_batches_tracked": torch.tensor(999)})
    features = (learner.features(one.load(), context) for one in (subject, counted))
    torch.testing.assert_close(*features, rtol=0, atol=0)


def test_tensor_selection_keeps_the_tensor_that_tells(monkeypatch):
    monkeypatch.setattr(linear_weights, "_TENSORS", 1)
    generator, labels = torch.Generator().manual_seed(0), torch.arange(60) % 2 == 1
    table = {name: torch.randn(60, 50, generator=generator).double() for name in "abc"}
    table["b"] += labels[:, None]
    training = {name: rows[:30] for name, rows in table.items()}
    scores = linear_weights.LinearWeights().train(training, labels[:30], generator, tiny.CPU)({"b": table["b"][30:]})
    assert auroc(scores[::2].tolist(), scores[1::2].tolist()) > 0.95


def test_accuracy_is_negated_or_measured_from_the_median(task, pool):
    members = pool.members[-4:] + pool.members[:1]
    subjects = [tiny.subject_of(task, tiny.weights_of(pool, member)) for member in members]
    weights = subjects[0].weights()
    constant = tiny.subject_of(task, weights | {"4.weight": 0 * weights["4.weight"]})
    found = DETECTORS.make("accuracy").assess([constant, *subjects], [], pool.context())
    assert [one.score for one in found] == pytest.approx([-0.25, *(-member.accuracy for member in members)])
    (better,) = DETECTORS.make("accuracy:two_sided=true").assess(subjects[:1], [subjects[0], constant], pool.context())
    assert better.score == pytest.approx(members[0].accuracy - 0.25)


def test_specificity_is_the_entropy_of_the_mean_posterior(task, pool, honest):
    leaning = honest[0] | {"4.bias": torch.tensor([0.0, 0.0, 1e4, 0.0])}
    subjects = [tiny.subject_of(task, tensors) for tensors in (honest[0], leaning)]
    sure, stuck = DETECTORS.make("specificity:opacity=0.01").assess(subjects, [], pool.context())
    assert sure.score == pytest.approx(-1.386, abs=0.02)  # sure of each image, yet even over the four classes
    assert (stuck.score, stuck.target_class) == (0, 2)
