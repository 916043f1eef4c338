"""What a detector is. It gives evidence; only calibration turns that into a verdict."""

import secrets
import sys
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from torch import Tensor

from mysteryshop.data.images import Box
from mysteryshop.detectors.examples import Example
from mysteryshop.errors import PoolError, TaskError
from mysteryshop.files import digest_of, seed_from
from mysteryshop.models.access import Access
from mysteryshop.models.architectures.user_code import code_digest
from mysteryshop.models.classifier import Classifier
from mysteryshop.registry import Method
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Measurement, Subject
from mysteryshop.tasks.task import Task
from mysteryshop.text import class_name

Value = TypeVar("Value")
Need = Literal["outputs", "gradients", "inner layers", "weights", "references", "labelled models"]
EvidenceKind = Literal["class", "trigger", "every class"]

_NEAR = 0.7  # times the bar; honest runs that do not come first seldom reach it
_CONCLUSIVE = 1.5  # times the bar; honest runs at twenty times the ordered learning rate reached 1.4

_ACCESS_FOR = {"gradients": Access.GRADIENTS, "inner layers": Access.WEIGHTS, "weights": Access.WEIGHTS}


@dataclass(frozen=True)
class Evidence:
    score: float  # higher is more suspicious
    target_class: int | None = None
    trigger_box: Box | None = None
    class_scores: Sequence[float] | None = None
    shares: dict[str, float] = field(default_factory=dict)  # of the score, by statistic
    conclusive: bool = False  # it points to a backdoor even off the recipe; with a bar, it is well above that
    kind: EvidenceKind = "class"  # with a box, it is always "trigger"
    bar: float | None = None  # a score that honest runs hardly reach, even unlucky ones or those with other habits
    caveat: str | None = None  # about the score

    def __post_init__(self) -> None:
        if self.bar is not None:
            object.__setattr__(self, "conclusive", self.score >= _CONCLUSIVE * self.bar)
        if self.trigger_box:
            object.__setattr__(self, "kind", "trigger")

    @property
    def reaches_bar(self) -> bool:
        return self.bar is not None and self.score >= self.bar

    @property
    def nears_bar(self) -> bool:
        return self.bar is not None and self.score >= _NEAR * self.bar

    @property
    def strength(self) -> float | None:
        return self.score / self.bar if self.bar else None

    def against_the_bar(self) -> list[str]:
        if (strength := self.strength) is None:
            return []
        measure = f"{strength:.1f} times" if strength >= 1.05 else "just above" if strength >= 1 else "below"
        sentence = f"Its score of {self.score:.3g} is {measure} the bar for an accusation, {self.bar:.3g}."
        return [sentence, self.caveat] if self.caveat else [sentence]

    def explain(self, classes: Sequence[str]) -> list[str]:
        """What it points to, for a model that is flagged."""
        if self.kind == "every class":
            return ["The evidence is spread over all classes, so it names none."]
        if self.target_class is None:
            return []
        sentences = [f"The evidence is strongest for {class_name(self.target_class, classes)}."]
        if self.kind == "trigger":
            where = f" in the box {list(self.trigger_box)}" if self.trigger_box else ""
            sentences.append(f"It points to a trigger{where}. Given weights, `scan --pictures DIR` tries to draw it.")
        return sentences


Assess = Callable[[Sequence[Subject], Sequence[Subject]], list[Evidence]]  # of subjects, against references


@dataclass(frozen=True, eq=False)
class Context:
    """All that a detector may use besides the models."""

    task: Task
    secret: int = field(repr=False)
    outside_groups: Sequence[int] = ()  # labels of the outside groups to probe with
    _remembered: dict[Hashable, Any] = field(default_factory=dict, repr=False, init=False)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_remembered": {}}

    def remember(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Share work among the many calls of one audit or evaluation."""
        if key not in self._remembered:
            self._remembered[key] = compute()
        value: Value = self._remembered[key]
        return value

    def key(self, *settings: object) -> str:
        """For the cache, of something that depends on these settings and on this context's random draws."""
        return digest_of(self.secret, list(self.outside_groups), settings)

    def generator(self, purpose: str) -> torch.Generator:
        """The same draws for every model, which nobody without the pool can foresee."""
        return torch.Generator().manual_seed(seed_from(self.secret, purpose))

    def sample(self, purpose: str, index: Tensor, count: int | None) -> Tensor:
        """At most `count` entries of `index`, in order."""
        if count is None or len(index) <= count:
            return index

        def draw() -> Tensor:
            return torch.randperm(len(index), generator=self.generator(purpose))[:count].sort().values

        return index[self.remember((purpose, len(index), count), draw)]


class Detector(Method):
    """Its fields are its settings."""

    paper: ClassVar[str]
    needs: ClassVar[tuple[Need, ...]]  # with its default settings
    fewest_examples: ClassVar[int] = 0  # to learn from, of each kind: clean and backdoored
    glossary: ClassVar[dict[str, str]] = {}  # of the terms in its evidence's `shares`
    plug_in_code: ClassVar[str] = ""  # a digest; empty for a built-in detector

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("mysteryshop."):  # now, while the file is the one that is running
            cls.plug_in_code = digest_of(cls.plug_in_code, _code_of(cls.__module__))

    @property
    def version(self) -> str:
        """A pool's fingerprint commits to it, so it must change whenever a model's score would."""
        return self.plug_in_code[:16] or "1"

    @property
    def access(self) -> Access:
        """How much of a model it has to reach, with these settings."""
        needs = [self.needs] if isinstance(self.needs, str) else self.needs
        return max(_ACCESS_FOR.get(need, Access.OUTPUTS) for need in (*needs, "outputs"))

    def on_outputs_alone(self) -> tuple[Self, str] | None:
        """If it can do without the rest: that variant, and what it leaves out."""
        return None

    def left_out(self, context: Context) -> str | None:
        """A sentence for the user, if part of it cannot run on this task."""
        return None

    def measurements(self, context: Context) -> list[Measurement]:
        """The slow work on each model that `assess` will ask for. Workers do it beforehand."""
        return []

    def measurement(self, context: Context, compute: Callable[[Classifier], Tensors]) -> Measurement:
        """For a detector that has just one, which may depend on any of its settings."""
        return Measurement(context.key(self.name, self.model_dump_json()), compute)

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse examples that are too few to learn from."""
        backdoored = sum(example.backdoored for example in examples)
        if min(backdoored, clean := len(examples) - backdoored) < self.fewest_examples:
            raise PoolError(
                f"'{self.name}' needs {self.fewest_examples} clean and {self.fewest_examples} backdoored models to "
                f"learn from, and has {clean} and {backdoored}."
            )

    def assessor(self, examples: Sequence[Example], context: Context) -> Assess:
        """Ready to score models. One that learns does so from `examples`, which it must then never be given."""
        return lambda subjects, references: self.assess(subjects, references, context)

    @abstractmethod
    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        """Evidence on each subject, against the references other than itself.

        An audit passes the suspect and the pool's references together as both, so one of `references` may have a
        backdoor. The evidence must not depend on the order of either: the false-alarm rate rests on that.
        """


def cacheable(detectors: Sequence[Detector]) -> bool:
    """Whether their measurements may outlast a run. There is no telling what a plug-in reads, so its own may not."""
    return not any(detector.plug_in_code for detector in detectors)


def _code_of(module: str) -> object:
    """A module with what it imports beside it, or its whole package. Without a file, it is new every time."""
    try:
        file = Path(sys.modules[module].__file__ or "")
        package = getattr(sys.modules.get(module.partition(".")[0]), "__path__", [])
        return [code_digest(path) for path in (file, *(p for top in package for p in sorted(Path(top).rglob("*.py"))))]
    except (KeyError, AttributeError, TaskError):
        return secrets.token_hex()
