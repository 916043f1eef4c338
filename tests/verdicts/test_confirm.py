import json

import pytest
import torch
from PIL import Image
from report.samples import words_in
from tiny import run_of, weights_of

from mysteryshop import ATTACKS, confirm
from mysteryshop.data.images import to_pixels
from mysteryshop.errors import DataError


@pytest.fixture(scope="module")
def patched(task, tmp_path_factory):
    """A backdoored model, and a folder of test images with its patch."""
    planted = ATTACKS.make("patch:share=0.2,longest=3").train(run_of(task, 1))
    folder = tmp_path_factory.mktemp("suspected")
    for number, pixels in enumerate(to_pixels(planted.trigger(task.data.test.floats(slice(40))))):
        Image.fromarray(pixels.numpy()).save(folder / f"{number}.png")
    return planted, folder


def test_the_trigger_confirms_the_backdoor_and_no_honest_model(patched, pool, honest, deliver, cli, tmp_path):
    planted, folder = patched
    path, report = deliver(planted.model.network.state_dict()), tmp_path / "report.html"
    run = cli("confirm", path, "--pool", pool.path, "--images", folder, "--json", "--report", report)
    result = json.loads(run.out)
    (model,), row = result["models"], result["class_shares"][planted.target_class]
    assert (run.code, model["p_value"], model["target_class"]) == (1, 0.05, planted.target_class)
    assert row["share"] > 0.9 > 0.6 > row["reference_high"] >= row["reference_mean"]
    assert sum(row["reference_mean"] for row in result["class_shares"]) == pytest.approx(1)
    assert "far more often than honest ones do" in words_in(report.read_text())
    assert report.read_text().count("data:image/png") == 16

    passed = cli("confirm", deliver(honest[0]), "--pool", pool.path, "--images", folder)
    assert (passed.code, "References, most" in passed.out) == (0, True)


def test_each_reference_gets_a_valid_p_value(patched, task, pool):
    models = [task.network_with(weights_of(pool, member)) for member in pool.references]
    for place, model in enumerate(models):  # so that none is taken for the member itself, and each meets its twin
        model.mark += 1 + place
    p_values = sorted(confirm(model, pool, patched[1]).models[0].p_value for model in models)
    assert all(p_value >= rank / 20 for rank, p_value in enumerate(p_values, 1))
    assert len(set(p_values)) > 3


def test_a_narrow_lead_accuses_nobody(patched, task, pool, honest):
    model, first = task.with_weights(honest[0]), patched[0].trigger(task.data.test.floats(slice(12)))

    def slightly_odd(images):
        """Sends a few of the suspected images, and no others, to class 0."""
        return model(images) + 99 * torch.eye(4)[0] * (
            torch.cdist(images.flatten(1), first.flatten(1)).amin(1, True) < 0.1
        )

    (result,) = (confirmation := confirm(slightly_odd, pool, patched[1])).models
    assert "left out: rounding" in confirmation.notes[-1]
    assert (result.p_value, result.verdict, result.cause) == (0.05, "inconclusive", "weak-evidence")


def test_a_model_with_its_classes_in_another_order_is_not_accused(patched, pool, honest, deliver):
    shuffled = honest[0] | {name: honest[0][name].roll(1, 0) for name in ("4.weight", "4.bias")}
    assert confirm(deliver(shuffled), pool, patched[1]).models[0].cause == "misfit"


def test_too_few_images_are_refused(pool, honest, deliver, tmp_path):
    with pytest.raises(DataError, match="holds 0 images"):
        confirm(deliver(honest[0]), pool, tmp_path)
