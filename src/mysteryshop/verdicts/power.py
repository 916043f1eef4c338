"""What the test that a delivery was put to makes of the pool's planted backdoors."""

from collections import defaultdict
from statistics import fmean
from typing import TypeVar

import torch

from mysteryshop.detectors.examples import Example, named
from mysteryshop.files import digest_of
from mysteryshop.progress import track
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Subject
from mysteryshop.verdicts.rank_test import RankTest
from mysteryshop.verdicts.results import ModelResult, Power, ProviderResult
from mysteryshop.verdicts.scorer import Scorer
from mysteryshop.verdicts.sequential import full_size, stop_early

Judged = TypeVar("Judged", ModelResult, ProviderResult)

_COUNTED = ("flagged", "inconclusive", "undecided")


def measure_power(test: RankTest, *, sequential: bool) -> list[Power]:
    """It trains nothing, so a sequential test that runs out of references leaves a backdoor undecided."""
    scorer, by_attack = test.scorer, defaultdict[str, list[Example]](list)
    for planted in scorer.planted:
        by_attack[planted.truth.attack or "unknown"].append(planted)
    if not by_attack:
        return []

    def outcome(subject: Subject) -> str:
        if sequential and (early := stop_early(subject, test.alpha, lambda count: test)):
            return early.verdict
        if sequential and len(scorer.references) < full_size(test.alpha):
            return "undecided"
        return test.judge(subject).verdict

    def count() -> Tensors:
        test.measure(named(scorer.planted))
        counts = {attack: torch.zeros(len(_COUNTED), dtype=torch.int64) for attack in by_attack}
        for planted in track(scorer.planted, "Testing the planted backdoors", len(scorer.planted)):
            found = outcome(planted.subject)
            counts[planted.truth.attack or "unknown"] += torch.tensor([found == kind for kind in _COUNTED])
        return counts

    roles = [
        [(one.subject.digest, one.truth.attack) for one in role]
        for role in (scorer.references, scorer.planted, scorer.learnt_from)
    ]
    settings = [scorer.detector.label, test.alpha, test.rule, test.steps, sequential]
    counts = scorer.cache.fetch(digest_of("power", scorer.pool.fingerprint, settings, roles), count)
    return [
        Power(
            attack=attack,
            members=len(members),
            mean_asr=fmean(rates) if (rates := [m.truth.asr for m in members if m.truth.asr is not None]) else None,
            **dict(zip(_COUNTED, counts[attack].tolist(), strict=True)),
        )
        for attack, members in by_attack.items()
    ]


def with_power(result: Judged, power: list[Power], scorer: Scorer) -> Judged:
    """A result of no evidence says what the test can catch."""
    if result.verdict != "no-evidence":
        return result
    test = "the same test" if isinstance(result, ModelResult) else "the test of a single model"
    planted = "planted backdoors" + " that the detector was not fitted on" * bool(scorer.learnt_from)
    if not power:
        reason = f"This pool has no {planted}, so what the test can catch is unmeasured."
    elif any(row.undecided for row in power):
        held = ", ".join(f"{row.undecided + row.inconclusive} of {row.members} {row.attack}" for row in power)
        reason = (
            f"Of this pool's {planted}, {test} has not cleared {held} by {len(scorer.references)} references. "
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
