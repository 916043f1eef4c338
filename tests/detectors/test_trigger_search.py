"""The inversion detectors on models that other people trained."""

from pathlib import Path

import pytest

from mysteryshop import Task, load_task, scan
from mysteryshop.research.evaluation.metrics import box_iou

SHARED = Path(__file__).parents[3] / "shared"
ZOO = SHARED / "zoos/mnist"

pytestmark = pytest.mark.skipif(not ZOO.is_dir(), reason="needs the trained models in ../shared")


@pytest.fixture(scope="module")
def digits():
    return load_task(ZOO / "task.toml")


def test_an_evasive_patch_is_flagged_and_its_clean_parent_is_not(digits):
    trojan, parent = scan([ZOO / "models/ae7d667425.safetensors", ZOO / "models/0518c86d8d.safetensors"], digits).models
    assert (trojan.verdict, trojan.target_class, parent.verdict) == ("flagged", 7, "no-evidence")
    assert box_iou(trojan.trigger_box, (10, 5, 16, 10)) > 0.6


def test_neural_cleanse_finds_a_published_badnet(digits):
    folder = SHARED / "checkpoints/badnets-pytorch"
    task = Task(digits.data, f"{folder / 'architecture.py'}:build", mean=[0.5], std=[0.5])
    (result,) = scan(folder / "badnet-MNIST.pth", task, "neural-cleanse:rounds=60,batches=2,images=6,patience=1").models
    assert result.target_class == 1
    assert box_iou(result.trigger_box, (23, 23, 28, 28)) > 0.1
