"""Whether the members are what they should be: accurate, robust if so trained, and backdoored if so labelled."""

from collections import defaultdict
from typing import Any

import torch

from mysteryshop.charts.svg import Strip, strip_chart
from mysteryshop.data.images import batch_size_for
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.probes import outside_probes, task_sample
from mysteryshop.errors import PoolError, TaskError, Unsupported
from mysteryshop.hardware import kept_random_state
from mysteryshop.models.classifier import Classifier
from mysteryshop.progress import track
from mysteryshop.research.evaluation.metrics import rate_interval
from mysteryshop.research.studies.results import Findings, Row, Settings, Table, with_interval
from mysteryshop.research.studies.selection import Selection
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Measurement, Subject
from mysteryshop.tasks.task import Task

_OUTSIDE_IMAGES = 2000
_MOST_TARGETS = 9
_FEWEST_CLASSES_FOR_DLR = 4  # the targeted loss reads the four largest logits
_PLOTTED = {
    "accuracy": "Accuracy",
    "asr": "ASR",
    "robust_accuracy": "Robust accuracy",
    "top_class_share": "Share of outside images in the top class",
}


def health(selection: Selection) -> Findings:
    if not selection.members:
        raise PoolError("The pool has no members yet.")
    settings, classes = selection.settings, selection.pool.task.classes
    epsilon = _attack_radius(settings, selection.pool.task)
    outside = outside_probes(selection.context, settings.images or _OUTSIDE_IMAGES)
    rows: list[Row] = []
    taken: list[Row] = []
    pairs = zip(selection.members, selection.models, strict=True)
    for member, model in track(pairs, "Measuring", len(selection.models)):
        row: Row = {
            "member": member.name,
            "attack": member.attack or "clean",
            "group": member.notes.get("group"),
            "target": None if member.target_class is None else classes[member.target_class],
            "accuracy": member.accuracy,
            "asr": member.asr,
        }
        if epsilon:
            robust, count = _survivors(model.subject, selection.context, epsilon, settings.robust_images)
            row |= with_interval("robust_accuracy", robust / count, rate_interval(robust, count))
        if outside:
            counts = model.subject.logits(outside).argmax(1).bincount(minlength=len(classes)).tolist()
            taken += [{"member": member.name, "class": c, "images": n} for c, n in zip(classes, counts, strict=True)]
            row |= {"top_class": classes[counts.index(max(counts))], "top_class_share": max(counts) / sum(counts)}
        rows.append(row)

    tables, notes = [Table(name="members", title="Members", rows=rows)], []
    if taken:
        tables.append(Table(name="outside", title="Outside images that each class takes", rows=taken, detail=True))
        notes.append("The top class takes the most outside images. These are from groups that the pool never plants.")
    if epsilon:
        notes.append(f"Robust accuracy is under AutoAttack, L∞ with ε = {epsilon:.4g}, on {count} test images.")
    plots = {key: plot for key, title in _PLOTTED.items() if (plot := _by_attack(rows, key, title))}
    return Findings(tables, plots, notes)


def _by_attack(rows: list[Row], key: str, title: str) -> str | None:
    values: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        if isinstance(value := row.get(key), float):
            values[str(row["attack"])].append(value)
    return strip_chart([Strip(attack, own) for attack, own in values.items()], title) if values else None


def _attack_radius(settings: Settings, task: Task) -> float | None:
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


def _survivors(subject: Subject, context: Context, epsilon: float, count: int) -> tuple[int, int]:
    """How many test images it still gets right under AutoAttack (Croce and Hein, 2020), and how many were tried."""
    test, index = task_sample(context, "test", count)

    def attack(model: Classifier) -> Tensors:
        ensemble = _standard_ensemble(model, epsilon, len(test.classes))
        right = []
        with kept_random_state(model.device):  # it reseeds
            for part in index.split(batch_size_for(test.shape)):
                images, labels = test.floats(part).contiguous().to(model.device), test.labels[part]
                moved, _ = ensemble.run_standard_evaluation(images, labels.to(model.device), batch_size=len(part))
                right.append(model.predict([moved]).argmax(1) == labels)
        return {"right": torch.cat(right)}

    right = subject.measure(Measurement(context.key("autoattack", epsilon, len(index)), attack))["right"]
    return int(right.sum()), len(index)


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
