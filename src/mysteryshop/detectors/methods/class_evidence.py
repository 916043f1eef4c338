"""Our own detector. A backdoor makes a class claim images that no honest model gives it."""

import math
from collections.abc import Mapping, Sequence

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.data.synthetic import abstract_images, reshaped_images, strange_images
from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.probes import (
    augmented_probes,
    generated_probes,
    logits_of,
    outside_probes,
    stamped_probes,
    task_probes,
)
from mysteryshop.detectors.standardise import others_mean, standardise
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.per_class import survey
from mysteryshop.errors import Unsupported
from mysteryshop.files import seed_from
from mysteryshop.models.residuals import Consensus, Residuals, by_class, centred, unexplained
from mysteryshop.runtime.subject import Measurement, Probes, Subject

_MOST_LOGITS = 2_000_000  # per model and probe set, which bounds the work when there are many classes
_LEAST_SPREAD = 0.003  # of a logarithm: so small a difference means nothing, however alike the references are
_NEGLIGIBLE = 0.1  # statistics are about 1; without a floor, the logs of those near 0 would be all noise
_POWER = 4  # of the mean that fuses the statistics: one kind of probe may be the only one near the backdoor
_MEAN_WEIGHT = 0.75  # of claim and bias: honest models reach high values there more often than in the tails
_BIAS = "bias on training images"
_SEARCHES = {"patch": "search for a patch", "overlay": "search for an overlay"}
_SEARCH_WEIGHT = 1.2  # an evasive trigger shows in one statistic only
# What a model that has left the recipe must reach to be accused all the same.
_CLASS_MARGIN = 1.05  # above the largest of as many normal draws as there are classes
_NOISE_POWER = 1.5
_CLEAR_SPREAD = 4.0


class ClassEvidence(Detector):
    """Compares each class with the same class of the clean references, and names the one that stands out.

    It reads logits and their gradients only, so edits to the file that keep the function cannot move it.
    """

    name = "class-evidence"
    paper = "This project; see docs/class-evidence.md"
    needs = ("outputs", "references")

    images: int = Field(2000, ge=100, description="probes of each kind; training ×4, abstract ×½, stamped ×¼")
    outside: bool = Field(True, description="also probe with the task's outside images")
    triggers: bool = Field(True, description="also probe with random triggers, and search for one in every class")
    search_classes: int = Field(
        200, ge=0, description="with more classes than this, the search is left out as too slow"
    )

    def searches(self, context: Context) -> bool:
        return self.triggers and len(context.task.classes) <= self.search_classes

    def left_out(self, context: Context) -> str | None:
        """A sentence for the user, if the task is too large for a search that the settings ask for."""
        if not self.triggers or self.searches(context):
            return None
        classes = len(context.task.classes)
        return (
            f"The search for triggers was left out as too slow for {classes} classes, so a patch or a blend passes "
            f"more easily. The detector {self.name}:search_classes={classes} includes it."
        )

    def probe_sets(self, context: Context) -> dict[str, Probes]:
        most = max(100, _MOST_LOGITS // len(context.task.classes))
        count = min(self.images, most)
        sets = {
            "outside": outside_probes(context, count) if self.outside else None,
            "test": task_probes(context, "test", count),
            "training": augmented_probes(context, min(4 * self.images, most)),
            "reshaped": generated_probes(context, "reshaped", count, reshaped_images),
            "strange": generated_probes(context, "strange", count, strange_images),
            "abstract": generated_probes(context, "abstract", count // 2, abstract_images),
            "stamped": stamped_probes(context, max(100, count // 4)) if self.triggers else None,
        }
        return {name: probes for name, probes in sets.items() if probes}

    def prepare(self, subject: Subject, context: Context) -> None:
        for probes in self.probe_sets(context).values():
            logits_of(subject, probes, context)
        if self.searches(context):
            _surveyed(subject, context)

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        cohort = list(dict.fromkeys([*references, *subjects]))
        per_class, overall = self._statistics(cohort, len(references), context)
        excesses = torch.stack([_contrast(values, len(references)).relu() for values in per_class.values()], 2)
        powers = (excesses * torch.tensor([_weight(name) for name in per_class])) ** _POWER
        # Signs of a trigger add to the mean of the rest. Counted in it, they would dilute a semantic backdoor's.
        semantic = sum(not _of_trigger(name) for name in per_class)
        class_scores = (powers.sum(2) / semantic) ** (1 / _POWER)
        # A backdoor in every class leaves no class odd. Carelessness can raise either sign of it, but not both.
        spread_scores = standardise(overall[:, :2], len(references), least_spread=_LEAST_SPREAD).amin(1)
        clear = math.sqrt(2 * math.log(max(10, class_scores.shape[1]))) + _CLASS_MARGIN
        # The further a model lies from the references as a whole, the more its classes differ by chance.
        noisier = (overall - others_mean(overall, len(references)))[:, 2].relu().exp() ** _NOISE_POWER

        def evidence(row: int) -> Evidence:
            target = int(class_scores[row].argmax())
            score, parts = float(class_scores[row, target]), powers[row, target]
            shares = dict(zip(per_class, (parts / parts.sum().clamp(min=1e-12)).tolist(), strict=True))
            conclusive = bool(score >= clear * noisier[row] or spread_scores[row] >= _CLEAR_SPREAD)
            if spread_scores[row] > score:
                score, shares = float(spread_scores[row]), {"all classes at once": 1.0}
            patched = max(shares, key=shares.__getitem__) == _SEARCHES["patch"]
            box = tuple(_surveyed(cohort[row], context)["box"][target].tolist()) if patched else None
            return Evidence(score, target, box, class_scores[row].tolist(), shares, conclusive)

        return [evidence(cohort.index(subject)) for subject in subjects]

    def _statistics(self, cohort: list[Subject], references: int, context: Context) -> tuple[dict[str, Tensor], Tensor]:
        """The per-class statistics [model, class] by name, and the overall ones [model, 3]."""
        per_class: dict[str, list[Tensor]] = {}
        overall = []
        for source, probes in self.probe_sets(context).items():
            consensus = Consensus.of(_outputs(model, probes, context) for model in cohort[:references])
            of_all = consensus.mean_and_spread()
            for row, model in enumerate(cohort):
                own = _outputs(model, probes, context)
                usual, spread = consensus.without(own).mean_and_spread() if row < references else of_all
                residuals = Residuals.of(own, usual, spread)
                per_class.setdefault(f"tail on {source} images", []).append(residuals.tail())
                per_class.setdefault(f"claim on {source} images", []).append(residuals.claim())
                if source == "training":
                    per_class.setdefault(_BIAS, []).append(residuals.bias())
                    overall.append(torch.stack([residuals.one_sidedness(), unexplained(own, usual), residuals.noise()]))
        for family, name in _SEARCHES.items() if self.searches(context) else ():
            per_class[name] = [_surveyed(model, context)[family] for model in cohort]
        tables = {name: torch.stack(rows) for name, rows in per_class.items()}
        return {name: table if name == _BIAS else _log(table) for name, table in tables.items()}, torch.stack(overall)


def _outputs(subject: Subject, probes: Probes, context: Context) -> Tensor:
    """Made anew on each use, so that a large pool's logits are never in memory twice."""
    return centred(by_class(logits_of(subject, probes, context)))


def _surveyed(subject: Subject, context: Context) -> Measurement:
    images, seed = context.task.training()[0], seed_from(context.secret, "survey")
    try:
        return subject.measure(f"survey/{seed}", lambda model: survey(Engine(model, images, seed)))
    except Unsupported as error:
        raise Unsupported(f"{error} The detector `class-evidence:search_classes=0` does without.") from None


def points_to_trigger(shares: Mapping[str, float]) -> bool:
    """Most of a score comes from the searches and the stamped images."""
    return sum(share for statistic, share in shares.items() if _of_trigger(statistic)) > 0.5


def _of_trigger(statistic: str) -> bool:
    return "stamped" in statistic or statistic in _SEARCHES.values()


def _weight(statistic: str) -> float:
    if statistic in _SEARCHES.values():
        return _SEARCH_WEIGHT
    return 1.0 if statistic.startswith("tail") else _MEAN_WEIGHT


def _log(values: Tensor) -> Tensor:
    """So that noise which raises all of a model's classes alike cancels in their contrast."""
    return (values.relu() + _NEGLIGIBLE).log()


def _contrast(values: Tensor, references: int) -> Tensor:
    """How far each class stands out from the references' same class, beyond what the model's other classes do."""
    excess = values - others_mean(values, references)
    contrast = excess - excess.quantile(0.5, 1, keepdim=True)
    return standardise(contrast, references, least_spread=_LEAST_SPREAD, pooled=True)
