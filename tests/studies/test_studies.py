import sys

import pytest
from tiny import weights_of

from mysteryshop import evaluate, run_study
from mysteryshop.detectors import inversion
from mysteryshop.errors import MysteryshopError
from mysteryshop.research.evaluation.separation import Scores
from mysteryshop.runtime.subject import Subject


def only(rows, **keys):
    [row] = [row for row in rows if keys.items() <= row.items()]
    return row


def test_the_design_space_agrees_with_evaluate(pool):
    study = run_study("design-space", pool, probes=["test", "random"], images=30)
    rows = study.table("settings")
    assert len(rows) == 2 * 17
    for choice in ({"probes": "test", "distance": "kl", "aggregate": "max"}, {"probes": "random", "distance": "cos"}):
        choice = {"aggregate": "median"} | choice
        settings = ",".join(f"{key}={value}" for key, value in choice.items())
        [expected] = evaluate(pool, f"model-distance:{settings},images=30").detectors
        row = only(rows, **choice)
        assert (row["j"], row["auroc"], row["j_low"]) == (expected.j, expected.auroc, expected.j_interval[0])
    best = study.table("ranking")[0]
    same = [row["j"] for row in rows if (row["distance"], row["aggregate"]) == (best["distance"], best["aggregate"])]
    assert best["mean_j"] == pytest.approx(sum(same) / 2)
    assert best["mean_j"] == max(row["mean_j"] for row in study.table("ranking"))


def test_a_second_study_loads_no_model(small_pool, monkeypatch):
    options = {"probes": ["train", "adversarial"], "images": 20}
    first = run_study("significance", small_pool.path, **options).table("tests")
    monkeypatch.delattr(Subject, "load")
    rows = run_study("design-space", small_pool.path, **options).table("settings")
    assert only(rows, probes="adversarial", distance="cosl", aggregate="std")["auroc"] == first[1]["auroc"]


def test_significance_counts_the_chosen_members_and_no_control(scored_pool, marked):
    def row(**options):
        return only(run_study("significance", scored_pool, detectors=[marked], **options).table("tests"))

    assert (row()["clean"], row()["backdoored"], row()["fnr"]) == (10, 10, 0.3)
    assert (row(min_asr=0.25)["backdoored"], row(min_asr=0.25)["j"]) == (7, 1)
    plain = row(attacks="semantic", most=4)
    assert (plain["clean"], plain["errors"], plain["binomial_p"]) == (4, 0, pytest.approx(0.5**8))


def test_the_adaptive_study_separates_alphas_and_cut_offs(scored_pool, marked):
    study = run_study("adaptive", scored_pool, detectors=[marked])
    every, strong = (only(study.table("j"), min_asr=cut_off) for cut_off in (0, 0.5))
    assert (every["members"], every["j_at_0.9"], every["j_overall"]) == (6, 1, 0.5)
    assert every["j_at_0.1"] <= 0
    assert (strong["members"], strong["j_at_0.1"], strong["j_overall"]) == (3, None, 1)
    assert [(row["alpha"], row["asr"]) for row in study.table("costs")][1:] == [
        (0.1, pytest.approx(0.1)),
        (0.9, pytest.approx(0.6)),
    ]


def test_a_threshold_from_blatant_backdoors_misses_subtle_ones_but_not_the_reverse(scored_pool, marked):
    rows = run_study("transfer", scored_pool, detectors=[marked]).table("figures")
    assert only(rows, fitted_on="semantic", tested_on="adaptive, α=0.9")["j"] == 0
    assert only(rows, fitted_on="adaptive, α=0.9", tested_on="semantic")["j"] == 1


@pytest.fixture
def splits(monkeypatch):
    """The names of the tested cases, and the cases fitted on, each time that a threshold is tried."""
    seen, mistakes = [], Scores.mistakes

    def watched(self, tested, fitted_on):
        seen.append((frozenset(case.name for case in tested), fitted_on))
        return mistakes(self, tested, fitted_on)

    monkeypatch.setattr(Scores, "mistakes", watched)
    return seen


def test_the_mixed_pool_is_tested_on_other_members_of_every_attack(scored_pool, marked, splits):
    study = run_study("mixed", scored_pool, detectors=[marked], min_asr=0.25)
    tested, fitted_on = splits[0]
    assert (len(tested), len(fitted_on), len(tested | {case.name for case in fitted_on})) == (6, 11, 17)
    assert [(row["attack"], row["backdoored"]) for row in study.table("attacks")] == [("adaptive", 1), ("semantic", 2)]
    assert only(study.table("overall"))["j"] == 1


def test_sub_pools_are_balanced_and_meet_one_test_pool(scored_pool, splits):
    rows = run_study("pool-size", scored_pool, probes=["test"], draws=4).table("sizes")
    assert [row["m"] for row in rows] == [2, 3, 4, 5, 6]
    [tested] = {tested for tested, _ in splits}
    assert [(len(own), sum(case.truth.clean for case in own)) for _, own in splits[::4]] == [
        (2 * size, size) for size in range(2, 7)
    ]
    assert not any(case.name in tested for _, own in splits for case in own)
    assert len({frozenset(own) for _, own in splits[:4]}) > 1


def test_each_ablation_makes_its_own_probes(small_pool, monkeypatch):
    monkeypatch.setattr(inversion, "_MOST_STEPS", 20)
    monkeypatch.setattr(inversion, "_ROUNDS", 1)
    methods, attempt = [], inversion._try
    monkeypatch.setattr(inversion, "_try", lambda *given: methods.append(given[3]) or attempt(*given))
    rows = run_study("inversion", small_pool).table("ablations")
    assert [row["inversion"] for row in rows] == methods[::5] == ["full", "no-prior", "single-step", "invert-only"]


def test_health_counts_the_outside_images_that_each_class_takes(task, pool):
    study, member = run_study("health", pool, most=1), pool.members[-4]
    unplanted = [label in pool.groups.split()[1] for label in task.data.outside.labels.tolist()]
    votes = task.with_weights(weights_of(pool, member))(task.data.outside.floats()[unplanted]).argmax(1)
    counts = [row["images"] for row in study.table("outside") if row["member"] == member.name]
    assert counts == votes.bincount(minlength=4).tolist()
    row = only(study.table("members"), member=member.name)
    assert (row["asr"], row["top_class_share"]) == (member.asr, max(counts) / 200)


def test_robust_accuracy_falls_as_the_radius_grows(small_pool):
    pytest.importorskip("pyautoattack")
    weak, strong = (
        run_study("health", small_pool, most=1, min_asr=1, robust_images=6, epsilon=epsilon).table("members")[0]
        for epsilon in (1e-4, 0.5)
    )
    assert (weak["robust_accuracy"], strong["robust_accuracy"]) == (1, 0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("helth", {}, "Did you mean 'health'"),
        ("health", {"robust_images": 5, "epsilon": 0.01}, r"pip install '\.\[autoattack\]'"),
        ("health", {"robust_images": 5}, "needs --epsilon"),
        ("health", {"epsilon": 0.01}, "needs --robust-images"),
        ("health", {"probes": ["test"]}, "no use for 'probes'"),
        ("significance", {"probes": ["tests"]}, "'inverted'"),
        ("significance", {"attacks": ["semantik"]}, "Did you mean 'semantic'"),
        ("significance", {"most": 2}, "needs 3 clean"),
        ("adaptive", {}, "needs adaptive members"),
        ("transfer", {}, "two kinds"),
        ("mixed", {"test_share": 0.9}, "Grow the pool"),
    ],
)
def test_what_cannot_be_studied_is_refused_with_the_reason(name, options, message, pool, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyautoattack", None)
    with pytest.raises(MysteryshopError, match=message):
        run_study(name, pool, **options)
