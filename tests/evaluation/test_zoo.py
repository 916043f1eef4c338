"""The paper's detector on CIFAR-10 models from an independent trainer, against an independent implementation."""

import json
from pathlib import Path

import pytest

ZOO = Path(__file__).parents[3] / "shared/zoos/cifar10"
J_AND_AUROC = {"semantic": (0.707, 0.993), "adaptive": (0.257, 0.657), "mimic": (0.825, 0.994)}


@pytest.mark.skipif(not ZOO.is_dir(), reason="the CIFAR-10 zoo is not in ../shared")
def test_model_distance_gives_the_known_figures(cli, tmp_path):
    assert cli("pool", "import", ZOO / "task.toml", ZOO / "labels.csv", "--out", tmp_path, "--alpha", 0.01).code == 0
    # Twenty references cannot support that α, which spares the slow verdicts and leaves these figures as they are.
    (figures,) = json.loads(cli("evaluate", tmp_path, "--detector", "model-distance", "--json").out)["detectors"]
    found = {kind["attack"]: (round(kind["j"], 3), round(kind["auroc"], 3)) for kind in figures["attacks"] if kind["j"]}
    assert found == J_AND_AUROC
