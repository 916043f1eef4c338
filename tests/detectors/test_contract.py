"""What every registered detector promises."""

import math
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from single_precision import DEVICE, SinglePrecisionDevice
from tiny import CPU, RECIPE, pictures, subject_of, trained, weights_of
from torch import nn

from mysteryshop import DETECTORS, Task, evaluate, gather_data, list_detectors
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.examples import Example, Truth
from mysteryshop.detectors.learner import Learner
from mysteryshop.errors import ModelError, PoolError, TaskError, Unsupported
from mysteryshop.models.access import Access
from mysteryshop.models.classifier import Classifier
from mysteryshop.pools.build import build_pool
from mysteryshop.runtime.subject import Subject
from mysteryshop.runtime.workers import Workers
from mysteryshop.verdicts.rank_test import RankTest
from mysteryshop.verdicts.scorer import bind

QUICK = {  # where the defaults take too long
    "class-evidence": "class-evidence:images=100",
    "neural-cleanse": "neural-cleanse:rounds=3,batches=2",
    "tabor": "tabor:rounds=3,batches=2",
    "k-arm": "k-arm:rounds=10",
    "pixel-backdoor": "pixel-backdoor:rounds=3,batches=2",
    "abs": "abs:steps=3,batch=4,images=4",
    "ex-ray": "ex-ray:steps=2,images=4,mask_steps=3",
    "df-tnd": "df-tnd:steps=3",
    "dl-tnd": "dl-tnd:steps=3,restarts=2",
    "mm-bd": "mm-bd:steps=3,starts=4",
    "strip": "strip:overlays=3",
    "modeldiff": "modeldiff:steps=3",
    "ulp": "ulp:epochs=2",
    "mntd": "mntd:epochs=1",
    "topological": "topological:places=2,neurons=8",
    "weight-series": "weight-series:filters=2,networks=1,epochs=2",
}
VARIANTS = [
    "model-distance:probes=random,distance=kl",
    "model-distance:probes=adversarial,images=20",
    "class-evidence:images=100,search_classes=0",
    "soda:depth=1",
    "df-tnd:steps=3,seeds=noise,score=outlier",
    "scale-up:probes=train,noise=0.02,aggregate=std",
]
EVERY = [QUICK.get(name, name) for name in DETECTORS.names()]
DOCS = Path(__file__).parents[2] / "docs"


def needing(need):
    return [written for written in EVERY if need in DETECTORS.make(written).needs]


class Transformer(nn.Module):
    """Tokens, attention and residual sums, with neither a convolution nor batch normalisation."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(10, 8), nn.Linear(8, 5)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)

    def forward(self, images):
        return self.head(self.block(self.embed(images[:, 0])).mean(1))


class Detached(nn.Sequential):
    def forward(self, images):
        return super().forward(images).detach()


class Rounded(nn.Sequential):
    def forward(self, images):
        return super().forward((255 * images).round() / 255)


def dense(kind, classes):
    return lambda: kind(nn.Flatten(), nn.Linear(60, 8), nn.ReLU(), nn.Linear(8, classes))


def setting_of(architecture, classes, *, train=True):
    """Eleven models of a non-square greyscale task, and its context."""
    task = Task(
        gather_data(*(pictures(classes, 30, shape=(1, 6, 10), seed=seed) for seed in (0, 1))), architecture, RECIPE
    )
    models = [trained(task, seed) if train else task.untrained(seed).network.state_dict() for seed in range(11)]
    return models, Context(task, 0)


@pytest.fixture(scope="module")
def unusual():
    return {
        "transformer": setting_of(Transformer, 5),
        "two classes": setting_of(dense(nn.Sequential, 2), 2),
        "no layers": setting_of(lambda: nn.Sequential(nn.Conv2d(1, 4, (6, 10)), nn.Flatten()), 4),
        "detached": setting_of(dense(Detached, 4), 4, train=False),
        "rounded": setting_of(dense(Rounded, 4), 4, train=False),
    }


def planted(place):
    return Truth(backdoored=True, target_class=place % 2, trigger_box=(0, 0, 2, 2))


def evidence_from(written, models, context, order=1):
    """On the first of the models. The others are references, or examples of which every second counts as backdoored."""
    detector = DETECTORS.make(written)
    suspect, *others = (subject_of(context.task, tensors) for tensors in models)
    context = Context(context.task, context.secret, context.outside_groups)  # which remembers nothing
    examples = [Example(subject, planted(place) if place % 2 else Truth()) for place, subject in enumerate(others)]
    (evidence,) = detector.assessor(examples[::order], context)([suspect], others[:5][::order])
    _, height, width = context.task.data.shape
    assert math.isfinite(evidence.score)
    assert evidence.target_class in (None, *range(len(context.task.classes)))
    if evidence.trigger_box:
        top, left, bottom, right = evidence.trigger_box
        assert 0 <= top < bottom <= height
        assert 0 <= left < right <= width
    return evidence


def hooks_on(model: Classifier):
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return [hook for module in model.modules() for kind in kinds for hook in getattr(module, kind).values()]


@pytest.mark.parametrize("written", [*EVERY, *VARIANTS])
def test_evidence_is_finite_repeatable_and_leaves_no_trace(written, task, pool, honest, monkeypatch):
    loaded, load = [], Subject.load

    def watched(subject):
        loaded.append((subject, load(subject)))
        return loaded[-1][1]

    monkeypatch.setattr(Subject, "load", watched)
    models = [honest[0], *(weights_of(pool, member) for member in pool.references[:10])]
    originals = [{name: tensor.clone() for name, tensor in tensors.items()} for tensors in models]
    random_state = torch.get_rng_state()
    first = evidence_from(written, models, pool.context())
    assert torch.get_rng_state().equal(random_state)
    torch.rand(1)
    reordered = evidence_from(written, models, pool.context(), order=-1)

    assert reordered.score == pytest.approx(first.score, rel=1e-4)
    assert (reordered.target_class, reordered.trigger_box) == (first.target_class, first.trigger_box)
    torch.testing.assert_close(models, originals, rtol=0, atol=0)
    for subject, model in loaded:
        torch.testing.assert_close(dict(model.network.state_dict()), dict(subject.weights()), rtol=0, atol=0)
        assert not hooks_on(model)


@pytest.mark.parametrize("written", [*EVERY, *VARIANTS])
def test_it_puts_no_float64_on_the_models_device(written, pool, monkeypatch):
    monkeypatch.setattr("tiny.CPU", DEVICE)
    with SinglePrecisionDevice() as device:
        evidence_from(written, [weights_of(pool, member) for member in pool.references[:11]], pool.context())
    assert device.used
    assert not device.faults


@pytest.mark.parametrize("written", EVERY)
def test_an_audit_gives_a_model_the_same_score_as_the_suspect_and_as_a_reference(written, pool):
    scorer = bind(DETECTORS.make(written), pool, 19, Workers(CPU))
    members = [pool.example(member, CPU) for member in pool.references]
    taught = [replace(one, truth=planted(place)) if place % 2 else one for place, one in enumerate(members[4:14])]
    test = RankTest(replace(scorer, learnt_from=taught if scorer.detector.fewest_examples else []), 0.25)
    first, *others = members[:4]
    scores = test.compare(first.subject, others)
    as_reference = [scores.evidence.score, *scores.reference_scores]
    for place, suspect in enumerate(members[:4]):
        judged = test.compare(suspect.subject, [one for one in reversed(members[:4]) if one is not suspect])
        assert judged.evidence.score == as_reference[place]
    # That alone would hold for a detector that favours a place, since an audit shuffles the cohort.
    cohort = [one.subject for one in reversed(members[:4])]
    assert [one.score for one in test.scorer.assess(cohort, cohort)] == pytest.approx(
        as_reference[::-1], rel=1e-3, abs=1e-6
    )


@pytest.mark.parametrize(
    "written", [one for one in (*EVERY, *VARIANTS) if DETECTORS.make(one).access == Access.OUTPUTS]
)
def test_one_that_needs_only_outputs_scores_a_function_as_it_does_the_weights(written, task, honest):
    suspect, *others = (subject_of(task, tensors) for tensors in honest)
    subjects = (suspect, Subject.of_function(suspect.load(), task))
    found = [DETECTORS.make(written).assess([one], others, Context(task, 0))[0].score for one in subjects]
    assert found[1] == pytest.approx(found[0], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("written", EVERY)
def test_it_runs_on_a_transformer_for_non_square_grey_images(written, unusual):
    assert math.isfinite(evidence_from(written, *unusual["transformer"]).score)


@pytest.mark.parametrize("written", EVERY)
def test_with_two_classes_only_the_outlier_tests_refuse(written, unusual):
    if DETECTORS.make(written).name in ("neural-cleanse", "tabor", "pixel-backdoor", "mm-bd", "soda"):
        with pytest.raises(Unsupported, match="classes"):
            evidence_from(written, *unusual["two classes"])
    else:
        assert math.isfinite(evidence_from(written, *unusual["two classes"]).score)


@pytest.mark.parametrize("written", EVERY)
def test_without_inner_layers_or_a_linear_head_it_refuses_if_it_needs_them(written, unusual):
    if written in needing("inner layers"):
        with pytest.raises(Unsupported, match="layer"):
            evidence_from(written, *unusual["no layers"])
    else:
        assert math.isfinite(evidence_from(written, *unusual["no layers"]).score)


@pytest.mark.parametrize("written", needing("gradients"))
@pytest.mark.parametrize(("network", "error"), [("detached", Unsupported), ("rounded", ModelError)])
def test_without_gradients_it_refuses_and_gives_no_low_score(written, network, error, unusual):
    with pytest.raises(error, match="gradient"):
        evidence_from(written, *unusual[network])


@pytest.mark.parametrize("written", needing("references"))
def test_too_few_references_are_refused(written, task, tmp_path):
    small = build_pool(task, tmp_path, clean=1, backdoored=0, seed=0, workers=1, device="cpu")
    with pytest.raises(PoolError, match="clean"):
        evaluate(small, written, device="cpu")


@pytest.mark.parametrize("written", needing("labelled models"))
def test_a_learner_refuses_too_few_labelled_models_and_never_scores_unfitted(written, unusual):
    models, context = unusual["two classes"]
    with pytest.raises(PoolError, match="to learn from"):
        evidence_from(written, models[:4], context)
    with pytest.raises(Unsupported, match="fitted"):
        DETECTORS.make(written).assess([subject_of(context.task, models[0])], [], context)


def test_every_detector_is_listed_under_its_own_name_and_described():
    entries = list_detectors().detectors
    assert [entry.name for entry in entries] == DETECTORS.names()
    for entry in entries:
        assert entry.needs
        assert entry.paper
        assert entry.summary
        assert ("labelled models" in entry.needs) == issubclass(DETECTORS.kind(entry.name), Learner)
        written = ",".join(f"{key}={value}" for key, value in entry.settings.items())
        assert DETECTORS.make(f"{entry.name}:{written}") == DETECTORS.make(entry.name)


def test_the_table_in_the_docs_follows_the_registry():
    rows = re.findall(r"^\| \[`([\w-]+)`\]\((\S+)\) \| (.*) \|$", (DOCS / "detectors.md").read_text(), re.MULTILINE)
    found = {name: ((DOCS / link).resolve().parts[-2:], cells) for name, link, cells in rows}
    assert found == {
        entry.name: (
            Path(sys.modules[DETECTORS.kind(entry.name).__module__].__file__).parts[-2:],
            f"{', '.join(entry.needs)} | {'yes' if entry.scan else 'no'} | {entry.paper}",
        )
        for entry in list_detectors().detectors
    }
    assert all((DOCS / link).is_file() for _, link, _ in rows)


def test_a_name_cannot_be_registered_twice():
    with pytest.raises(TaskError, match="already exists"):
        DETECTORS.register(DETECTORS.kind("model-distance"))
