from statistics import median_low

import pytest
from tiny import weights_of

from mysteryshop import evaluate, import_pool
from mysteryshop.errors import DataError, ModelError
from mysteryshop.verdicts.ranks import youden_threshold


@pytest.fixture
def labels(pool, deliver, tmp_path):
    """Lists the pool's clean models under given marks and truths."""

    def write(*rows):
        lines = [
            f"{deliver(weights_of(pool, member), mark).name},{cells}"
            for member, (mark, cells) in zip(pool.references, rows, strict=False)
        ]
        (tmp_path / "labels.csv").write_text("\n".join(["path,backdoored,attack,target_class,asr", *lines]))
        return tmp_path / "labels.csv"

    return write


def test_figures_worked_out_by_hand(task, labels, marked, tmp_path):
    clean = [(mark, "0,,,") for mark in (1, 2, 3, 10)]
    planted = [(8, "1,a,2,0.9"), (9, "1,a,2,0.9"), (11, "1,b,0,0.9"), (0, "1,b,2,0.1")]
    pool = import_pool(task, labels(*clean, *planted, (99, "0,placebo,,")), tmp_path / "pool")
    (strong,) = evaluate(pool, marked, min_asr=0.25).detectors
    assert (strong.clean, strong.backdoored, strong.errors) == (4, 3, 1)
    assert (strong.fpr, strong.fnr, strong.j) == (0.25, 0, 0.75)
    assert (strong.auroc, strong.target_accuracy, strong.iou) == (pytest.approx(10 / 12), 2 / 3, None)
    assert {kind.attack: kind.auroc for kind in strong.attacks} == {"none": None, "a": 0.75, "b": 1, "placebo": None}
    assert evaluate(pool, marked).detectors[0].auroc == 10 / 16


def test_the_held_out_model_is_neither_a_reference_nor_in_the_threshold(task, pool):
    logits = {m.name: task.with_weights(weights_of(pool, m))(task.data.test.floats()) for m in pool.members}
    units = {name: values / values.norm(dim=1, keepdim=True) for name, values in logits.items()}
    distance = {(a, b): float((1 - (units[a] * units[b]).sum(1)).std()) for a in units for b in units}
    clean = {member.name for member in pool.references}

    def flagged(held_out):
        scores = {name: median_low(distance[name, other] for other in clean - {name, held_out}) for name in units}
        kinds = ([scores[name] for name in kind - {held_out}] for kind in (clean, set(units) - clean))
        return scores[held_out] > youden_threshold(*kinds)

    (figures,) = evaluate(pool).detectors
    assert figures.fpr == sum(map(flagged, clean)) / 19
    assert figures.fnr == 1 - sum(map(flagged, set(units) - clean)) / 4


def test_a_test_set_is_judged_by_the_pools_threshold_and_references(pool, labels, marked):
    result = evaluate(pool, marked, test=labels((-1, "0,,,"), (-2, "0,,,"), (1, "1,a,2,"), (-3, "1,a,2,")))
    (figures,) = result.detectors
    assert (result.protocol, figures.fpr, figures.fnr) == ("test-set", 0, 0.5)
    assert [(kind.attack, kind.flagged, kind.flagged_with_target) for kind in figures.attacks] == [
        ("none", 0, None),
        ("a", 1, 1),
    ]


def test_a_member_cannot_be_in_the_test_set(pool, labels):
    with pytest.raises(DataError, match="is a member of the pool"):
        evaluate(pool, test=labels((0, "0,,,")))


def test_a_model_whose_outputs_overflow_is_named(pool, honest, deliver, tmp_path):
    path = deliver(honest[0] | {name: honest[0][name] * 1e30 for name in ("1.weight", "4.weight")})
    (tmp_path / "labels.csv").write_text(f"path,backdoored\n{path.name},0")
    with pytest.raises(ModelError, match=f"{path.name}: .* infinite"):
        evaluate(pool, test=tmp_path / "labels.csv")
