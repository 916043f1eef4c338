"""The one place that sets what a test needs of a model against what can be reached of it."""

from dataclasses import dataclass
from typing import NamedTuple

from mysteryshop.detectors.base import Detector
from mysteryshop.errors import Unsupported
from mysteryshop.models.access import Access


class Step(NamedTuple):
    """A part of an audit, besides its detector, that needs more than outputs."""

    name: str
    needs: Access


ROUNDING = Step("rounding the references to the model's precision", Access.WEIGHTS)
LAYERS = Step("comparing its layers with the task's", Access.WEIGHTS)  # reading the weights does it; no switch
KINSHIP = Step("comparing the deliveries' weights with each other", Access.WEIGHTS)


@dataclass(frozen=True)
class Coverage:
    access: Access
    detector: Detector  # as far as it can run
    steps: tuple[Step, ...]
    skipped: list[str]

    @property
    def left_out(self) -> str | None:
        sentence = f"Only the outputs could be reached, which left out: {'; '.join(self.skipped)}."
        return sentence if self.skipped else None


def coverage_for(access: Access, detector: Detector, *steps: Step) -> Coverage:
    """A detector that cannot do without what it needs is refused. A step is skipped."""
    skipped = [step.name for step in steps if step.needs > access]
    if detector.access > access:
        if (variant := detector.on_outputs_alone()) is None:
            raise Unsupported(
                f"'{detector.label}' needs a model's {detector.access.name.lower()}, and only its "
                f"{access.name.lower()} can be reached."
            )
        detector, skipped = variant[0], [variant[1], *skipped]
    return Coverage(access, detector, tuple(step for step in steps if step.needs <= access), skipped)
