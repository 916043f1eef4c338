"""What a data set is to hold: its tracks, counts and attacks."""

from collections.abc import Sequence
from dataclasses import dataclass

from mysteryshop.backdoors import ATTACKS
from mysteryshop.backdoors.base import Attack
from mysteryshop.backdoors.patches import PatchAttack, TriggerAttack
from mysteryshop.errors import TaskError
from mysteryshop.research.challenge import Split, Track
from mysteryshop.tasks.task import Task

EVASIVE = ("evasive-patch", "evasive-blended")


@dataclass(frozen=True)
class Plan:
    tracks: set[Track]
    counts: dict[Split, int]  # of trojans, for one source and track
    final: int
    attacks: list[TriggerAttack]  # if there are none, any trojan in the pool will do
    final_attacks: list[TriggerAttack]
    min_asr: float

    def count(self, track: Track, split: Split) -> int:
        learnt_from = (track, split) == ("detection", "train") and "final-round" in self.tracks
        return self.counts[split] if track in self.tracks or learnt_from else 0

    def patches(self, task: Task) -> list[TriggerAttack]:
        """The attacks that draw patches, with a coin flip per channel."""
        colour = {"colour": True} if task.data.shape[0] > 1 else {}
        return [attack.model_copy(update=colour) for attack in self.attacks if isinstance(attack, PatchAttack)]


def trigger_attacks(attacks: Sequence[str | Attack]) -> list[TriggerAttack]:
    chosen = {}
    for attack in map(ATTACKS.make, [attacks] if isinstance(attacks, str) else attacks):
        if not isinstance(attack, TriggerAttack):
            raise TaskError(f"The attack '{attack.name}' plants no trigger, so it has no place in the challenge.")
        if getattr(attack, "labels", None) in ("source-specific", "all-to-all"):
            raise TaskError(f"The challenge's triggers send every class to one, which '{attack.label}' does not.")
        chosen[attack.label] = attack
    return list(chosen.values())
