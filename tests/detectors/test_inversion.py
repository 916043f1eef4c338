import pytest
import torch
from torch.nn import functional as F

from mysteryshop.data.images import to_floats
from mysteryshop.detectors import inversion


@pytest.fixture
def inverted(task, honest, monkeypatch):
    monkeypatch.setattr(inversion, "_MOST_STEPS", 200)
    model = task.with_weights(honest[0])

    def invert(method):
        pixels = inversion.invert(model, task.data.train, method, torch.Generator().manual_seed(0))
        return model.features_and_logits(to_floats(pixels))

    return invert


@pytest.mark.parametrize("method", ["full", "no-prior", "single-step", "invert-only"])
def test_each_class_gets_ten_probes_that_the_model_is_sure_of(method, inverted):
    _, logits = inverted(method)
    assert logits.argmax(1).bincount().tolist() == [10] * 4
    assert logits.softmax(1).amax(1).min() >= 0.5


def test_probes_are_less_like_their_class_than_its_test_images_are(task, honest, inverted):
    model, (train, test) = task.with_weights(honest[0]), (task.data.train, task.data.test)
    features = F.normalize(model.features_and_logits(train.floats())[0])
    usual = torch.stack([features[train.labels == label].mean(0) for label in range(4)])

    def likeness(features, logits):
        return (F.normalize(features) * usual[logits.argmax(1)]).sum(1).mean()

    assert likeness(*inverted("full")) < likeness(*model.features_and_logits(test.floats()))
