"""Robust accuracy under AutoAttack (Croce and Hein, 2020), through the `pyautoattack` package."""

from typing import Any

import torch

from mysteryshop.data.images import batch_size_for
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.probes import task_sample
from mysteryshop.errors import TaskError, Unsupported
from mysteryshop.models.classifier import Classifier
from mysteryshop.research.studies.results import Settings
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Measurement, Subject
from mysteryshop.tasks.task import Task

_MOST_TARGETS = 9
_FEWEST_CLASSES_FOR_DLR = 4  # the targeted loss reads the four largest logits


def attack_radius(settings: Settings, task: Task) -> float | None:
    """ε, or None if robust accuracy was not asked for."""
    if not settings.robust_images:
        if settings.epsilon:
            raise TaskError("--epsilon is for robust accuracy, which needs --robust-images.")
        return None
    if settings.epsilon:
        return settings.epsilon
    if task.recipe and task.recipe.adversarial:
        return task.recipe.adversarial.epsilon
    raise TaskError("The recipe is not adversarial, so robust accuracy needs --epsilon, such as 0.0157.")


def survivors(subject: Subject, context: Context, epsilon: float, count: int) -> tuple[int, int]:
    """How many test images the model still gets right under attack, and how many were tried."""
    test, index = task_sample(context, "test", count)

    def attack(model: Classifier) -> Tensors:
        ensemble = _standard_ensemble(model, epsilon, len(test.classes))
        right = []
        with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):  # it reseeds
            for part in index.split(batch_size_for(test.shape)):
                images, labels = test.floats(part).contiguous().to(model.device), test.labels[part]
                moved, _ = ensemble.run_standard_evaluation(images, labels.to(model.device), batch_size=len(part))
                right.append(model.predict([moved]).argmax(1) == labels)
        return {"right": torch.cat(right)}

    return int(
        subject.measure(Measurement(context.key("autoattack", epsilon, len(index)), attack))["right"].sum()
    ), len(index)


def _standard_ensemble(model: Classifier, epsilon: float, classes: int) -> Any:
    try:
        from pyautoattack import AutoAttack
    except ImportError:
        raise Unsupported(
            "Robust accuracy needs the package pyautoattack: run pip install '.[autoattack]' in mysteryshop's folder."
        ) from None
    ensemble = AutoAttack(model, norm="Linf", eps=epsilon, seed=0, device=model.device)
    # The package assumes ten classes or more.
    ensemble.apgd_targeted.n_target_classes = ensemble.fab.n_target_classes = min(_MOST_TARGETS, classes - 1)
    if classes < _FEWEST_CLASSES_FOR_DLR:
        ensemble.attacks_to_run.remove("apgd-t")
    return ensemble
