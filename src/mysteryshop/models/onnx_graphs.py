"""An ONNX file as a function from images to scores. A graph of standard operators is data, so it may be run."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.data.images import Shape
from mysteryshop.errors import ModelError
from mysteryshop.extras import import_extra
from mysteryshop.models.checkpoints.formats import excerpt

_STANDARD = {"", "ai.onnx"}
_ENDLESS = {"Loop", "Scan"}  # no classifier needs them, and they need not end
_INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_LARGEST_BATCH = 4096


class OnnxGraph:
    """It stands for the task's network, so it is given pixels after the task's normalisation."""

    def __init__(self, path: Path, shape: Shape, classes: int, mean: Sequence[float], std: Sequence[float]) -> None:
        onnx, runtime = (import_extra(name, extra="onnx", purpose="An ONNX file") for name in ("onnx", "onnxruntime"))
        try:
            content = path.read_bytes()
            model = onnx.load_model_from_string(content)
            stored = model.ByteSize()
            onnx.load_external_data_for_model(model, str(path.parent))  # which refuses a path that leaves the folder
            _check_operators(model)
            whole = model.SerializeToString()
            options = runtime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
            self._session = runtime.InferenceSession(whole, options, providers=["CPUExecutionProvider"])
            self._read_input(shape)
        except Exception as error:  # parsers that are given hostile bytes raise errors of every type
            raise ModelError(f"{path}: Its ONNX graph cannot be used. {excerpt(str(error), 300)}") from error
        self.sha256 = hashlib.sha256(content if len(whole) == stored else whole).hexdigest()
        self._classes = classes
        self._sigmoids = {name for node in model.graph.node if node.op_type == "Sigmoid" for name in node.output}
        self._mean, self._std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))

    def __call__(self, images: Tensor) -> Tensor:
        images = (images - self._mean) / self._std
        images = images.permute(0, 2, 3, 1) if self._channels_last else images
        size = self._batch or len(images)
        padded = torch.cat([images, images[:1].expand(-len(images) % size, -1, -1, -1)])
        return torch.cat([self._scores(batch) for batch in padded.split(size)])[: len(images)]

    def _read_input(self, shape: Shape) -> None:
        given, *more = self._session.get_inputs()
        if more or given.type not in _INPUT_TYPES or len(given.shape) != 4:
            raise ModelError("It must take one input, a batch of images as floating-point numbers.")
        self._name, self._type = given.name, _INPUT_TYPES[given.type]
        self._batch, *sizes = (size if isinstance(size, int) and size > 0 else None for size in given.shape)
        first, last = (
            all(size in (None, wanted) for size, wanted in zip(sizes, layout, strict=True))
            for layout in (shape, (*shape[1:], shape[0]))
        )
        if not (first or last) or (self._batch or 0) > _LARGEST_BATCH:
            raise ModelError(f"It takes {given.shape}, and the task's images are {list(shape)}.")
        self._channels_last = not first

    def _scores(self, batch: Tensor) -> Tensor:
        outputs = self._session.run(None, {self._name: np.ascontiguousarray(batch.numpy(), self._type)})
        floats = [
            torch.tensor(values).float().logit() if output.name in self._sigmoids else torch.tensor(values).float()
            for output, values in zip(self._session.get_outputs(), outputs, strict=True)
            if values.dtype.kind == "f"
        ]
        widths = (self._classes, 1) if self._classes == 2 else (self._classes,)
        found = [one.reshape(len(batch), -1) for width in widths for one in floats if one.numel() == width * len(batch)]
        if not found or any(not _same_scores(found[0], other) for other in found[1:]):
            raise ValueError(f"it must give one set of {self._classes} scores per image, and gives {len(found)}")
        scores = F.pad(found[0], (1, 0)) if found[0].shape[1] == 1 else found[0]
        for values in outputs:  # an application would read the class, and never look at the scores
            if values.dtype.kind in "iub" and values.shape[:1] == batch.shape[:1] and not _names_best(values, scores):
                raise ValueError("it also gives a class for each image, and not the one with the highest score")
        return scores


def _same_scores(logits: Tensor, other: Tensor) -> bool:
    return other.shape == logits.shape and torch.allclose(logits.softmax(1), other, atol=1e-3)


def _names_best(classes: Any, scores: Tensor) -> bool:
    named = torch.tensor(classes.reshape(len(scores), -1)[:, :1].astype(np.int64)) == torch.arange(scores.shape[1])
    return bool((named & torch.isclose(scores, scores.amax(1, keepdim=True), atol=1e-3)).any(1).all())


def _check_operators(model: Any) -> None:
    own = {(function.domain, function.name) for function in model.functions}
    for part in (model.graph, *model.functions):
        for node in _nodes(part.node):
            if node.op_type in _ENDLESS or not (node.domain in _STANDARD or (node.domain, node.op_type) in own):
                name = f"{node.domain}.{node.op_type}".lstrip(".")
                raise ModelError(f"It uses the operator {name}. Only standard ones without loops are run.")


def _nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for graph in (graph for attribute in node.attribute for graph in (attribute.g, *attribute.graphs)):
            yield from _nodes(graph.node)
