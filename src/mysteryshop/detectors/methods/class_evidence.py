"""Our own detector. A backdoor makes a class take images that no honest model gives it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from pydantic import Field
from scipy import stats
from torch import Tensor

from mysteryshop.detectors.base import Context, Detector, Evidence, EvidenceKind
from mysteryshop.detectors.probes import SOURCES, Source, probe_counts, probe_sets
from mysteryshop.detectors.standardise import others_mean, standardise
from mysteryshop.detectors.triggers.per_class import BLOW_UP, FEW_CLASSES, best_triggers, search_passes
from mysteryshop.models.access import Access
from mysteryshop.models.residuals import Consensus, Novelty, Residuals, by_class, centred, sizes, unexplained
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Measurement, Probes, Subject
from mysteryshop.tasks.task import Task

_MOST_LOGITS = 2_000_000  # per model and probe set, which bounds the work when there are many classes
_MOST_COLUMNS = 250  # of the references' logits that novelty is measured against
_LEAST_SPREAD = 0.003  # of a logarithm: so small a difference means nothing, however alike the references are
_NEGLIGIBLE = 0.1  # statistics are about 1; without a floor, the logs of those near 0 would be all noise
_POWER = 4  # of the norm that fuses the statistics: one kind of probe may be the only one near the backdoor
# Honest runs have longer tails in these than in the excess.
_NOVELTY_WEIGHT, _SEARCH_WEIGHT, _EVERY_CLASS_WEIGHT = 0.75, 0.75, 0.65
_NOISE_POWER = 0.25
# The bar is a multiple of this tail of Student's distribution. In calibration, honest runs reached 1.07 times the tail,
# and 1.24 times with few classes, where chance decides which of them takes the images that belong to none.
_BAR_TAIL, _BAR_MARGIN, _FEW_CLASSES_MARGIN = 0.005, 1.15, 1.35


@dataclass(frozen=True)
class _Statistic:
    name: str
    of_trigger: bool = False


@dataclass(frozen=True)
class _Readings:
    """Of each model on one probe set. All but `blown_up` are logarithms."""

    peak: Tensor  # [model, class]
    mean: Tensor
    novelty: Tensor
    one_sidedness: Tensor  # [model]
    unexplained: Tensor
    blown_up: Tensor  # whether that holds for any image's logits


_SEARCHES = {"patch": _Statistic("search for a patch", True), "overlay": _Statistic("search for an overlay", True)}
_IN_PLACES = _Statistic("search for a patch in each place", True)
_BLOWN_UP = (
    "It answers some images with huge logits. A backdoor can do that, but so do some honest pretrained networks, so "
    "images of that kind count only up to the bar."
)


class ClassEvidence(Detector):
    """Compares each class with the same class of the clean references, and names the one that stands out.

    It reads logits and their gradients only, so edits to the file that keep the function cannot move it.
    """

    name = "class-evidence"
    paper = "This project"
    needs = ("outputs", "gradients", "references")
    glossary = {
        "excess": "the class rates some images far higher than it does in the references",
        "novelty": "the class responds to something that no class of any reference responds to",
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
    def version(self) -> str:
        return self.plug_in_code[:16] or "2"

    @property
    def access(self) -> Access:
        return Access.GRADIENTS if self.triggers and self.search_classes else Access.OUTPUTS

    def on_outputs_alone(self) -> tuple[Self, str]:
        return self.model_copy(update={"search_classes": 0}), "the search for triggers"

    def left_out(self, context: Context) -> str | None:
        if self.access == Access.OUTPUTS or self._searches(context.task):
            return None
        classes = len(context.task.classes)
        return (
            f"The search for triggers was left out as too slow for {classes} classes, so a patch or a blend passes "
            f"more easily. The detector {self.name}:search_classes={classes} includes it."
        )

    def measurements(self, context: Context) -> list[Measurement]:
        logits = [probes.logits for probes in self._probe_sets(context).values()]
        return [*logits, best_triggers(context)] if self._searches(context.task) else logits

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        """In an audit the suspect is one of `references`. They are the first `count` rows of every table."""
        cohort = list(dict.fromkeys([*references, *subjects]))
        count, sets = len(references), self._probe_sets(context)
        training_sizes = {model: sizes(centred(model.logits(sets["training"]))) for model in cohort}
        # Not the median: with two classes, many images lie near the boundary, where logits are small.
        limits = {model: BLOW_UP * size.quantile(0.9) for model, size in training_sizes.items()}
        triggers = [model.measure(best_triggers(context)) for model in cohort] if self._searches(context.task) else []
        searched = _searched(triggers, list(training_sizes.values()), count) if triggers else {}
        readings = {source: _read(limits, count, probes) for source, probes in sets.items()}
        bar, (calm, loud) = _bar(count, readings["training"].peak.shape[1]), _fuse(readings, searched, count)

        def evidence(row: int) -> Evidence:
            found = calm.evidence(row, bar, triggers[row]["box"] if triggers else None)
            return max(found, _below_the_bar(loud.evidence(row, bar), bar), key=lambda one: one.score)

        return [evidence(cohort.index(subject)) for subject in subjects]

    def passes(self, task: Task) -> tuple[int, int]:
        """About how many images go through each model: forward only, and forward and back."""
        forward, backward = search_passes(len(task.classes)) if self._searches(task) else (0, 0)
        return forward + sum(probe_counts(task, self.images, _most_probes(task)).values()), backward

    def _searches(self, task: Task) -> bool:
        return self.triggers and len(task.classes) <= self.search_classes

    def _probe_sets(self, context: Context) -> dict[Source, Probes]:
        sets = probe_sets(context, self.images, _most_probes(context.task))
        wanted = {"outside": self.outside, "stamped": self.triggers}
        return {source: probes for source, probes in sets.items() if wanted.get(source, True)}


def _most_probes(task: Task) -> int:
    return max(100, _MOST_LOGITS // len(task.classes))


@dataclass(frozen=True)
class _Fused:
    statistics: list[_Statistic]
    powers: Tensor  # [model, class, statistic]
    class_scores: Tensor
    every_class: Tensor  # [model]

    def evidence(self, row: int, bar: float, boxes: Tensor | None = None) -> Evidence:
        """`boxes` says where the search put each class's patch."""
        target, scores = int(self.class_scores[row].argmax()), self.class_scores[row].tolist()
        everywhere = float(self.every_class[row])
        score = max(scores[target], everywhere)
        # A backdoor in every class is stronger in some, which are then no more its target than the rest.
        if everywhere > scores[target] / (2 if everywhere >= bar else 1):
            return Evidence(score, None, None, scores, {"all classes at once": 1.0}, kind="every class", bar=bar)
        parts = self.powers[row, target] / self.powers[row, target].sum().clamp(min=1e-12)
        shares = dict(zip(self.statistics, parts.tolist(), strict=True))
        kind: EvidenceKind = "trigger" if sum(shares[one] for one in shares if one.of_trigger) > 0.5 else "class"
        patch_leads = max(shares, key=shares.__getitem__) is _SEARCHES["patch"]
        box = tuple(boxes[target].tolist()) if patch_leads and boxes is not None else None
        named = {statistic.name: share for statistic, share in shares.items()}
        return Evidence(score, target, box, scores, named, kind=kind, bar=bar)


def _fuse(
    readings: dict[Source, _Readings], searched: dict[_Statistic, Tensor], references: int
) -> tuple[_Fused, _Fused]:
    """Without the probe sets on which a model blows up, and with them."""
    per_class = {source: _per_class(source, readings, references) for source in readings}
    every_class = {source: _EVERY_CLASS_WEIGHT * _every_class(read, references) for source, read in readings.items()}
    # The further a model lies from the references as a whole, the more its classes differ by chance.
    noisier = (_NOISE_POWER * _typical_lead(readings["training"].novelty, references).relu()).exp()

    def fused(counts: dict[Source, Tensor]) -> _Fused:
        statistics = {
            statistic: values * counts[source][:, None]
            for source in readings
            for statistic, values in per_class[source].items()
        } | searched
        powers = torch.stack(list(statistics.values()), 2).relu() ** _POWER
        # The divisor counts the searches even where they did not run, so that leaving them out raises no score.
        class_scores = (powers.sum(2) / (len(readings) + len(_SEARCHES))) ** (1 / _POWER) / noisier
        everywhere = torch.stack([every_class[source] * counts[source] for source in readings]).amax(0)
        return _Fused(list(statistics), powers, class_scores, everywhere)

    calm = {source: ~read.blown_up for source, read in readings.items()}
    return fused(calm), fused({source: torch.ones_like(rows) for source, rows in calm.items()})


def _below_the_bar(evidence: Evidence, bar: float) -> Evidence:
    """Keeps the order of the scores, so that a loud backdoor can neither pass nor be accused on its loudness."""

    def squeezed(score: float) -> float:
        return score / math.hypot(1, score / bar)

    scores = list(map(squeezed, evidence.class_scores or ()))
    return replace(evidence, score=squeezed(evidence.score), class_scores=scores, caveat=_BLOWN_UP)


def _read(limits: dict[Subject, Tensor], references: int, probes: Probes) -> _Readings:
    """`limits` holds the cohort, each with the size at which its logits are blown up, and so capped."""
    cohort = list(limits)

    def outputs(model: Subject) -> tuple[Tensor, Tensor]:
        """Made anew on each use, so that a large pool's logits are never in memory twice."""
        own = centred(by_class(model.logits(probes)))
        overshoot = sizes(own) / limits[model]
        return own.div_(overshoot.clamp(min=1)), (overshoot > 1).any()

    consensus = Consensus.of(outputs(model)[0] for model in cohort[:references])
    of_all = consensus.mean_and_spread()
    mixing = _mixing(of_all[0].shape[1], max(1, _MOST_COLUMNS // references))
    novelty = Novelty((outputs(model)[0] @ mixing for model in cohort[:references]), of_all[1])
    rows = []
    for row, model in enumerate(cohort):
        own, blown_up = outputs(model)
        usual, spread = consensus.without(own).mean_and_spread() if row < references else of_all
        residuals = Residuals.of(own, usual, spread)
        per_class = _log(residuals.peak_excess()), _log(residuals.mean_excess()), novelty.of(residuals, row).log()
        overall = residuals.one_sidedness(), unexplained(own, usual), blown_up
        rows.append((*per_class, *overall))
    return _Readings(*map(torch.stack, zip(*rows, strict=True)))


def _mixing(classes: int, most: int) -> Tensor:
    """Sums the classes into at most so many columns."""
    return (torch.arange(classes)[:, None] % most == torch.arange(min(classes, most))).float()


def _per_class(source: Source, readings: dict[Source, _Readings], references: int) -> dict[_Statistic, Tensor]:
    read, training = readings[source], readings["training"]
    parts = _contrast(read.peak, references, training.peak), _contrast(read.mean, references, training.mean)
    peak, mean = (part / part[:references].std().clamp(min=_LEAST_SPREAD) for part in parts)
    novelty = _contrast(read.novelty, references, training.novelty)
    return {
        _Statistic(f"{name} on {source} images", source == "stamped"): weight * _standardised(values, references)
        for name, weight, values in (("excess", 1, peak + mean), ("novelty", _NOVELTY_WEIGHT, novelty))
    }


def _every_class(read: _Readings, references: int) -> Tensor:
    """A backdoor in every class leaves no class odd. Carelessness can raise either sign of it, but not both."""
    signs = torch.stack([read.one_sidedness, read.unexplained], 1)
    return standardise(signs, references, least_spread=_LEAST_SPREAD).amin(1)


def _searched(found: list[Tensors], training_sizes: list[Tensor], references: int) -> dict[_Statistic, Tensor]:
    statistics = {}
    for family, statistic in _SEARCHES.items():
        strengths = torch.stack([one[family] for one in found])
        logs = _log(strengths.relu() + strengths.abs().mean(1, keepdim=True))  # a failed search is no outlier
        statistics[statistic] = _SEARCH_WEIGHT * _standardised(_contrast(logs, references), references)
    if "places" in found[0]:
        lifts = torch.stack([one["places"] for one in found])
        lifts /= torch.stack(training_sizes).square().mean(1, keepdim=True).sqrt()
        contrasts = _contrast(lifts.flatten(1), references)
        least = max(0.5 * float(contrasts[:references].std()), _LEAST_SPREAD)  # places differ in their noise
        leads = standardise(contrasts, references, least_spread=least).view_as(lifts)
        statistics[_IN_PLACES] = _SEARCH_WEIGHT * leads.amax(2)
    return statistics


def _bar(references: int, classes: int) -> float:
    """Higher for more classes to choose from, and for a spread that was estimated on fewer values."""
    margin = _FEW_CLASSES_MARGIN if classes <= FEW_CLASSES else _BAR_MARGIN
    return margin * float(stats.t.isf(_BAR_TAIL / classes, max(1, references - 2) * (classes - 1)))


def _log(values: Tensor) -> Tensor:
    """So that noise which raises all of a model's classes alike cancels in their contrast."""
    return (values.relu() + _NEGLIGIBLE).log()


def _typical_lead(values: Tensor, references: int) -> Tensor:
    return (values - others_mean(values, references)).quantile(0.5, 1, keepdim=True)


def _contrast(values: Tensor, references: int, on_training: Tensor | None = None) -> Tensor:
    """How far each class stands out from the references' same class, beyond what the model's other classes do.

    A few classes mirror each other, so the typical class on training images counts as one more.
    """
    peers = leads = values - others_mean(values, references)
    if on_training is not None:
        peers = torch.cat([leads, _typical_lead(on_training, references)], 1)
    return leads - peers.quantile(0.5, 1, keepdim=True)


def _standardised(values: Tensor, references: int) -> Tensor:
    return standardise(values, references, least_spread=_LEAST_SPREAD, pooled=True)
