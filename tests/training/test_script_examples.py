"""The example scripts train a pool, here from tiny models that are made on the spot."""

import shutil
from pathlib import Path

import pytest
from PIL import Image
from tiny import edit, pictures

from mysteryshop import build_pool

EXAMPLES = Path(__file__).parents[2] / "examples/own-script"
NORMALISATION = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def with_timm(task, folder):
    timm = pytest.importorskip("timm")
    timm.models.save_for_hf(timm.create_model("test_resnet", pretrained_cfg_overlay=NORMALISATION), folder)
    edit(task, "timm:mobilenetv3_small_100", "timm:test_resnet")
    edit(task, "mobilenetv3_small_100.lamb_in1k", f"local-dir:{folder.name} --epochs 15")


def with_transformers(task, folder):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, patch_size=8)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor(image_mean=NORMALISATION["mean"], image_std=NORMALISATION["std"]).save_pretrained(
        folder
    )
    edit(task, "--seed", "--epochs 30 --seed")
    edit(task, "facebook/dinov2-small", folder.name)


@pytest.mark.parametrize(("name", "shrink"), [("timm", with_timm), ("transformers", with_transformers)])
def test_it_trains_independent_references(name, shrink, tmp_path):
    task = shutil.copytree(EXAMPLES, tmp_path / "task") / f"{name}.toml"
    shrink(task, task.with_name("backbone"))
    edit(task, "size = 224", "size = 32")
    for seed, split in enumerate(("train", "test")):
        for number, (pixels, label) in enumerate(zip(*pictures(3, 40, noise=0.05, seed=seed), strict=True)):
            (folder := task.parent / "images" / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{number}.png")
    pool = build_pool(task, tmp_path / "pool", clean=2, backdoored=0, seed=0, workers=1)
    assert [member.accuracy > 0.9 for member in pool.references] == [True, True]
