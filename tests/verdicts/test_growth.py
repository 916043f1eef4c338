import itertools
import json
import os
import shutil

import pytest
from tiny import Marked, trained, weights_of, with_recipe

from mysteryshop import audit, build_pool, import_pool, open_pool
from mysteryshop.detectors.base import Evidence
from mysteryshop.errors import MysteryshopError, PoolError
from mysteryshop.pools import build
from mysteryshop.verdicts import growth

DETECTOR = "class-evidence:triggers=false,images=100"


@pytest.fixture
def small(pool, tmp_path):
    """Copies of the shared pool as it was with its first references only."""

    def copy(references, name="small", planted=0):
        path = shutil.copytree(pool.path, tmp_path / name, ignore=shutil.ignore_patterns("cache"))
        backdoored = [member for member in pool.members if member.backdoored]
        for member in (*pool.references[references:], *backdoored[planted:]):
            (path / "members" / f"{member.name}.json").unlink()
        return open_pool(path, pool.task)

    return copy


def test_one_command_leads_from_a_task_file_to_a_verdict(cli, task, honest, deliver, marked, tmp_path):
    options = "--pool", tmp_path / "new", "--grow", "--workers", 1, "--json"
    run = cli("audit", deliver(honest[0]), *options, "--task", task.path, "--detector", marked, "--alpha", 0.1)
    result, made = json.loads(run.out), open_pool(tmp_path / "new")
    assert (made.manifest.detector, made.manifest.alpha, result["exploratory"]) == (marked, 0.1, False)
    count = len(made.references)  # the secret is random, and so is whether the model is the oddest
    assert 5 <= count <= 9
    assert result["growth"] == {"used": count, "trained": count, "full": 9, "fingerprint": made.fingerprint}


def test_a_typical_model_is_cleared_early_and_the_commitment_is_kept(small, honest, deliver):
    pool = small(3, planted=4)
    published = pool.fingerprint
    result = audit(deliver(honest[0]), pool, grow=True, workers=1)
    (model,), used = result.models, result.growth.used
    assert (model.verdict, model.stopped_early, len(model.reference_scores)) == ("no-evidence", True, used)
    assert (result.growth.trained, result.pool.references, result.exploratory) == (used - 3, used, False)
    assert result.pool.fingerprint == published != result.growth.fingerprint
    (power,) = result.power
    assert (power.flagged, power.undecided) == (0, 4)
    assert f"has not cleared 4 of 4 semantic by {used} references" in model.reasons[-1]


def test_only_the_full_pool_flags_and_it_is_the_pool_that_the_secret_determines(small, pool, honest, deliver, marked):
    paths, partial = [deliver(honest[0], mark=1), deliver(honest[0])], small(16)
    result = audit(paths, partial, grow=True, workers=1, detector=marked)
    assert [(model.verdict, model.stopped_early) for model in result.models] == [
        ("flagged", False),
        ("no-evidence", True),
    ]
    assert result.models[0] == audit(paths[0], partial.path, detector=marked).models[0]
    assert (result.growth.trained, open_pool(partial.path).references) == (3, pool.references)


def test_workers_train_ahead_but_change_no_result(small, honest, deliver, monkeypatch):
    asked = []

    def build(*arguments, workers, **options):
        asked.append(workers)
        return build_pool(*arguments, workers=1, **options)

    monkeypatch.setattr(growth, "build_pool", build)
    path = deliver(honest[0])
    one, many = (audit(path, small(4, f"by-{workers}", planted=1), grow=True, workers=workers) for workers in (1, 8))
    assert (one.models, one.power, one.growth.used) == (many.models, many.power, many.growth.used)
    assert (many.growth.trained, asked[-1]) == (8, 8)
    assert one.growth.trained < 8


def test_backdoors_and_departures_end_as_on_the_full_pool(task, pool, small, deliver):
    planted = [weights_of(pool, member) for member in pool.members if member.backdoored]
    paths, full = list(map(deliver, [*planted[:1], trained(with_recipe(task, epochs=1))])), small(19)
    usual, sequential = (audit(paths, full, detector=DETECTOR, grow=grow) for grow in (False, True))
    assert "no-evidence" not in [model.verdict for model in usual.models]
    assert (sequential.models, sequential.growth.trained) == (usual.models, 0)


def test_power_counts_a_backdoor_that_is_cleared_early_as_missed(small, pool, honest, deliver, marked, monkeypatch):
    def only_in_a_full_pool(self, subjects, references, context):
        return [Evidence(float(len(subjects) == 20 and one.digest in planted), conclusive=True) for one in subjects]

    planted = {member.digest for member in pool.members if member.backdoored}
    monkeypatch.setattr(Marked, "assess", only_in_a_full_pool)
    monkeypatch.setattr("mysteryshop.verdicts.sequential._ODD", float("inf"))
    path, full = deliver(honest[0]), small(19, planted=2)
    assert [audit(path, full, detector=marked, grow=grow).power[0].flagged for grow in (False, True)] == [2, 0]


def test_neither_an_unreadable_nor_a_miswired_file_costs_training(small, honest, deliver):
    assert audit("missing.pt", small(0, "empty"), grow=True).growth.trained == 0
    shuffled = honest[0] | {name: honest[0][name].roll(1, 0) for name in ("4.weight", "4.bias")}
    result = audit(deliver(shuffled), small(5), grow=True)
    assert (result.exit_code, result.growth.trained, result.models[0].p_value) == (3, 0, 1)
    assert result.models[0].misfit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"same_provider": True}, "provider cannot stop early"),
        ({"rule": "youden"}, "Only the rank rule"),
        ({"detector": "weight-statistics"}, "learns from a finished pool"),
        ({"alpha": 0}, "between 0 and 1"),
        ({"workers": 0}, "at least one"),
        ({"task": None}, "give --task"),
    ],
)
def test_what_cannot_grow_is_refused_before_a_pool_is_made(options, message, task, tmp_path):
    with pytest.raises(MysteryshopError, match=message):
        audit("unread", tmp_path / "new", **{"grow": True, "task": task} | options)
    assert not (tmp_path / "new").exists()


def test_an_imported_or_read_only_pool_does_not_grow(task, small, honest, deliver, tmp_path, monkeypatch):
    (tmp_path / "labels.csv").write_text(f"path,backdoored\n{deliver(honest[0]).name},0")
    with pytest.raises(PoolError, match="never mixes trainers"):
        audit("unread", import_pool(task, tmp_path / "labels.csv", tmp_path / "imported"), grow=True)
    partial = small(5)
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(PoolError, match=r"has 5 of the 19 references.*read-only"):
        audit("unread", partial, grow=True)


@pytest.mark.parametrize("failing", [{0, 1, 3}, {0, 2, 3, 4, 6}, {0, 1, 2, 3, 4, 5}], ids=["three", "most", "all"])
def test_a_stage_waits_for_runs_that_have_not_failed(failing, task, honest, deliver, tmp_path, monkeypatch):
    numbers, train = itertools.count(), build.train_honestly

    def unreliably(run):
        result = train(run)
        result.model.head.weight.data *= next(numbers) not in failing
        return result

    monkeypatch.setattr(build, "train_honestly", unreliably)
    build_pool(task, tmp_path / "pool", clean=1, backdoored=0, seed=0, workers=1, detector=DETECTOR, alpha=0.1)
    (model,) = audit(deliver(honest[0]), tmp_path / "pool", task=task, grow=True, workers=1).models
    assert model.verdict == "no-evidence"
    assert list(open_pool(tmp_path / "pool").set_aside) == [f"clean-{number:04}" for number in sorted(failing)]
