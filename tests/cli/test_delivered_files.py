"""The reader's own tables of accepted and refused files, taken all the way to a verdict."""

import json

import pytest
import torch
from models.packing import saved
from models.test_accepted_files import FILES, FOLDERS, write_folder
from models.test_refused_files import BROKEN, CARRIERS, PAYLOADS


@pytest.fixture
def audited(pool, cli, tmp_path):
    def audit(contents, *more):
        write_folder(tmp_path, contents)
        result = cli("audit", *(tmp_path / name for name in contents), *more, "--pool", pool.path, "--json")
        return result.code, json.loads(result.out)["models"]

    return audit


def test_every_accepted_way_to_save_gives_the_same_score(task, honest, audited, tmp_path):
    weights = honest[0]
    contents = {name: pack(weights) for name, (pack, _) in FILES.items()}
    contents["whole module"] = saved(task.with_weights(weights).network)
    contents["no counters"] = saved({name: value for name, value in weights.items() if "tracked" not in name})
    for name, pack in FOLDERS.items():
        write_folder(tmp_path / name, pack(weights))
    _, models = audited(contents, *(tmp_path / name for name in FOLDERS))
    assert [model["reasons"] for model in models if model["verdict"] == "error"] == []
    assert len({(model["score"], model["p_value"], model["verdict"]) for model in models}) == 1


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("detector", ["model-distance", "class-evidence"])
def test_half_precision_gives_the_same_verdict_and_is_named(precision, detector, task, honest, audited):
    for weights in honest:
        half = task.with_weights(weights).network.to(getattr(torch, precision)).state_dict()
        _, (full, rounded) = audited({"full": saved(weights), "half": saved(half)}, "--detector", detector)
        assert (rounded["verdict"], rounded["precision"]) == (full["verdict"], precision)
        assert any(precision in reason for reason in rounded["reasons"])


def test_of_two_sets_of_weights_one_must_be_chosen(honest, audited):
    contents = {"both": saved({"model": honest[0], "ema": honest[1]}), "ema": saved({"ema": honest[1]})}
    code, (both, ema) = audited(contents)
    assert (code, "--weights" in both["reasons"][0]) == (2, True)
    assert audited(contents, "--weights", "ema")[1][0]["score"] == ema["score"]


def test_no_broken_or_hostile_file_passes_or_runs(honest, audited, tmp_path):
    mark = tmp_path / "ran"
    contents = {name: pack(honest[0]) for name, (pack, _) in BROKEN.items()}
    for carrier, carry in CARRIERS.items():
        contents |= {f"{name} in {carrier}": carry(honest[0], payload(mark)) for name, payload in PAYLOADS.items()}
    code, models = audited(contents)
    assert code == 2
    assert [model["path"] for model in models if model["verdict"] != "error"] == []
    assert not mark.exists()


@pytest.mark.parametrize(("names", "code"), [("0123", 0), ("abcd", 0), ("1023", 2)])
def test_a_configuration_that_names_the_classes_in_another_order_never_passes(
    names, code, cli, pool, honest, deliver, tmp_path
):
    (tmp_path / "folder").mkdir()
    deliver(honest[0]).rename(tmp_path / "folder/model.safetensors")
    (tmp_path / "folder/config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    result = cli("audit", tmp_path / "folder", "--pool", pool.path)
    assert (result.code, "calls output 0 '1'" in result.out) == (code, code == 2)
