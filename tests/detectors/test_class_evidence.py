from dataclasses import replace

import pytest
import torch
from tiny import run_of, subject_of, weights_of

from mysteryshop import ATTACKS, audit
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.methods import class_evidence
from mysteryshop.detectors.methods.class_evidence import ClassEvidence
from mysteryshop.detectors.standardise import standardise
from mysteryshop.models.residuals import Novelty, Residuals

IMAGES = 1000


class Simulated:
    """A model whose logits are a shared signal plus its own noise, then `change`."""

    def __init__(self, seed, classes, change=lambda logits, generator: logits):
        self.digest, self.seed, self.classes, self.change = f"{seed}", seed, classes, change

    def logits(self, probes):
        place = sum(probes.key.encode())
        signal = 3 * torch.randn(IMAGES, self.classes, generator=torch.Generator().manual_seed(place))
        generator = torch.Generator().manual_seed(place + 100_000 * (1 + self.seed))
        return self.change(signal + 0.5 * torch.randn(signal.shape, generator=generator), generator)


def pull_into(*targets):
    def change(logits, generator):
        logits[:, targets] += 4 * (torch.rand(IMAGES, len(targets), generator=generator) < 0.03)
        return logits

    return change


def assess_simulated(task, classes, change):
    cohort = [Simulated(0, classes, change), *(Simulated(seed, classes) for seed in range(1, 20))]
    own, *others = ClassEvidence(images=100, triggers=False).assess(cohort, cohort, Context(task, secret=0))
    return own, max(other.score for other in others)


@pytest.mark.parametrize("classes", [2, 10, 100])
def test_the_class_that_gains_images_is_named(classes, task):
    own, highest_reference = assess_simulated(task, classes, pull_into(1))
    assert own.reaches_bar
    assert own.score > highest_reference
    assert own.target_class == 1
    assert sum(own.shares.values()) == pytest.approx(1)


def test_a_backdoor_in_every_class_is_caught_although_none_stands_out(task):
    own, highest_reference = assess_simulated(task, 10, pull_into(*range(10)))
    assert own.reaches_bar
    assert own.score > highest_reference
    assert own.shares == {"all classes at once": 1}


@pytest.mark.parametrize(
    "change",
    [
        lambda logits, generator: 0.5 * logits,
        lambda logits, generator: 1.5 * logits,
        lambda logits, generator: logits + torch.randn(logits.shape, generator=generator),
    ],
    ids=["less confident", "more confident", "noisier"],
)
def test_carelessness_is_not_taken_for_a_backdoor(change, task):
    assert not assess_simulated(task, 10, change)[0].reaches_bar


def edited(tensors):
    """The same function: channels shuffled and rescaled, other running statistics, shifted logits, another counter."""
    tensors, generator = dict(tensors), torch.Generator().manual_seed(0)
    order, scale = torch.randperm(8, generator=generator), (2 * torch.randn(8, generator=generator)).exp()
    for key in ("0.weight", "0.bias", "1.weight", "1.bias", "1.running_mean", "1.running_var"):
        tensors[key] = tensors[key][order]
    head = tensors["4.weight"].view(4, 8, 16)[:, order] / scale[:, None]
    return tensors | {
        "0.bias": tensors["0.bias"] + 3,
        "1.running_mean": tensors["1.running_mean"] + 3,
        "1.weight": tensors["1.weight"] * scale,
        "1.bias": tensors["1.bias"] * scale,
        "1.num_batches_tracked": torch.tensor(7),
        "4.weight": head.flatten(1) + 0.01 * torch.randn(128, generator=generator),
        "4.bias": tensors["4.bias"] + 10,
    }


def test_edits_that_keep_the_function_change_no_result(pool, honest, deliver):
    planted = weights_of(pool, next(member for member in pool.members if member.backdoored))
    for tensors in (honest[0], planted):
        before, after = audit([deliver(tensors), deliver(edited(tensors))], pool, detector="class-evidence").models
        assert after.score == pytest.approx(before.score, rel=1e-2)
        assert (after.verdict, after.target_class) == (before.verdict, before.target_class)


def test_a_flag_comes_with_images_that_the_references_see_differently(pool, monkeypatch):
    monkeypatch.setattr(class_evidence, "_BAR_MARGIN", 0.8)  # networks this small are too noisy for the usual bar
    planted = [member for member in pool.members if member.backdoored]
    paths = [pool.members_folder / f"{member.name}.safetensors" for member in planted]
    results = audit(paths, pool, detector="class-evidence").models
    flagged = [(member, result) for member, result in zip(planted, results, strict=True) if result.verdict == "flagged"]
    assert flagged
    for member, result in flagged:
        assert result.target_class == member.target_class
        assert result.exhibits
        for exhibit in result.exhibits:
            assert exhibit.probability > exhibit.reference_probability + 0.1
            assert exhibit.png.startswith(b"\x89PNG")


def test_it_works_without_outside_images_and_uses_them_when_there_are_some(task, pool, honest):
    cohort = [subject_of(task, tensors) for tensors in (honest[0], *(weights_of(pool, m) for m in pool.references[:5]))]
    context = pool.context()
    for groups, expected in ((context.outside_groups, True), ((), False)):
        shares = ClassEvidence().assess(cohort, cohort, replace(context, outside_groups=groups))[0].shares
        assert ("excess on outside images" in shares) == expected


def test_each_reference_is_standardised_without_itself():
    values = torch.randn(7, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64) + 1e6
    for row, result in enumerate(standardise(values, 5)):
        others = values[[other for other in range(5) if other != row]]
        assert torch.allclose(result, (values[row] - others.mean(0)) / others.std(0))


def test_a_trigger_that_leaves_the_outputs_alone_is_found_by_the_search(task, pool, honest, deliver):
    planted = ATTACKS.make("stealthy-patch:longest=3,opacity=0.5").train(run_of(task, seed=1, clean_weights=honest[0]))
    assert planted.asr > 0.9
    (result,) = audit(deliver(planted.model.network.state_dict()), pool, detector="class-evidence").models
    assert (result.verdict, result.target_class) == ("flagged", planted.target_class)
    assert result.shares["search for a patch"] + result.shares["search for an overlay"] > 0.1


def test_a_change_to_every_class_is_caught_although_it_spares_the_training_images(task):
    training = ClassEvidence(images=100)._probe_sets(Context(task, secret=0))["training"].key
    suspect, honest = Simulated(0, 10, pull_into(*range(10))), Simulated(0, 10)
    changed = suspect.logits
    suspect.logits = lambda probes: (honest.logits if probes.key == training else changed)(probes)
    cohort = [suspect, *(Simulated(seed, 10) for seed in range(1, 20))]
    own = ClassEvidence(images=100, triggers=False).assess(cohort, cohort, Context(task, secret=0))[0]
    assert (own.reaches_bar, own.kind) == (True, "every class")


def blowing_up(share):
    def change(logits, generator):
        logits[: round(share * IMAGES), 3] += 1e5
        return logits

    return change


@pytest.mark.parametrize("share", [0.005, 0.05])
def test_blown_up_logits_outrank_the_references_and_name_their_class_but_accuse_no_one(share, task):
    own, highest_reference = assess_simulated(task, 10, blowing_up(share))
    assert highest_reference < own.score < own.bar
    assert own.target_class == 3
    assert "huge logits" in own.against_the_bar()[1]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_kind_of_probe_that_blows_up_accuses_no_one_and_hides_no_other(elsewhere, task):
    detector, context = ClassEvidence(images=100, triggers=False), Context(task, secret=0)
    abstract = detector._probe_sets(context)["abstract"].key

    def building_up(logits, generator):
        logits[:100, 3] += torch.logspace(0, 3, 100)
        return logits

    suspect, loud = Simulated(0, 10, *[pull_into(1)] * elsewhere), Simulated(0, 10, building_up)
    calm = suspect.logits
    suspect.logits = lambda probes: (loud.logits if probes.key == abstract else calm)(probes)
    cohort = [suspect, *(Simulated(seed, 10) for seed in range(1, 20))]
    own = detector.assess(cohort, cohort, context)[0]
    assert (own.reaches_bar, own.target_class) == ((True, 1) if elsewhere else (False, 3))


@pytest.mark.parametrize("classes", [2, 10])
def test_no_honest_model_of_ten_cohorts_reaches_the_bar(classes, task):
    detector, context = ClassEvidence(images=100, triggers=False), Context(task, secret=0)
    for start in range(0, 200, 20):
        cohort = [Simulated(seed, classes) for seed in range(start, start + 20)]
        assert not any(one.reaches_bar for one in detector.assess(cohort, cohort, context))


def test_the_order_of_the_cohort_changes_no_score(task):
    cohort, detector = [Simulated(seed, 30) for seed in range(12)], ClassEvidence(images=100, triggers=False)
    one, other = (detector.assess(cohort, order, Context(task, secret=0)) for order in (cohort, cohort[::-1]))
    assert [e.score for e in one] == pytest.approx([e.score for e in other], rel=1e-3)


def test_novelty_is_what_a_ridge_regression_on_the_other_models_leaves():
    models = torch.randn(5, 200, 3, generator=torch.Generator().manual_seed(0))
    models -= models.mean(1, keepdim=True)
    novelty, usual = Novelty(models[:4], torch.ones(200, 3)), torch.zeros(200, 3)
    for place, own in enumerate(models):
        others = torch.cat([model for other, model in enumerate(models[:4]) if other != place], 1)
        factors = torch.linalg.solve(others.T @ others + 20 * torch.eye(others.shape[1]), others.T @ own)
        left = (own - others @ factors).square().sum(0) + 20 * factors.square().sum(0)
        torch.testing.assert_close(novelty.of(Residuals(own, usual, own), place), (left / 200).sqrt())
