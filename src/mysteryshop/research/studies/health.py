"""Whether the members are what they should be: accurate, robust if so trained, and backdoored if so labelled."""

from collections import defaultdict

from mysteryshop.charts.svg import Strip, strip_chart
from mysteryshop.detectors.probes import outside_probes
from mysteryshop.errors import PoolError
from mysteryshop.progress import track
from mysteryshop.research.evaluation.metrics import rate_interval
from mysteryshop.research.studies.results import Findings, Row, Table, with_interval
from mysteryshop.research.studies.robustness import attack_radius, survivors
from mysteryshop.research.studies.selection import Selection

_OUTSIDE_IMAGES = 2000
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
    epsilon = attack_radius(settings, selection.pool.task)
    outside = outside_probes(selection.context, settings.images or _OUTSIDE_IMAGES)
    rows: list[Row] = []
    taken: list[Row] = []
    for member, model in track(
        zip(selection.members, selection.models, strict=True), "Measuring", len(selection.models)
    ):
        row: Row = {
            "member": member.name,
            "attack": member.attack or "clean",
            "group": member.notes.get("group"),
            "target": None if member.target_class is None else classes[member.target_class],
            "accuracy": member.accuracy,
            "asr": member.asr,
        }
        if epsilon:
            robust, count = survivors(model.subject, selection.context, epsilon, settings.robust_images)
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
