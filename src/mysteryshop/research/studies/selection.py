"""The models and detectors that a study works on."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Context, Detector
from mysteryshop.detectors.examples import Example, Truth, named
from mysteryshop.detectors.methods.model_distance import ModelDistance, ProbeSet
from mysteryshop.errors import PoolError, suggest
from mysteryshop.pools.members import Member
from mysteryshop.pools.pool import Pool
from mysteryshop.progress import track
from mysteryshop.research.evaluation.results import Separation
from mysteryshop.research.evaluation.separation import Scores, scores_of, separation
from mysteryshop.research.studies.results import Settings
from mysteryshop.runtime.measure import measure
from mysteryshop.runtime.workers import Workers
from mysteryshop.verdicts.ranks import FEWEST_REFERENCES

_CHEAP_PROBES: tuple[ProbeSet, ...] = ("test", "train", "random")


@dataclass(frozen=True, eq=False)
class Selection:
    pool: Pool
    settings: Settings
    workers: Workers

    @cached_property
    def context(self) -> Context:
        return self.pool.context()

    @cached_property
    def members(self) -> list[Member]:
        """The clean members, and those of the others that the settings choose."""
        settings, members = self.settings, self.pool.counted
        known = sorted({name for member in members for name in _names_of(member)})
        for attack in set(settings.attacks) - set(known):
            raise PoolError(f"The pool has no member with the attack '{attack}'. {suggest(attack, known or ['none'])}")
        kinds: dict[str, list[Member]] = defaultdict(list)
        for member in members:
            chosen = member.clean or not settings.attacks or _names_of(member) & set(settings.attacks)
            if chosen and member.reaches(settings.min_asr):
                kinds[member.attack or ""].append(member)
        return [member for kind in sorted(kinds) for member in kinds[kind][: settings.most]]

    @cached_property
    def models(self) -> list[Example]:
        cache = self.pool.cache(self.workers, *self.other_detectors.values())
        return [self.pool.example(member, self.workers.device, cache) for member in self.members]

    @cached_property
    def clean(self) -> list[Example]:
        clean = [model for model in self.models if model.truth.clean]
        if len(clean) < FEWEST_REFERENCES:
            raise PoolError(f"A study needs {FEWEST_REFERENCES} clean members, and has {len(clean)}.")
        return clean

    @cached_property
    def backdoored(self) -> list[Example]:
        backdoored = [model for model in self.models if model.truth.backdoored]
        if len(backdoored) < 2:
            raise PoolError(
                f"This study needs 2 backdoored members, and has {len(backdoored)}. "
                "Add some with `pool build --backdoored`, or loosen --attack and --min-asr."
            )
        return backdoored

    @property
    def probe_sets(self) -> list[ProbeSet]:
        return list(dict.fromkeys(self.settings.probes or (() if self.settings.detectors else _CHEAP_PROBES)))

    def model_distance(self, probes: ProbeSet, **settings: str) -> ModelDistance:
        return ModelDistance.model_validate({"probes": probes, "images": self.settings.images, **settings})

    @property
    def other_detectors(self) -> dict[str, Detector]:
        return {detector.label: detector for detector in map(DETECTORS.make, self.settings.detectors)}

    @property
    def detectors(self) -> dict[str, Detector]:
        """The paper's choice on each probe set, and then the others that were asked for."""
        return {f"{probes} probes": self.model_distance(probes) for probes in self.probe_sets} | self.other_detectors

    def scores(
        self,
        detector: Detector,
        references: Sequence[Example],
        others: Sequence[Example],
        taught: Sequence[Example] | None = None,
    ) -> Scores:
        """A learned detector is cross-fitted on the references and on `taught`, by default all the others."""
        models = [*references, *others]
        measure(named(models), detector.measurements(self.context), self.workers, detector.label)
        if isinstance(detector, ModelDistance):  # its pairs are slow too, and it remembers them
            for model in track(models, "Comparing", len(models)):
                detector.assess([model.subject], [other.subject for other in references], self.context)
        examples = models if taught is None else [*references, *taught]
        return scores_of(detector, models, references, examples, self.context)

    def leave_one_out(self, detector: Detector) -> Separation:
        models = self.clean + self.backdoored
        return separation(self.scores(detector, self.clean, self.backdoored), models, models)

    def split(self) -> tuple[list[Example], list[Example]]:
        """A training pool and a test pool, with each attack in proportion. The pool's secret decides, for good."""
        training, test = [], []
        for kind in grouped(self.clean + self.backdoored, lambda truth: truth.attack or "").values():
            kind.sort(key=lambda model: self.pool.seed("study", model.name))
            count = min(len(kind) - 1, math.ceil(self.settings.test_share * len(kind) - 1e-9))
            test += kind[:count]
            training += kind[count:]
        (clean, backdoored), tested = by_label(training), by_label(test)
        if len(clean) < FEWEST_REFERENCES or len(backdoored) < 2 or not all(tested):
            raise PoolError(
                f"The split leaves {len(clean)} clean and {len(backdoored)} backdoored members to fit on, and "
                f"{len(tested[0])} and {len(tested[1])} to test on. It needs {FEWEST_REFERENCES} and 2, and 1 and 1. "
                "Grow the pool, or change --test-share."
            )
        return training, test


def _names_of(truth: Truth) -> set[str]:
    return {truth.attack, truth.attack.partition(":")[0]} if truth.attack else set()


def alpha_of(truth: Truth) -> float | None:
    """The adaptive attack's α. An imported model gives it in a column of that name."""
    written = next((value for key, value in truth.notes.items() if key.lower() == "alpha"), "")
    try:
        alpha = float(written.replace(",", "."))
    except ValueError:
        return None
    return alpha if 0 <= alpha <= 1 else None


def kind_of(truth: Truth) -> str:
    alpha = alpha_of(truth)
    return (truth.attack or "clean") + ("" if alpha is None else f", α={alpha:g}")


def by_label(models: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    return [model for model in models if model.truth.clean], [model for model in models if model.truth.backdoored]


def grouped(models: Iterable[Example], name_of: Callable[[Truth], str]) -> dict[str, list[Example]]:
    groups: dict[str, list[Example]] = defaultdict(list)
    for model in models:
        groups[name_of(model.truth)].append(model)
    return dict(sorted(groups.items()))
