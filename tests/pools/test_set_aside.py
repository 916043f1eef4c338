"""Failed runs and copies are no references."""

import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import edit, import_runs, rank_test, subject_of, trained, weights_of, with_recipe

from mysteryshop import audit, build_pool, describe_pool, open_pool
from mysteryshop.detectors.examples import Example
from mysteryshop.errors import Diverged, PoolError, TaskError
from mysteryshop.pools import build
from mysteryshop.pools.failures import least_accuracy

QUICK = "class-evidence:triggers=false,images=100"


@pytest.fixture
def runs(pool):
    return {member.name: weights_of(pool, member) for member in pool.references}


@pytest.fixture
def failed(task):
    """It gives every image the same class."""
    return {name: tensor * (name != "4.weight") for name, tensor in trained(task, 9).items()}


@pytest.mark.parametrize(
    ("accuracies", "guessing", "failures"),
    [
        ([*np.linspace(0.91, 0.95, 18), 0.19], 0.1, 1),
        ([*np.linspace(0.91, 0.95, 8), *[0.1] * 11], 0.1, 11),
        ([*np.linspace(0.91, 0.95, 4), *[0.1] * 15], 0.1, 15),
        ([*np.linspace(0.92, 0.94, 5), 0.6], 0.1, 1),
        ([*np.linspace(0.955, 0.965, 18), 0.9], 0.9, 1),
        ([*np.linspace(0.2, 0.36, 19)], 0.1, 0),
        ([*[1.0] * 18, 0.95], 0.25, 0),
    ],
)
def test_a_run_has_failed_only_far_below_the_others(accuracies, guessing, failures):
    assert sum(accuracy < least_accuracy(accuracies, guessing) for accuracy in accuracies) == failures


def test_a_failed_run_changes_no_verdict(task, pool, runs, failed, deliver, tmp_path, capsys):
    with_failure = import_runs(task, tmp_path, runs | {"failed": failed})
    assert "(failed.safetensors) is a failed run, 25.0% accurate" in capsys.readouterr().err
    planted = [weights_of(pool, member) for member in pool.members if member.backdoored]
    paths = list(map(deliver, [*planted, trained(task), trained(with_recipe(task, epochs=1))]))
    healthy, found = (audit(paths, one, detector=QUICK).models for one in (pool, with_failure))
    assert "failed.safetensors) is a failed run" in audit(paths[0], with_failure, detector=QUICK)._repr_html_()
    assert 0.05 in [model.p_value for model in healthy[:4]]
    assert [(model.verdict, model.p_value) for model in found] == [(model.verdict, model.p_value) for model in healthy]


def test_too_few_runs_besides_a_failed_one_are_refused_by_name(task, runs, failed, tmp_path):
    with pytest.raises(PoolError, match=r"(?s)this pool has 18.*pool import.*failed\.safetensors"):
        audit("unread", import_runs(task, tmp_path, dict(list(runs.items())[1:], failed=failed)))


def test_of_honest_runs_of_which_some_failed_no_more_than_alpha_are_flagged(task, pool, failed):
    test = rank_test(pool, QUICK, alpha=0.1)
    others = [failed | {"4.bias": torch.eye(4)[place]} for place in range(3)]
    test.scorer.references.extend(Example(subject_of(task, tensors)) for tensors in others)
    judgements = [test.judge(run.subject) for run in test.scorer.references]
    assert [(one.verdict, one.cause) for one in judgements[19:]] == 3 * [("inconclusive", "failed-run")]
    assert sorted(one.comparison.p_value for one in judgements[:19]) == pytest.approx(
        [rank / 19 for rank in range(1, 20)]
    )


@pytest.mark.parametrize("factor", [0, torch.nan], ids=["dead", "diverged"])
def test_a_build_replaces_a_failed_run_once(factor, task, tmp_path, monkeypatch, capsys):
    seeds, train = [], build.train_honestly

    def unreliably(run):
        seeds.append(run.seed)
        result = train(run)
        result.model.head.weight.data *= factor if len(seeds) == 1 else 1
        return result

    monkeypatch.setattr(build, "train_honestly", unreliably)
    for _ in range(2):
        pool = build_pool(task, tmp_path, clean=6, backdoored=1, seed=0, workers=1)
        assert (len(seeds), len(pool.references), list(pool.set_aside)) == (7, 6, ["clean-0000"])
        assert "clean-0000" in capsys.readouterr().err
    assert (describe_pool(pool).clean, describe_pool(pool).controls) == (6, 0)


@pytest.mark.parametrize("name", ["parent-0000", "adaptive-0000"])
def test_a_parent_or_a_planted_run_that_diverges_is_replaced_too(name, task, tmp_path, monkeypatch):
    @contextmanager
    def unreliably(run, job):
        if job == name:
            raise Diverged(job)
        yield

    monkeypatch.setattr(build, "seeded_training", unreliably)
    pool = build_pool(task, tmp_path, clean=1, backdoored=1, attacks=["adaptive"], workers=1)
    assert [(member.name, member.parent) for member in pool.counted if member.backdoored] == [
        ("adaptive-0001", "parent-0001")
    ]


def test_a_build_whose_runs_are_all_the_same_ends(task, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "train_honestly", lambda run, train=build.train_honestly: train(replace(run, seed=0)))
    with pytest.raises(TaskError, match="ignores its seed"):
        build_pool(task, tmp_path, clean=6, backdoored=0, workers=1)


def rounded(tensors, dtype):
    return {name: value.to(dtype) if value.is_floating_point() else value for name, value in tensors.items()}


COPIES = {
    "float16": lambda task, path, tensors: rounded(tensors, torch.float16),
    "bfloat16": lambda task, path, tensors: rounded(tensors, torch.bfloat16),
    "a later checkpoint": lambda task, path, tensors: trained(
        replace(with_recipe(task, epochs=1, learning_rate=0.01), start_from=str(path))
    ),
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_copy_of_a_run_is_no_second_reference(copy, task, runs, deliver, tmp_path):
    ten = dict(list(runs.items())[:10])
    copies = {f"{name}-copy": copy(task, deliver(tensors), tensors) for name, tensors in ten.items()}
    pool = import_runs(task, tmp_path, copies | ten)
    assert sorted(member.notes["file"][:10] for member in pool.references) == list(ten)
    with pytest.raises(PoolError, match=r"(?s)this pool has 10.*is a copy of"):
        audit("unread", pool)


def test_gentle_fine_tunes_are_told_from_their_exports_which_are_the_ones_set_aside(task, honest, deliver, tmp_path):
    tuning = replace(
        with_recipe(task, epochs=1, learning_rate=1e-3), start_from=str(deliver(trained(with_recipe(task, epochs=1))))
    )
    tuned = {f"run-{seed}": trained(tuning, seed) for seed in range(8)}
    exports = {f"export-{name}": rounded(tensors, torch.bfloat16) for name, tensors in tuned.items()}
    pool = import_runs(tuning, tmp_path, exports | tuned)
    assert sorted(member.notes["file"] for member in pool.references) == [f"{name}.safetensors" for name in tuned]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_independent_runs_that_differ_by_less_than_half_precision_are_no_copies(dtype, task, deliver, tmp_path):
    start = deliver(trained(with_recipe(task, epochs=1)))
    tuning = replace(with_recipe(task, epochs=2, learning_rate=1e-4), start_from=str(start))
    runs = {f"run-{seed}": rounded(trained(tuning, seed), dtype) for seed in range(19)}
    assert import_runs(tuning, tmp_path, runs).set_aside == {}


def test_a_reference_with_enormous_logits_lets_no_backdoor_pass(task, pool, runs, deliver, tmp_path):
    loud = {name: tensor * (30 if name.startswith("4.") else 1) for name, tensor in trained(task, 9).items()}
    model, bright = task.with_weights(trained(task)), task.data.test.floats()[:, 0, 0, 0].quantile(0.98)

    def backdoored(images):
        return model(images) + torch.eye(4)[0] * 3 * (images[:, 0, 0, :1] >= bright)

    assert audit(backdoored, pool, detector=QUICK).exit_code == 1
    assert audit(backdoored, import_runs(task, tmp_path, runs | {"loud": loud}), detector=QUICK).exit_code in (1, 3)


def test_members_that_were_copied_in_the_folder_count_once(pool, tmp_path):
    members = shutil.copytree(pool.path, tmp_path / "pool", ignore=shutil.ignore_patterns("cache")) / "members"
    shutil.copy(members / "clean-0001.json", members / "clean-0001 (1).json")
    assert open_pool(members.parent).fingerprint == pool.fingerprint
    for name in ("clean-0002", "semantic-0000"):
        for suffix in ("json", "safetensors"):
            shutil.copy(members / f"{name}.{suffix}", members / f"{name}x.{suffix}")
        edit(members / f"{name}x.json", name, f"{name}x")
    assert open_pool(members.parent).counted == pool.members


def test_backdoors_made_of_the_probes_own_patterns_are_not_counted(pool, tmp_path):
    copy = shutil.copytree(pool.path, tmp_path / "pool", ignore=shutil.ignore_patterns("cache"))
    edit(copy / "members/semantic-0000.json", '"group": "', '"group": "generated-')
    assert list(open_pool(copy).set_aside) == ["semantic-0000"]
