"""Which of a pool's members go to which split. A parent's children all go to the same one."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from mysteryshop.backdoors.base import Attack
from mysteryshop.backdoors.patches import TriggerAttack
from mysteryshop.errors import PoolError, TaskError
from mysteryshop.hardware import Device
from mysteryshop.pools.build import build_pool
from mysteryshop.pools.kinship import families
from mysteryshop.pools.members import Member, read_trigger
from mysteryshop.pools.pool import Pool
from mysteryshop.progress import console
from mysteryshop.research.challenge import Split, Track, folder_of, is_detection
from mysteryshop.research.challenge.plan import Plan
from mysteryshop.tasks.task import Task


def assign_splits(source: str, pool: Pool, plan: Plan) -> Iterator[tuple[str, list[Member]]]:
    """Each folder's members. The final round's count as test networks."""
    split_of: dict[str, Split] = {}  # by family
    trojans = [one for one in pool.counted if one.target_class is not None and one.backdoored]
    trojans = [one for one in trojans if one.reaches(plan.min_asr)]

    def take(members: Sequence[Member], split: Split, count: int) -> list[Member]:
        """Up to `count` of them: first from the families that this split already has, then from free ones."""
        kin = families(sorted(members, key=lambda member: pool.seed("siblings", member.digest)))
        taken: list[Member] = []
        # The fullest families come first, since they hold every kind of attack.
        for family in sorted(kin, key=lambda one: (one not in split_of, -len(kin[one]), pool.seed("families", one))):
            if len(taken) < count and split_of.setdefault(family, split) == split:
                taken += kin[family]
        return taken[:count]

    def made_by(attacks: list[TriggerAttack]) -> list[Member]:
        labels = {attack.label for attack in attacks}
        return [one for one in trojans if one.attack in labels]

    final = made_by(plan.final_attacks)
    usual = made_by(plan.attacks) if plan.attacks else [one for one in trojans if one not in final]
    patches = made_by(plan.patches(pool.task)) or usual
    eligible: dict[Track, list[Member]] = {
        "detection": usual,
        "target-label": usual,
        "trigger-synthesis": [one for one in patches if one.trigger_box],
    }
    demands: list[tuple[Track, Split, list[Member], int]] = [("final-round", "test", final, plan.final)]
    demands += [
        (track, split, eligible[track], plan.count(track, split)) for track in eligible for split in plan.counts
    ]

    for track, split, members, count in demands:
        if not count:
            continue
        place, taken = folder_of(track, split), take(members, split, count)
        clean = take(pool.references, split, count) if is_detection(track) else []
        # A pool that was not built for it has fewer patches than trojans, so synthesis makes do.
        short = len(taken) < (1 if track == "trigger-synthesis" else count)
        if short or (is_detection(track) and len(clean) < count):
            raise PoolError(
                f"{source}: {place} needs {count} trojans{' and as many clean networks' * is_detection(track)}. "
                f"The pool {pool.path} has {len(taken)}{f' and {len(clean)}' * is_detection(track)} left for it, "
                "since siblings stay in one split. Lower the counts, or grow the pool."
            )
        if (track, split) == ("detection", "train"):
            yield from ((f"{place}/clean", clean), (f"{place}/trojan", taken))
            continue
        if split == "train" and not all(read_trigger(pool.members_folder, member) for member in taken):
            raise PoolError(f"The pool {pool.path} has not kept the triggers that {place} needs. Try --train 0.")
        yield place, clean + taken


def train_for(
    source: str, task: Task, out: Path, plan: Plan, seed: int | None, workers: int | None, device: Device
) -> Pool:
    """Just enough for `assign_splits`. The nth networks of all attacks share a parent, and so a split."""
    final_families = math.ceil(plan.final / len(plan.final_attacks)) if plan.final else 0
    wanted: dict[str, tuple[TriggerAttack, int]] = {}

    def want(attacks: list[TriggerAttack], *tracks: Track) -> None:
        each = {
            split: math.ceil(max(plan.count(track, split) for track in tracks) / len(attacks)) for split in plan.counts
        }
        for attack in attacks if any(each.values()) else ():
            count = each["train"] + each["val"] + max(each["test"], final_families)
            wanted[attack.label] = attack, max(count, wanted.get(attack.label, (attack, 0))[1])

    wanted |= {attack.label: (attack, final_families) for attack in plan.final_attacks}
    want(plan.attacks, "detection", "target-label")
    if "trigger-synthesis" in plan.tracks:
        if not plan.patches(task):
            raise TaskError("Trigger synthesis needs an attack that plants patches. Add one, or leave the track out.")
        want(plan.patches(task), "trigger-synthesis")
    clean = {split: plan.count("detection", split) for split in plan.counts}
    references = max(1, clean["train"] + clean["val"] + max(clean["test"], plan.final))

    def build(count: int, *attacks: Attack) -> Pool:
        console.print(f"{source}: {f'{count} × {attacks[0].label}' if attacks else f'{references} clean networks'}")
        return build_pool(
            task, out, clean=references, backdoored=count, attacks=attacks, seed=seed, workers=workers, device=device
        )

    pool = build(0)
    for attack, count in wanted.values():
        pool = build(count, attack)
    return pool
