"""Models whose truth is known: to learn from, to rank among, and to measure a detector on."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mysteryshop.data.images import Box
from mysteryshop.records import Record
from mysteryshop.runtime.subject import Subject


class Truth(Record):
    """What is known of how a model was made. A detector sees it only for the models that it learns from."""

    backdoored: bool = False
    attack: str | None = None  # with its settings; set for controls too
    target_class: int | None = None
    trigger_box: Box | None = None
    asr: float | None = None
    notes: dict[str, str] = {}
    parent: str | None = None

    @property
    def clean(self) -> bool:
        """Trained by the recipe. Only such a model serves as a reference."""
        return not self.backdoored and self.attack is None

    @property
    def family(self) -> str | None:
        """Shared by relatives: their parent, or the labels' `family` column."""
        named = (f"family {value}" for key, value in self.notes.items() if key.lower() == "family")
        return self.parent or next(named, None)

    def reaches(self, asr: float) -> bool:
        """False only for a backdoor that is known to be weaker."""
        return not self.backdoored or self.asr is None or self.asr >= asr


@dataclass(frozen=True, eq=False)
class Example:
    """A control counts as not backdoored, which teaches a learner that leaving the recipe is not yet a backdoor."""

    subject: Subject
    truth: Truth = field(default_factory=Truth)
    name: str = ""

    @property
    def backdoored(self) -> bool:
        return self.truth.backdoored

    @property
    def target_class(self) -> int | None:
        return self.truth.target_class

    @property
    def trigger_box(self) -> Box | None:
        return self.truth.trigger_box

    @property
    def family(self) -> str:
        return self.truth.family or self.subject.digest


def subjects_of(examples: Iterable[Example]) -> list[Subject]:
    return [example.subject for example in examples]


def named(examples: Iterable[Example]) -> list[tuple[str, Subject]]:
    return [(example.name, example.subject) for example in examples]
