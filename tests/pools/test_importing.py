from dataclasses import replace

import pytest
from tiny import weights_of

from mysteryshop import audit, evaluate, import_pool
from mysteryshop.errors import DataError, ModelError, TaskError
from mysteryshop.models.checkpoints import weights_digest


@pytest.fixture
def labels(tmp_path, deliver):
    def write(*rows):
        lines = [f"{deliver(tensors).name},{cells}" for tensors, cells in rows]
        (tmp_path / "labels.csv").write_text("\n".join(["path,backdoored,attack,target_class,asr", *lines]))
        return tmp_path / "labels.csv"

    return write


def test_models_are_copied_with_their_truth_and_only_honest_ones_are_references(task, honest, labels, tmp_path):
    listed = labels((honest[0], "0,clean,,"), (honest[1], "1,,3,62%"), (honest[2], "0,placebo,,"))
    pool = import_pool(task, listed, tmp_path / "pool")
    assert import_pool(task, listed, tmp_path / "pool").fingerprint == pool.fingerprint
    for path in tmp_path.glob("*.safetensors"):
        path.unlink()
    by_weights = {weights_digest(weights_of(pool, member)): member for member in pool.members}
    clean, backdoored, control = (by_weights[weights_digest(tensors)] for tensors in honest)
    assert pool.references == [clean]
    assert (backdoored.attack, backdoored.target_class, backdoored.asr) == ("unknown", 3, 0.62)
    assert (control.backdoored, control.attack) == (False, "placebo")


def test_a_faulty_row_is_named(task, honest, labels, tmp_path):
    with pytest.raises(DataError, match=r"delivery-1.* and .*delivery-0.* hold the same weights"):
        import_pool(task, labels((honest[0], "0,,,"), (honest[0], "0,,,")), tmp_path / "pool")
    with pytest.raises(DataError, match=r"delivery-2.*target_class is 4"):
        import_pool(task, labels((honest[0], "1,,4,")), tmp_path / "pool")
    with pytest.raises(ModelError, match=r"delivery-3.*Missing"):
        import_pool(task, labels(({}, "0,,,")), tmp_path / "pool")


def test_a_pool_without_a_recipe_is_said_to_be_of_no_use_to_audit(task, pool, labels, marked, tmp_path, capsys):
    listed = labels(*((weights_of(pool, member), f"{member.backdoored:d},,,") for member in pool.members))
    import_pool(task, listed, tmp_path / "whole")
    assert "will refuse" not in capsys.readouterr().err
    imported = import_pool(replace(task, recipe=None), listed, tmp_path / "pool", detector=marked)
    assert "`audit` will refuse this pool" in capsys.readouterr().err
    with pytest.raises(TaskError, match=r"no \[recipe\]"):
        audit("unread", imported)
    (figures,) = evaluate(imported, workers=1).detectors
    assert (figures.auroc, {model.verdict for model in figures.models}) == (0.5, {None})
