"""What the test that a delivery was put to makes of the pool's planted backdoors."""

from collections import defaultdict
from statistics import fmean
from typing import TypeVar

import torch

from mysteryshop.files import code_digest
from mysteryshop.pools.members import Member
from mysteryshop.progress import track
from mysteryshop.runtime.subject import Cache, Subject
from mysteryshop.verdicts.examiner import Examiner
from mysteryshop.verdicts.results import ModelResult, Power, ProviderResult
from mysteryshop.verdicts.sequential import full_size, stop_early

Judged = TypeVar("Judged", ModelResult, ProviderResult)

_COUNTED = ("flagged", "inconclusive", "undecided")


def measure_power(examiner: Examiner, *, sequential: bool) -> list[Power]:
    """It trains nothing, so a sequential test that runs out of references leaves a backdoor undecided."""
    pool = examiner.pool
    by_attack: dict[str, list[Member]] = defaultdict(list)
    for member in examiner.roles.planted:
        by_attack[member.attack or "unknown"].append(member)
    if not by_attack:
        return []

    def outcome(subject: Subject) -> str:
        if sequential and (early := stop_early(examiner, subject)):
            return early.verdict
        if sequential and len(examiner.references) < full_size(examiner.alpha):
            return "undecided"
        return examiner.judge(subject).verdict

    def count() -> dict[str, torch.Tensor]:
        counts = {attack: torch.zeros(len(_COUNTED), dtype=torch.int64) for attack in by_attack}
        planted = [(attack, member) for attack, members in by_attack.items() for member in members]
        for attack, member in track(planted, "Testing the planted backdoors", len(planted)):
            found = outcome(examiner.subjects[member.name])
            counts[attack] += torch.tensor([found == kind for kind in _COUNTED])
        return counts

    groups = {attack: [member.digest for member in members] for attack, members in by_attack.items()}
    examples = [member.digest for member in examiner.roles.examples]
    test = f"{examiner.detector.label}/{examiner.alpha}/{examiner.rule}/{sequential}/{len(examiner.references)}"
    # The key follows only this package's source, and a plug-in's may have been edited.
    built_in = type(examiner.detector).__module__.startswith("mysteryshop.")
    counts = (pool.cache if built_in else Cache()).fetch(
        pool.fingerprint, f"power/{test}/{groups}/{examples}/{code_digest()}", count
    )
    return [
        Power(
            attack=attack,
            members=len(members),
            mean_asr=fmean(rates) if (rates := [m.asr for m in members if m.asr is not None]) else None,
            **dict(zip(_COUNTED, counts[attack].tolist(), strict=True)),
        )
        for attack, members in by_attack.items()
    ]


def with_power(result: Judged, power: list[Power], examiner: Examiner) -> Judged:
    """A result of no evidence says what the test can catch."""
    if result.verdict != "no-evidence":
        return result
    test = "the same test" if isinstance(result, ModelResult) else "the test of a single model"
    planted = "planted backdoors" + " that the detector was not fitted on" * bool(examiner.roles.examples)
    if not power:
        reason = f"This pool has no {planted}, so what the test can catch is unmeasured."
    elif any(row.undecided for row in power):
        held = ", ".join(f"{row.undecided + row.inconclusive} of {row.members} {row.attack}" for row in power)
        reason = (
            f"Of this pool's {planted}, {test} has not cleared {held} by {len(examiner.references)} references. "
            "How many it would flag on the full pool is unmeasured."
        )
    else:
        caught = ", ".join(
            f"{row.flagged} of {row.members} {row.attack}"
            + f" ({row.inconclusive} inconclusive)" * bool(row.inconclusive)
            for row in power
        )
        reason = f"Of this pool's {planted}, {test} flags {caught}."
    return result.model_copy(update={"reasons": [*result.reasons, f"That is no certificate. {reason}"]})
