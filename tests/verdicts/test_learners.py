"""No model is ranked, scored or counted by a fit that saw it or its family. Here the labels are pure noise."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny
import torch

from mysteryshop import DETECTORS, audit, evaluate, import_pool, open_pool, run_study
from mysteryshop.detectors.base import Context, Evidence
from mysteryshop.detectors.examples import Example, Truth
from mysteryshop.detectors.learner import Learner
from mysteryshop.errors import PoolError, Unsupported
from mysteryshop.models.checkpoints import write_checkpoint
from mysteryshop.pools.members import Member
from mysteryshop.research.evaluation.folds import cross_fitted, split_into_folds
from mysteryshop.research.evaluation.separation import LearnedScores

FITS = []


def mark_of(subject):
    return float(subject.weights()["mark"])


class Memoriser(Learner):
    """Perfect on what it has seen, and on their families, which share the whole part of a mark. Otherwise noise."""

    name = "memoriser"
    paper = "None"
    needs = ("weights", "labelled models")

    def fit(self, examples, context):
        known = {int(mark_of(example.subject)): 10 if example.backdoored else -10 for example in examples}
        FITS.append(set(known))
        return lambda subjects: [Evidence(known.get(int(mark), mark % 1)) for mark in map(mark_of, subjects)]


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(DETECTORS._methods, Memoriser.name, Memoriser)
    FITS.clear()


def jittered(tensors, draws):
    """Enough that no two are taken for copies of one run."""
    return tensors | {"4.weight": tensors["4.weight"] * (1 + 0.1 * torch.randn(4, 128, generator=draws))}


def labels_for(folder, tensors, rows, seed=0):
    """Each row is a family and a truth."""
    draws = torch.Generator().manual_seed(seed)
    noise, lines = 0.99 * torch.rand(len(rows), generator=draws), ["path,backdoored,attack,Family"]
    for number, (family, backdoored) in enumerate(rows):
        write_checkpoint(
            folder / f"{number}.safetensors", jittered(tensors, draws) | {"mark": family + noise[number, None]}
        )
        lines.append(f"{number}.safetensors,{backdoored},{'ab'[family % 2] * backdoored},{family}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder / "labels.csv"


@pytest.fixture(scope="module")
def noise(task, honest, tmp_path_factory):
    """30 clean members, and 12 pairs of backdoored siblings."""
    folder = tmp_path_factory.mktemp("noise")
    rows = [(family, 0) for family in range(30)] + [(family, 1) for family in range(30, 42)] * 2
    return import_pool(task, labels_for(folder, honest[0], rows), folder / "pool", seed=0)


def test_honest_models_get_uniform_p_values(noise, honest):
    """Ranked among models that the fit had seen, each would get the smallest p-value that there is."""
    test = tiny.rank_test(noise, Memoriser())
    suspects = [tiny.subject_of(noise.task, honest[0] | {"mark": torch.tensor([100 + i / 40])}) for i in range(40)]
    p_values = [test.judge(suspect).comparison.p_value for suspect in suspects]
    assert 0.35 < sum(p_values) / 40 < 0.65
    assert min(test.judge(suspects[0]).comparison.reference_scores) >= 0
    assert (len(test.scorer.references), len(FITS)) == (19, 1)


def test_an_audit_fits_once_and_counts_only_backdoors_that_it_has_not_seen(noise, honest, deliver):
    suspect = jittered(honest[0], torch.Generator().manual_seed(7))
    result = audit([deliver(suspect, 100), deliver(suspect, 101)], noise, detector="memoriser")
    assert len(FITS) == 1
    assert sorted((row.attack, row.members) for row in result.power) == [("a", 2), ("b", 2)]
    assert sum(row.flagged for row in result.power) < 3
    assert "that the detector was not fitted on" in result.models[0].reasons[-1]
    assert result.pool.references == 19
    assert "fitted on 20 backdoored and 11 other members" in " ".join(result.notes)
    assert 0 <= audit(deliver(honest[0], 100), noise, detector="memoriser", rule="youden").threshold < 1
    assert FITS[0] == FITS[1]


def test_a_member_that_was_fitted_on_is_not_ranked(noise):
    roles = tiny.rank_test(noise, Memoriser()).scorer
    paths = [noise.members_folder / f"{one.name}.safetensors" for one in (roles.learnt_from[0], roles.references[0])]
    seen, unseen = audit(paths, noise, detector="memoriser").models
    assert (seen.verdict, seen.p_value) == ("error", None)
    assert "was fitted on" in seen.reasons[0]
    assert len(unseen.reference_scores) == 18


def test_a_small_pool_is_refused_with_the_counts(pool, honest, deliver):
    with pytest.raises(PoolError, match=r"has 19 and 4\. Grow it with `pool build --clean 24 --backdoored 5`"):
        audit(deliver(honest[0]), pool, detector="memoriser")
    with pytest.raises(PoolError, match="at least 7 of each kind"):
        evaluate(pool, "memoriser")
    assert not FITS


def test_the_parent_of_an_example_is_not_ranked(task, honest, deliver, tmp_path):
    rows = [(family, backdoored) for family in range(5) for backdoored in (0, 1)] + [(5, 0), (6, 0), (7, 0)]
    pool = import_pool(task, labels_for(tmp_path, honest[0], rows), tmp_path / "pool", alpha=0.25)
    (model,) = audit(deliver(honest[0], 100), pool, detector="memoriser").models
    assert [set(range(5))] == FITS
    assert "unmeasured" in model.reasons[-1]

    crowded = shutil.copytree(pool.path, tmp_path / "crowded")
    record = next(crowded / "members" / f"{m.name}.json" for m in pool.members if m.family == "family 7")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"notes": {"family": "0"}}))
    with pytest.raises(PoolError, match=r"only 2 are unrelated .* --clean 9"):
        audit(deliver(honest[0], 100), open_pool(crowded, task), detector="memoriser")


def test_evaluate_finds_nothing_in_noise_with_five_fits(noise):
    (figures,) = evaluate(noise, "memoriser").detectors
    assert 0.3 < figures.auroc < 0.7
    assert abs(figures.j) < 0.4
    assert len(FITS) == 5
    assert {model.verdict for model in figures.models} == {None}


def test_a_test_set_is_scored_without_its_relatives_and_judged_as_in_an_audit(noise, honest, tmp_path):
    rows = [(100, 0), (0, 0), (101, 1), (30, 1), (31, 1)]
    (figures,) = evaluate(noise, "memoriser", test=labels_for(tmp_path, honest[0], rows, seed=1)).detectors
    assert all(abs(model.score) < 0.2 for model in figures.models)  # what a fit has seen lies at ±1
    assert all(model.verdict for model in figures.models)
    assert len(FITS) == 7


def test_a_threshold_comes_from_other_families_only(task, honest):
    def case(family, fraction, backdoored):
        subject = tiny.subject_of(task, honest[0] | {"mark": torch.tensor([family + fraction])})
        return Example(subject, Truth(backdoored=backdoored, notes={"family": str(family)}))

    twins = [case(99, 0.3, True), case(99, 0.25, True)]
    cases = [case(n, 0.1, False) for n in range(10)] + [case(n, 0.9, True) for n in range(10, 18)] + twins
    assert LearnedScores(Memoriser(), cases, cases, Context(task, 0)).mistakes(twins, cases).missed == 2


def test_folds_are_seeded_stratified_and_keep_families(noise):
    examples = [noise.example(member, tiny.CPU) for member in noise.members]
    context = noise.context()
    folds = split_into_folds(examples, context)
    assert sorted(one.name for fold in folds for one in fold) == sorted(one.name for one in examples)
    assert sum(len({one.family for one in fold}) for fold in folds) == 42
    assert {sum(not one.backdoored for one in fold) for fold in folds} == {6}
    assert {sum(one.backdoored for one in fold) for fold in folds} == {4, 6}
    assert split_into_folds(examples, context) == folds
    assert split_into_folds(examples, replace(context, secret=1)) != folds
    assert Member(name="a", digest="", accuracy=1, parent="parent-0001").family == "parent-0001"


def test_scores_of_different_folds_are_on_one_scale(noise):
    class Drifting(Memoriser):
        def fit(self, examples, context):
            FITS.append(None)
            drift = 10 ** len(FITS)
            return lambda subjects: [Evidence(drift * (1 + (mark_of(subject) >= 30))) for subject in subjects]

    examples = [noise.example(member, tiny.CPU) for member in noise.members]
    found = cross_fitted(Drifting(), examples, noise.context())
    assert [one.score for one in found] == pytest.approx([1 if e.backdoored else -1 for e in examples], abs=0.05)


@pytest.mark.parametrize(("study", "fits"), [("significance", 5), ("mixed", 6), ("transfer", 12)])
def test_studies_cross_fit_a_learner(study, fits, noise, monkeypatch):
    monkeypatch.setattr(Memoriser, "fewest_examples", 2)
    tables = run_study(study, noise, detectors=["memoriser"]).tables
    assert all(row["auroc"] < 0.9 for table in tables for row in table.rows if "auroc" in row)
    assert len(FITS) == fits


def test_the_pool_size_study_refuses_a_learner(noise):
    with pytest.raises(Unsupported, match="--most"):
        run_study("pool-size", noise, detectors=["memoriser"])
