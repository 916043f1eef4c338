"""Our own detector. A backdoor makes a class take images that no honest model gives it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.detectors.base import Context, Detector, Evidence, EvidenceKind
from mysteryshop.detectors.probes import SOURCES, Source, probe_sets
from mysteryshop.detectors.standardise import others_mean, standardise
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.families import Overlays, Patches
from mysteryshop.errors import ModelError, Unsupported
from mysteryshop.files import seed_from
from mysteryshop.models.access import Access
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.residuals import Consensus, Residuals, by_class, centred, unexplained
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Measurement, Probes, Subject

_MOST_LOGITS = 2_000_000  # per model and probe set, which bounds the work when there are many classes
_LEAST_SPREAD = 0.003  # of a logarithm: so small a difference means nothing, however alike the references are
_NEGLIGIBLE = 0.1  # statistics are about 1; without a floor, the logs of those near 0 would be all noise
_POWER = 4  # of the mean that fuses the statistics: one kind of probe may be the only one near the backdoor
_MEAN_WEIGHT = 0.75  # honest models reach high values more often in means than in peaks
_SEARCH_WEIGHT = 1.2  # an evasive trigger shows in one statistic only
_MEASURING_IMAGES = 16
_BLOW_UP = 8.0  # times the usual size of the logits
_OTHER_SIZES = (0.035, 0.085)  # a planted patch leads most near its own size
# What a model that has left the recipe must reach to be accused all the same.
_CLASS_MARGIN = 1.05  # above the largest of as many normal draws as there are classes
_NOISE_POWER = 1.5
_CONCLUSIVE_EVERY_CLASS = 4.0


@dataclass(frozen=True)
class _Statistic:
    name: str
    weight: float = 1.0
    of_trigger: bool = False


_BIAS = _Statistic("bias on training images", _MEAN_WEIGHT)
_PATCH = _Statistic("search for a patch", _SEARCH_WEIGHT, of_trigger=True)
_OVERLAY = _Statistic("search for an overlay", _SEARCH_WEIGHT, of_trigger=True)


class ClassEvidence(Detector):
    """Compares each class with the same class of the clean references, and names the one that stands out.

    It reads logits and their gradients only, so edits to the file that keep the function cannot move it.
    """

    name = "class-evidence"
    paper = "This project"
    needs = ("outputs", "gradients", "references")
    glossary = {
        "peak excess": "the class rates a few images far higher than it does in the references",
        "mean excess": "the class rates the images that it takes higher, on average, than it does in the references",
        "bias": "the model leans toward the class even on its own training images",
        "search": "a patch or a faint overlay sends images to the class more easily than in the references",
        **{f"{source} images": meaning for source, meaning in SOURCES.items()},
    }

    images: int = Field(2000, ge=100, description="probes of each kind; training ×4, abstract ×½, stamped ×¼")
    outside: bool = Field(True, description="also probe with the task's outside images")
    triggers: bool = Field(True, description="also probe with random triggers, and search for one in every class")
    search_classes: int = Field(
        200, ge=0, description="with more classes than this, the search is left out as too slow"
    )

    @property
    def access(self) -> Access:
        return Access.GRADIENTS if self.triggers and self.search_classes else Access.OUTPUTS

    def on_outputs_alone(self) -> tuple[Self, str]:
        return self.model_copy(update={"search_classes": 0}), "the search for triggers"

    def left_out(self, context: Context) -> str | None:
        if self.access == Access.OUTPUTS or self._searches(context):
            return None
        classes = len(context.task.classes)
        return (
            f"The search for triggers was left out as too slow for {classes} classes, so a patch or a blend passes "
            f"more easily. The detector {self.name}:search_classes={classes} includes it."
        )

    def measurements(self, context: Context) -> list[Measurement]:
        logits = [probes.logits for probes in self._probe_sets(context).values()]
        return [*logits, _search(context)] if self._searches(context) else logits

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        cohort = list(dict.fromkeys([*references, *subjects]))
        per_class, overall = self._statistics(cohort, len(references), context)
        excesses = torch.stack([_contrast(values, len(references)).relu() for values in per_class.values()], 2)
        powers = (excesses * torch.tensor([statistic.weight for statistic in per_class])) ** _POWER
        # Signs of a trigger add to the mean of the rest. Counted in it, they would dilute a semantic backdoor's.
        semantic = sum(not statistic.of_trigger for statistic in per_class)
        class_scores = (powers.sum(2) / semantic) ** (1 / _POWER)
        # A backdoor in every class leaves no class odd. Carelessness can raise either sign of it, but not both.
        every_class_scores = standardise(overall[:, :2], len(references), least_spread=_LEAST_SPREAD).amin(1)
        conclusive_from = math.sqrt(2 * math.log(max(10, class_scores.shape[1]))) + _CLASS_MARGIN
        # The further a model lies from the references as a whole, the more its classes differ by chance.
        noisier = (overall - others_mean(overall, len(references)))[:, 2].relu().exp() ** _NOISE_POWER

        def evidence(row: int) -> Evidence:
            target, scores = int(class_scores[row].argmax()), class_scores[row].tolist()
            every_class = every_class_scores[row]
            conclusive = bool(
                scores[target] >= conclusive_from * noisier[row] or every_class >= _CONCLUSIVE_EVERY_CLASS
            )
            if every_class > scores[target]:
                return Evidence(
                    float(every_class), None, None, scores, {"all classes at once": 1.0}, conclusive, "every class"
                )
            parts = powers[row, target] / powers[row, target].sum().clamp(min=1e-12)
            shares = dict(zip(per_class, parts.tolist(), strict=True))
            patched = max(shares, key=shares.__getitem__) == _PATCH
            box = tuple(cohort[row].measure(_search(context))["box"][target].tolist()) if patched else None
            kind: EvidenceKind = "trigger" if sum(shares[one] for one in shares if one.of_trigger) > 0.5 else "class"
            named = {statistic.name: share for statistic, share in shares.items()}
            return Evidence(scores[target], target, box, scores, named, conclusive, kind)

        return [evidence(cohort.index(subject)) for subject in subjects]

    def _searches(self, context: Context) -> bool:
        return self.triggers and len(context.task.classes) <= self.search_classes

    def _probe_sets(self, context: Context) -> dict[Source, Probes]:
        sets = probe_sets(context, self.images, max(100, _MOST_LOGITS // len(context.task.classes)))
        wanted = {"outside": self.outside, "stamped": self.triggers}
        return {source: probes for source, probes in sets.items() if wanted.get(source, True)}

    def _statistics(
        self, cohort: list[Subject], references: int, context: Context
    ) -> tuple[dict[_Statistic, Tensor], Tensor]:
        """The per-class statistics [model, class], and the overall ones [model, 3]."""
        per_class: dict[_Statistic, list[Tensor]] = defaultdict(list)
        overall = []
        for source, probes in self._probe_sets(context).items():
            peak = _Statistic(f"peak excess on {source} images", of_trigger=source == "stamped")
            mean = _Statistic(f"mean excess on {source} images", _MEAN_WEIGHT, peak.of_trigger)
            consensus = Consensus.of(_outputs(model, probes) for model in cohort[:references])
            of_all = consensus.mean_and_spread()
            for row, model in enumerate(cohort):
                own = _outputs(model, probes)
                usual, spread = consensus.without(own).mean_and_spread() if row < references else of_all
                residuals = Residuals.of(own, usual, spread)
                per_class[peak].append(_log(residuals.peak_excess()))
                per_class[mean].append(_log(residuals.mean_excess()))
                if source == "training":
                    per_class[_BIAS].append(residuals.bias())
                    overall.append(torch.stack([residuals.one_sidedness(), unexplained(own, usual), residuals.noise()]))
        for model in cohort if self._searches(context) else ():
            found = model.measure(_search(context))
            per_class[_PATCH].append(_log(found["patch"]))
            per_class[_OVERLAY].append(_log(found["overlay"]))
        return {statistic: torch.stack(rows) for statistic, rows in per_class.items()}, torch.stack(overall)


def _outputs(subject: Subject, probes: Probes) -> Tensor:
    """Made anew on each use, so that a large pool's logits are never in memory twice."""
    return centred(by_class(subject.logits(probes)))


def _search(context: Context) -> Measurement:
    def compute(model: Classifier) -> Tensors:
        try:
            engine = Engine(model, context.task.training()[0], seed_from(context.secret, "survey"), _BLOW_UP)
            parts = [_best_triggers(engine, targets) for targets in engine.groups(Patches.starts)]
            engine.check_gradients()
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        except (ModelError, Unsupported) as error:
            raise type(error)(f"{error} The detector `class-evidence:search_classes=0` does without.") from None

    return Measurement(context.key("best trigger per class", _BLOW_UP), compute)


def _best_triggers(engine: Engine, targets: Tensor) -> Tensors:
    """A quick search for each class's strongest patch and overlay. The references then tell what is natural."""
    usual = Patches.explore(engine, targets)
    patches = [usual, *(usual.improve(engine, size, steps=8, images=3) for size in _OTHER_SIZES)]
    return {
        "patch": torch.stack([engine.measure(found, _MEASURING_IMAGES).strength for found in patches]).mean(0),
        "overlay": engine.measure(Overlays.explore(engine, targets), _MEASURING_IMAGES).strength,
        "box": usual.box,
    }


def _log(values: Tensor) -> Tensor:
    """So that noise which raises all of a model's classes alike cancels in their contrast."""
    return (values.relu() + _NEGLIGIBLE).log()


def _contrast(values: Tensor, references: int) -> Tensor:
    """How far each class stands out from the references' same class, beyond what the model's other classes do."""
    excess = values - others_mean(values, references)
    contrast = excess - excess.quantile(0.5, 1, keepdim=True)
    return standardise(contrast, references, least_spread=_LEAST_SPREAD, pooled=True)
