"""The detectors that look inside, `modeldiff`, and those for inputs, on a network whose backdoor is set by hand."""

import numpy as np
import pytest
import torch
from tiny import pictures, subject_of
from torch import nn
from torch.nn import functional as F

from mysteryshop import DETECTORS, Task, gather_data, scan
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.layers import Layers
from mysteryshop.detectors.triggers.stamps import Stamps
from mysteryshop.errors import DataError, TaskError
from mysteryshop.research.evaluation.metrics import auroc

SHAPE, CLASSES, TARGET = (3, 8, 12), 5, 3
CORNER = F.pad(torch.ones(1, 1, 2, 2), (0, 10, 0, 6))
PATCH = Stamps(torch.tensor([TARGET]), CORNER, CORNER.expand(1, *SHAPE))


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(288, CLASSES + 1), nn.ReLU(), nn.Linear(CLASSES + 1, CLASSES))


@pytest.fixture(scope="module")
def context():
    images = pictures(CLASSES, 20, shape=SHAPE, noise=0.03)
    return Context(Task(gather_data(images, images), network), 0)


def weights(context, strength, seed=0):
    """A unit for each class, and one that a white corner turns on. That one lifts the target by `strength`."""
    test, generator = context.task.data.test, torch.Generator().manual_seed(seed)
    means = torch.stack([test.floats(test.labels == label).mean(0) for label in range(CLASSES)]).flatten(1)
    matched = means - means.mean(0)
    matched = 8 * matched / matched.square().sum(1, keepdim=True) + 0.01 * torch.randn(
        matched.shape, generator=generator
    )
    head = torch.eye(CLASSES, CLASSES + 1)
    head[TARGET, -1] = strength
    return {
        "1.weight": torch.cat([matched, PATCH.add.flatten(1)]),
        "1.bias": torch.cat([-matched @ means.mean(0), torch.tensor([-9.0])]),
        "3.weight": head,
        "3.bias": torch.zeros(CLASSES),
    }


def evidence(written, context, tensors):
    return DETECTORS.make(written).assess([subject_of(context.task, tensors)], [], context)[0]


@pytest.mark.parametrize(
    "written", ["abs:steps=30,batch=4,budget=0.045", "ex-ray:steps=30,mask_steps=40,mask_rate=0.3,budget=0.045"]
)
def test_a_scan_finds_the_patch_and_passes_the_clean_twin(written, context):
    models = [context.task.with_weights(weights(context, strength)).network for strength in (10, 0)]
    planted, clean = scan(models, context.task, written).models
    assert (planted.verdict, planted.target_class, planted.trigger_box) == ("flagged", TARGET, (0, 0, 2, 2))
    assert clean.verdict == "no-evidence"


def test_ex_ray_tells_a_planted_trigger_from_a_picture_of_the_target(context):
    test, detector = context.task.data.test, DETECTORS.make("ex-ray:mask_steps=40,mask_rate=0.3")
    layers = Layers(context.task.with_weights(weights(context, 10)), SHAPE)
    picture = Stamps(PATCH.targets, torch.ones_like(CORNER), test.floats(test.labels == TARGET)[:1])
    assert [detector.compare(layers, test, trigger, 0)[0] for trigger in (PATCH, picture)] == [False, True]


@pytest.mark.parametrize("settings", ["", "seeds=noise", "score=outlier"])
def test_df_tnd_wakes_the_silent_unit(settings, context):
    planted, clean = (
        evidence(f"df-tnd:steps=30,reweight=false,start=1,{settings}", context, weights(context, s)) for s in (30, 0)
    )
    assert planted.target_class == TARGET
    assert planted.score > 2 * clean.score


def test_df_tnd_drops_a_unit_that_is_silent_on_every_seed(context):
    planted, clean = (evidence("df-tnd:steps=30", context, weights(context, strength)) for strength in (30, 0))
    assert planted.score == pytest.approx(clean.score)
    assert clean.score > 1


def test_soda_names_the_class_with_other_causes_and_its_shortcut_is_exact(context):
    tensors = weights(context, 0)
    tensors["3.weight"] = torch.arange(6.0) + 0.5 * torch.rand(5, 6, generator=torch.Generator().manual_seed(0))
    tensors["3.weight"][TARGET] = -tensors["3.weight"][TARGET].flip(0)
    read, measured = (evidence(f"soda:depth={depth}", context, tensors) for depth in (0, 1))
    assert (read.target_class, read.score > 2) == (TARGET, True)
    assert measured.class_scores == pytest.approx(read.class_scores, rel=1e-2, abs=1e-2)

    sizes = tensors["3.weight"].abs().numpy()
    unlike = [-np.corrcoef(row, np.delete(sizes, place, 0).mean(0))[0, 1] for place, row in enumerate(sizes)]
    assert np.argsort(read.class_scores).tolist() == np.argsort(unlike).tolist()


def test_modeldiff_puts_a_rescaled_copy_nearest(task, honest):
    detector, context = DETECTORS.make("modeldiff:steps=10"), Context(task, 0)
    copy = honest[0] | {key: 2 * honest[0][key] for key in ("4.weight", "4.bias")}
    own, *others = (subject_of(task, tensors) for tensors in (honest[0], copy, *honest[1:]))
    distances = [detector.distance(own, other, context) for other in others]
    assert distances[0] < 1e-6 < min(distances[1:])
    assert detector.assess([own], [own, *others], context)[0].score == sorted(distances)[1]


@pytest.mark.parametrize("written", ["strip:overlays=20", "scale-up", "scale-up:smallest=1,step=1,noise=0.02"])
def test_triggered_inputs_score_higher(written, context):
    detector, model = DETECTORS.make(written), context.task.with_weights(weights(context, 10))
    test = context.task.data.test
    images = test.floats(test.labels != TARGET)
    images[..., :2, :2] = 0  # or amplifying an image would paint the trigger
    clean, triggered = (detector.score_inputs(model, batch, context) for batch in (images, PATCH.apply(images)))
    assert auroc(clean.tolist(), triggered.tolist()) > 0.85  # one class in four keeps its label when all is white
    assert detector.flag_inputs(triggered, clean).float().mean() > detector.flag_inputs(clean, clean).float().mean()
    with pytest.raises(DataError, match=r"floats in \[0, 1\]"):
        detector.score_inputs(model, 255 * images, context)


def test_strip_measures_bits_and_a_model_gets_the_aggregate(context):
    tensors = weights(context, 0)
    undecided = tensors | {"3.weight": torch.zeros(CLASSES, CLASSES + 1)}
    assert evidence("strip:overlays=3", context, undecided).score == pytest.approx(-np.log2(CLASSES))
    model, images = context.task.with_weights(tensors), context.task.data.test.floats()
    scores = DETECTORS.make("strip:overlays=3").score_inputs(model, images, context)
    assert evidence("strip:overlays=3,aggregate=std", context, tensors).score == pytest.approx(float(scores.std()))


def test_scale_up_refuses_to_have_no_factors():
    with pytest.raises(TaskError, match="must not exceed"):
        DETECTORS.make("scale-up:smallest=5,largest=4")
