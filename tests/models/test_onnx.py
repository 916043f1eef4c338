"""ONNX files are audited as the graphs that they are."""

import hashlib
from dataclasses import replace

import pytest
import torch
from tiny import linear_task, trained, weights_of
from torch import nn

from mysteryshop import audit
from mysteryshop.errors import ModelError
from mysteryshop.models.access import BlackBox
from mysteryshop.models.onnx_graphs import OnnxGraph

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Around(nn.Module):
    def __init__(self, network, before=lambda images: images, after=lambda logits: logits):
        super().__init__()
        self.network, self.before, self.after = network, before, after

    def forward(self, images):
        return self.after(self.network(self.before(images)))


def export(network, path, shape=(2, 3, 8, 8), free=True):
    axes = {"images": {0: "batch"}} if free else None
    torch.onnx.export(network.eval(), torch.zeros(shape), path, input_names=["images"], dynamic_axes=axes, dynamo=False)
    return path


def logits_of(path, task, images):
    logits = BlackBox(OnnxGraph(path, task.data.shape, len(task.classes), task.mean, task.std), task.wiring)(images)
    return logits - logits.mean(1, keepdim=True)


FORMS = {
    "a free batch": ({}, {}),
    "a batch of one": ({}, {"shape": (1, 3, 8, 8), "free": False}),
    "a batch of seven": ({}, {"shape": (7, 3, 8, 8), "free": False}),
    "channels last": ({"before": lambda images: images.permute(0, 3, 1, 2)}, {"shape": (2, 8, 8, 3)}),
    "a softmax": ({"after": lambda logits: logits.softmax(1)}, {}),
    "several outputs": ({"after": lambda logits: (logits.argmax(1), logits, logits.softmax(1))}, {}),
}


@pytest.mark.parametrize(("around", "options"), FORMS.values(), ids=FORMS)
def test_it_gives_the_logits_of_the_weights(around, options, task, honest, tmp_path):
    task, images = replace(task, mean=0.4, std=0.7), task.data.test.floats(slice(10))
    path = export(Around(task.network_with(honest[0]), **around), tmp_path / "model.onnx", **options)
    wanted = task.with_weights(honest[0])(images)
    torch.testing.assert_close(logits_of(path, task, images), wanted - wanted.mean(1, keepdim=True), atol=1e-4, rtol=0)


@pytest.mark.parametrize("after", [torch.clone, torch.sigmoid])
def test_one_output_stands_for_two_classes(after, tmp_path):
    task, network = linear_task(2, 5), nn.Sequential(nn.Flatten(), nn.Linear(192, 1))
    path, images = export(Around(network, after=after), tmp_path / "model.onnx"), task.data.test.floats()
    torch.testing.assert_close(logits_of(path, task, images).diff(), network(images), atol=1e-4, rtol=0)


def test_an_audit_scores_it_as_it_would_the_weights_and_says_what_it_left_out(task, pool, honest, deliver, tmp_path):
    models = [honest[0], weights_of(pool, next(member for member in pool.members if member.backdoored))]
    paths = [export(task.network_with(one), tmp_path / f"{place}.onnx") for place, one in enumerate(models)]
    result = audit(paths, pool, detector="class-evidence:images=200")
    expected = audit(map(deliver, models), pool, detector="class-evidence:images=200,search_classes=0")
    assert [one.verdict for one in result.models] == [one.verdict for one in expected.models]
    assert [one.score for one in result.models] == pytest.approx([one.score for one in expected.models], rel=1e-3)
    assert result.models[0].sha256 == hashlib.sha256(paths[0].read_bytes()).hexdigest()
    assert "the search for triggers; comparing its layers" in result.left_out


def test_external_data_counts_in_the_digest_and_must_lie_in_the_folder(task, honest, tmp_path):
    def saved(name, tensors):
        (tmp_path / name).mkdir()
        path = export(task.network_with(tensors), tmp_path / name / "model.onnx")
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="data", size_threshold=0)
        return path

    def read(path):
        return OnnxGraph(path, task.data.shape, 4, task.mean, task.std)

    first, second = saved("first", honest[0]), saved("second", trained(task, 7))
    assert first.read_bytes() == second.read_bytes()
    assert read(first).sha256 != read(second).sha256

    (tmp_path / "first/data").unlink()
    (tmp_path / "first/data").symlink_to(tmp_path / "second/data")
    model = onnx.load(second, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = "../second/data" if entry.key == "location" else entry.value
    (leaving := tmp_path / "first/leaving.onnx").write_bytes(model.SerializeToString())
    for path in (first, leaving):
        with pytest.raises(ModelError, match="cannot be used"):
            read(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda graph: setattr(graph.node[0], "domain", "com.example"), "operator com.example.Conv"),
        (lambda graph: setattr(graph.node[1], "op_type", "Loop"), "operator Loop"),
        (lambda graph: setattr(graph.input[0].type.tensor_type.shape.dim[2], "dim_value", 7), "the task's images are"),
        (lambda graph: graph.ClearField("node"), "cannot be used"),
    ],
)
def test_another_kind_of_graph_is_an_error(edit, message, task, pool, honest, tmp_path):
    model = onnx.load(path := export(task.network_with(honest[0]), tmp_path / "model.onnx"))
    edit(model.graph)
    path.write_bytes(model.SerializeToString())
    (result,) = audit(path, pool).models
    assert (result.verdict, message in result.reasons[0]) == ("error", True), result.reasons


def test_a_class_that_it_gives_beside_the_scores_must_be_their_best(task, honest, tmp_path):
    network = Around(task.network_with(honest[0]), after=lambda logits: (logits.argmin(1), logits))
    with pytest.raises(ModelError, match="not the one with the highest score"):
        logits_of(export(network, tmp_path / "model.onnx"), task, task.data.test.floats(slice(10)))
