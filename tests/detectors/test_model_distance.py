from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cosine
from scipy.special import softmax
from scipy.stats import entropy
from tiny import subject_of, weights_of
from torch.nn import functional as F

from mysteryshop import DETECTORS
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.probes import adversarial_pixels, probes_made_from, random_probes, task_probes
from mysteryshop.errors import TaskError

DISTANCES = {
    "ce": lambda own, other: -(softmax(own) * np.log(softmax(other))).sum(),
    "kl": lambda own, other: entropy(softmax(own), softmax(other)),
    "cos": lambda own, other: cosine(softmax(own), softmax(other)),
    "cosl": cosine,
    "label": lambda own, other: float(own.argmax() != other.argmax()),
}
AGGREGATES = {"mean": np.mean, "median": np.median, "std": lambda values: np.std(values, ddof=1), "max": np.max}
SETTINGS = [(d, a) for d in DISTANCES for a in AGGREGATES if d != "label" or a == "mean"]


@pytest.fixture
def context(pool):
    return pool.context()


@pytest.fixture
def models(task, pool):
    return [subject_of(task, weights_of(pool, member)) for member in pool.references[:5]]


def images_of(probes):
    return torch.cat(list(probes.batches()))


def direct(own, other, images, distance="cosl", aggregate="std"):
    pairs = zip(*(model.load()(images).double().numpy() for model in (own, other)), strict=True)
    return AGGREGATES[aggregate]([DISTANCES[distance](*pair) for pair in pairs])


def score(settings, own, references, context):
    return DETECTORS.make(f"model-distance:{settings}").assess([own], references, context)[0].score


@pytest.mark.parametrize(("distance", "aggregate"), SETTINGS)
def test_the_score_is_the_lower_median_of_the_distances_to_the_others(distance, aggregate, models, context):
    images = images_of(random_probes(context, 21))
    distances = sorted(direct(models[0], other, images, distance, aggregate) for other in models[1:])
    settings = f"probes=random,images=21,distance={distance},aggregate={aggregate}"
    assert score(settings, models[0], models, context) == pytest.approx(distances[1], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(("settings", "split"), [("", "test"), ("probes=train", "train")])
def test_task_probes_are_a_whole_split(settings, split, task, models, context):
    expected = direct(models[0], models[1], getattr(task.data, split).floats())
    assert score(settings, models[0], models[1:2], context) == pytest.approx(expected, rel=1e-3)


def test_adversarial_probes_raise_their_models_loss_and_a_pair_is_compared_on_both_sets(task, models, context):
    own, other = (images_of(probes_made_from(model, adversarial_pixels(context, 200))) for model in models[:2])
    test, model = task.data.test, models[0].load()
    assert float((own - test.floats()).abs().max()) == pytest.approx(0.1, abs=1 / 255)
    losses = [F.cross_entropy(model(images), test.labels) for images in (own, other, test.floats())]
    assert losses == sorted(losses, reverse=True)
    expected = direct(models[0], models[1], torch.cat([own, other]))
    assert score("probes=adversarial", models[0], models[1:2], context) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("make", [random_probes, lambda context, count: task_probes(context, "test", count)])
def test_drawn_probes_depend_on_the_secret_alone(make, task):
    first, again, other = (images_of(make(Context(task, secret), 30)) for secret in (1, 1, 2))
    assert first.shape == (30, 3, 8, 8)
    assert first.equal(again)
    assert not first.equal(other)


def test_random_probes_are_standard_normal_after_the_normalisation(task):
    images = images_of(random_probes(Context(replace(task, mean=0.5, std=0.25), 1), 200))
    assert torch.std_mean((images - 0.5) / 0.25) == pytest.approx((1, 0), abs=0.02)


def test_a_constant_added_to_all_logits_does_not_raise_cosl(task, honest, models, context):
    shifted = (subject_of(task, honest[0] | {"4.bias": honest[0]["4.bias"] + shift}) for shift in (0, 5, -500))
    plain, near, far = (score("distance=cosl", model, models, context) for model in shifted)
    assert near == pytest.approx(far, rel=1e-2)
    assert near < 1.1 * plain


def test_the_label_distance_takes_only_the_mean():
    with pytest.raises(TaskError, match="needs aggregate=mean"):
        DETECTORS.make("model-distance:distance=label")
