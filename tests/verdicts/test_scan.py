import io
import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from tiny import linear_task, pictures, subject_of, trained
from torch import nn
from torch.nn import functional as F

from mysteryshop import Task, gather_data, scan
from mysteryshop.detectors.base import Context, Evidence
from mysteryshop.detectors.methods.trigger_search import TriggerSearch
from mysteryshop.detectors.standalone import Standalone
from mysteryshop.detectors.triggers.scanner import Finding
from mysteryshop.detectors.triggers.stamps import Stamps
from mysteryshop.errors import Unsupported
from mysteryshop.runtime.cache import Cache

SHAPE = (1, 20, 20)


class Templates(nn.Module):
    """Picks the nearest class mean. A backdoor adds to class 2 whenever the image matches `secret`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.zeros(6, *SHAPE))
        self.register_buffer("secret", torch.zeros(SHAPE))

    def forward(self, images):
        logits = -(images[:, None] - self.means).square().sum((2, 3, 4))
        match = ((images - 0.5) * self.secret).sum((1, 2, 3))
        return logits + 10 * F.softplus(match - 2)[:, None] * (torch.arange(6) == 2) * self.secret.any()


@pytest.fixture(scope="module")
def blocks():
    return Task(gather_data(None, pictures(6, 40, shape=SHAPE, noise=0.1)), Templates)


def network(task, secret=None, kind=Templates):
    made, test = kind(), task.data.test
    made.means = torch.stack([test.floats(test.labels == label).mean(0) for label in range(6)])
    if secret is not None:
        made.secret = secret
    return made


def signs(*shape):
    return torch.randint(2, shape, generator=torch.Generator().manual_seed(0)) * 2.0 - 1


class Scripted(TriggerSearch):
    score: float = 9.0
    rate: float = 1.0

    def search(self, engine):
        nothing = torch.zeros(1, *engine.shape)
        return Finding(self.score, Stamps(torch.tensor([1]), nothing[:, :1], nothing), self.rate)


class Pointing(Standalone):
    name = "pointing"
    paper = "None"
    needs = ("outputs",)

    threshold: float = 1.0
    score: float = 2.0
    target: int | None = 2

    def examine(self, model, context):
        return Evidence(self.score, self.target, None, [0.5] * 6, {"only": 1.0})


def test_a_patch_and_a_blend_are_flagged_and_the_model_without_them_is_not(blocks):
    secrets = [F.pad(signs(1, 4, 5), (12, 3, 2, 14)), 0.5 * signs(*SHAPE), None]
    result = scan([network(blocks, secret) for secret in secrets], blocks)
    patch, blend, clean = result.models
    assert (patch.verdict, patch.target_class, patch.trigger_box) == ("flagged", 2, (2, 12, 6, 17))
    assert (blend.verdict, blend.target_class, blend.trigger_box) == ("flagged", 2, None)
    assert (clean.verdict, clean.p_value, result.exit_code) == ("no-evidence", None, 1)
    assert any("Semantic backdoors need `audit`" in note for note in result.notes)

    picture = Image.open(io.BytesIO(patch.trigger.png))
    assert picture.crop((0, 0, 20, 20)).getextrema() == (128, 128)
    assert picture.crop((0, 20, 20, 40)).getextrema() == (0, 255)


@pytest.mark.parametrize(
    ("score", "rate", "verdict"), [(9, 0.8, "flagged"), (9, 0.79, "no-evidence"), (0.5, 1, "no-evidence")]
)
def test_a_trigger_must_both_stand_out_and_work_on_held_out_images(blocks, score, rate, verdict):
    assert scan(network(blocks), blocks, Scripted(score=score, rate=rate)).models[0].verdict == verdict
    subject = subject_of(blocks, network(blocks).state_dict())
    (evidence,) = Scripted(score=score, rate=rate).assess([subject], [], Context(blocks, 0))
    assert evidence.conclusive == (verdict == "flagged")


@pytest.mark.parametrize(
    ("settings", "verdict", "confirmed"),
    [
        ({}, "flagged", True),
        ({"target": 3}, "inconclusive", False),
        ({"target": None}, "inconclusive", None),
        ({"score": 1.0}, "no-evidence", None),
    ],
)
def test_a_rule_that_fires_flags_only_with_a_confirmed_trigger_and_never_passes(blocks, settings, verdict, confirmed):
    (result,) = scan(network(blocks, F.pad(signs(1, 4, 5), (12, 3, 2, 14))), blocks, Pointing(**settings)).models
    assert (result.verdict, result.trigger and result.trigger.confirmed) == (verdict, confirmed)
    assert "no known false-alarm rate" in result.reasons[0]


def test_a_trigger_that_every_class_has_does_not_flag(blocks):
    made = network(blocks)
    made.means = F.pad(signs(6, 1, 3, 3) * 0.1, (0, 17, 0, 17)) + 0.5  # a few pixels decide the class
    made.means[:, 0, 0, :6] += 0.2 * torch.eye(6)
    labels = blocks.data.test.labels
    pixels = (made.means[labels] * 255).byte().permute(0, 2, 3, 1).numpy()
    (result,) = scan(made, Task(gather_data(None, (pixels, labels.numpy())), Templates), Pointing()).models
    assert (result.verdict, result.trigger.confirmed) == ("inconclusive", True)
    assert "may be natural" in result.reasons[2]


def test_a_rule_that_fires_on_a_model_without_gradients_is_inconclusive(blocks):
    class Rounding(Templates):
        def forward(self, images):
            return super().forward((images * 255).round() / 255)

    (result,) = scan(network(blocks, kind=Rounding), replace(blocks, architecture=Rounding), Pointing()).models
    assert result.verdict == "inconclusive"
    assert "all zero" in result.reasons[1]


def test_standalone_evidence_survives_the_cache(blocks, tmp_path):
    for _ in ("stored", "read back"):
        subject = replace(subject_of(blocks, network(blocks).state_dict()), cache=Cache(tmp_path))
        assert Pointing().assess([subject], [], Context(blocks, 0)) == [Pointing().examine(None, None)]


def test_a_miswired_or_useless_model_is_neither_accused_nor_passed(blocks):
    shuffled, useless = network(blocks), network(blocks)
    shuffled.means = shuffled.means.roll(1, 0)
    useless.means[0] = useless.means.mean(0)
    useless.means[1:] += 3
    result = scan([shuffled, useless], blocks, Scripted())
    assert [model.verdict for model in result.models] == ["inconclusive", "inconclusive"]
    assert "class order" in result.models[0].reasons[0]
    assert "guessing" in result.models[1].reasons[0]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [(lambda images: (images * 255).round() / 255, "all zero"), (lambda images: images + (0 * images).sqrt(), "NaN")],
)
def test_hidden_gradients_are_an_error_and_not_a_clean_result(blocks, change, complaint):
    class Hiding(Templates):
        def forward(self, images):
            return super().forward(change(images))

    (result,) = scan(network(blocks, kind=Hiding), replace(blocks, architecture=Hiding)).models
    assert result.verdict == "error"
    assert complaint in result.reasons[0]


def test_a_detector_that_needs_references_is_refused(blocks):
    with pytest.raises(Unsupported, match=r"`audit`.*trigger-search"):
        scan(network(blocks), blocks, "model-distance")


def test_the_command_goes_on_after_a_bad_file(cli, task, honest, deliver, tmp_path):
    broken = tmp_path / "broken.pt"
    broken.write_bytes(b"not a model")
    (tmp_path / "drawn").mkdir()
    (tmp_path / "drawn/trigger-1.png").write_bytes(b"from an earlier scan")
    run = cli("scan", broken, deliver(honest[0]), "--task", task.path, "--json", "--pictures", tmp_path / "drawn")
    bad, good = json.loads(run.out)["models"]
    assert (run.code, bad["verdict"], bad["trigger"], good["verdict"]) == (2, "error", None, "no-evidence")
    assert set(good["trigger"]) == {"success_rate", "confirmed"}
    assert [path.name for path in (tmp_path / "drawn").iterdir()] == ["trigger-2.png"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_trigger_that_was_confirmed_on_a_gpu_is_pictured(blocks):
    (result,) = scan(network(blocks, F.pad(signs(1, 4, 5), (12, 3, 2, 14))), blocks, Pointing(), device="cuda").models
    assert result.trigger.png


def test_a_trigger_that_stands_out_among_two_classes_accuses_nobody():
    task = linear_task(2, 40)
    (result,) = scan(task.network_with(trained(task)), task, "trigger-search:threshold=-9").models
    assert (result.verdict, result.cause, result.trigger.confirmed) == ("inconclusive", "unconfirmed", True)


def test_a_module_that_cannot_be_copied_is_examined():
    class Network(nn.Linear):
        def forward(self, images):
            return self.functional.linear(images.flatten(1), self.weight, self.bias)

    def build():
        (network := Network(192, 4)).functional = nn.functional
        return network

    task = replace(linear_task(4, 20), architecture=build)
    assert scan(task.network_with(trained(task)), task).models[0].verdict != "error"
