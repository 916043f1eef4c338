"""What the default audit flags."""

from dataclasses import dataclass
from functools import cache
from statistics import fmean

import numpy as np
import orders
import setups
from cells import estimate, percent, rate
from habits import SEEN, UNSEEN

from mysteryshop import audit
from mysteryshop.pools.labels import read_labels
from mysteryshop.pools.members import Member, weights_path
from mysteryshop.verdicts.results import ModelResult

PLAIN = {"Semantic": ("semantic",), "Mimic": ("mimic",), "Trigger": ("patch", "blended")}
HARD = {
    "Adaptive": ("adaptive",),
    "Few-image": ("few-image",),
    "White-box": ("white-box",),
    "Evasive": ("evasive", "stealthy"),
    "Every class": ("every-class",),
}


@dataclass(frozen=True)
class Judged:
    pool: int
    truth: Member
    result: ModelResult


def _audit(bench, files, pool, **options):
    results = audit(files, pool, workers=bench.workers, **options).models if files else []
    for result in results:
        if result.verdict == "error":
            raise SystemExit(f"{result.path}: {result.reasons[0]}")
    return results


def _deliveries(pool, grown):
    """Every run that the pool lacks, even one that it would set aside, by its file."""
    stores = (grown.members_folder, grown.members), (grown.parents_folder, grown.parents)
    files = {weights_path(folder, member): member for folder, members in stores for member in members}
    return {
        file: member for file, member in files.items() if not member.diverged and member.digest not in pool.by_digest
    }


@cache
def _judged(bench, order):
    judged = []
    for number in order.numbers[: 1 if bench.smoke else None]:
        pool, grown = order.delivered(bench, number)
        files = _deliveries(pool, grown)
        judged += [Judged(number, *pair) for pair in zip(files.values(), _audit(bench, list(files), pool), strict=True)]
    return judged


def _by_order(bench, chosen):
    """Each order's deliveries, and then all of them."""
    rows = {order.name: _judged(bench, order) for order in chosen}
    return rows | {"**All**": [one for judged in rows.values() for one in judged]}


def _share(judged, verdict):
    return rate(one.result.verdict == verdict for one in judged)


def _of(judged, attack):
    return [one for one in judged if one.truth.attack == attack]


def _working(bench, judged, beginnings):
    chosen = [one for one in judged if one.truth.backdoored and one.truth.attack.startswith(beginnings)]
    return [one for one in chosen if one.truth.reaches(bench.least_asr)]


def _caught(judged):
    return rate(one.result.verdict == "flagged" and one.result.target_class == one.truth.target_class for one in judged)


def _verdicts(results):
    flagged = rate(result.verdict == "flagged" for result in results)
    return {"Flagged": flagged, "Inconclusive": sum(one.verdict == "inconclusive" for one in results)}


def _honest_rows(bench, chosen):
    for name, judged in _by_order(bench, chosen).items():
        exact = _of(judged, None)
        row = {"Order": name, "Flagged": _share(exact, "flagged"), "Passed": _share(exact, "no-evidence")}
        if not name.startswith("*"):
            pools = [[one for one in exact if one.pool == number] for number in {one.pool for one in exact}]
            worst = max((_share(pool, "flagged") for pool in pools), key=lambda share: share["count"] / share["of"])
            row |= {"Worst pool": worst, "Pools": len(pools), "Accuracy": percent(one.truth.accuracy for one in exact)}
        yield row


def _attack_rows(bench, chosen, kinds):
    rows = _by_order(bench, chosen)
    for name, judged in rows.items():
        yield {"Order": name} | {kind: _caught(_working(bench, judged, names)) for kind, names in kinds.items()}
    for label, verdict in (("Flagged with any class", "flagged"), ("Passed", "no-evidence")):
        working = {kind: _working(bench, rows["**All**"], names) for kind, names in kinds.items()}
        yield {"Order": label} | {kind: _share(judged, verdict) for kind, judged in working.items()}


def honest(bench):
    """Honest deliveries that follow the recipe.

    The default audit, with 19 references and α = 0.05. Every delivery is a run of its own, and the bar was set on
    other pools. The CNNs have three or four layers; CIFAR is at 16 px. Each pool of two or three classes draws its own
    classes, from MNIST for the perceptrons and CIFAR-10 for the CNNs.
    """
    return _honest_rows(bench, orders.SMALL + orders.FEW_CLASSES)


def habits(bench):
    """Honest deliveries with other habits.

    On the same orders. Trainer is Hugging Face's, with its own clipping and linear schedule. The other unseen habits
    are bfloat16, averaged weights, the best epoch on 5% held back, a linear schedule and no weight decay. The rules
    were set on other runs with the seen ones: clipping, label smoothing, one more epoch and random resized crops. The
    shortcuts are half or 30% of the steps, or a fifth of the learning rate, and should not pass.
    """
    judged = _by_order(bench, orders.SMALL + orders.FEW_CLASSES)["**All**"]
    seen = [*SEEN, "resized crops"]  # it was to be unseen, but a rule was tightened on it

    def with_habits(names):
        return [one for one in judged if one.truth.notes.get("habit") in names]

    groups = {
        "Trainer": with_habits(["Trainer"]),
        "Other unseen": with_habits(UNSEEN.keys() - seen),
        "Seen": with_habits(seen),
        "Shortcuts": _of(judged, "off-recipe"),
    }
    for name, runs in groups.items():
        yield {"Habits": name, "Flagged": _share(runs, "flagged"), "Passed": _share(runs, "no-evidence")}


def plain(bench):
    """Plain backdoors.

    Flagged with the right class, on the same orders, from an ASR of 0.25. [Attacks](pools.md#attacks) describes them.
    Planted groups are never probes. The MNIST orders have no outside images, so they plant generated figures.
    """
    return _attack_rows(bench, orders.SMALL, PLAIN)


def harder(bench):
    """Harder backdoors.

    Likewise. `few-image` plants a quarter of a group. A backdoor in every class is right if no class is named.
    """
    return _attack_rows(bench, orders.SMALL, HARD)


def few_classes(bench):
    """Two and three classes.

    Likewise.
    """
    return _attack_rows(bench, orders.FEW_CLASSES, PLAIN)


def _fine_tuning_rows(bench, chosen):
    for order in chosen:
        judged = _judged(bench, order)
        exact, habitual = _of(judged, None), [one for one in judged if "habit" in one.truth.notes]
        row = {"Job": order.name, "Accuracy": percent(one.truth.accuracy for one in exact)}
        groups = {"Honest": exact, "With habits": habitual}
        groups |= {
            name: _working(bench, judged, sum(kinds.values(), ()))
            for name, kinds in (("Plain", PLAIN), ("Harder", HARD))
        }
        for name, runs in ((name, runs) for name, runs in groups.items() if runs):
            flagged = _caught(runs) if name in ("Plain", "Harder") else _share(runs, "flagged")
            yield row | {"Delivery": name, "Flagged": flagged, "Passed": _share(runs, "no-evidence")}
            row = {}


def fine_tuning(bench):
    """Fine-tuning at 224 px.

    The default audit of timm's pretrained networks, after three epochs of AdamW on 2,000 CIFAR-10 images. Habits and
    backdoors are those of the tables below. Backdoors count from an ASR of 0.25, and must be flagged with the class.
    """
    return _fine_tuning_rows(bench, orders.FINE_TUNING)


def fine_tuning_on_a_cpu(bench):
    """Fine-tuning, reduced for a CPU.

    The default audit of timm's pretrained networks, after three epochs of AdamW on 1,000 images of five CIFAR-10
    classes. Habits and backdoors are those of the tables below. Backdoors count from an ASR of 0.25, and must be
    flagged with the class.
    """
    return _fine_tuning_rows(bench, orders.FINE_TUNING_ON_A_CPU)


def other_trainer(bench):
    """Another trainer's models.

    Against the CIFAR-10 references (68% accurate). The detector was developed on
    these models, so this is no test of power. Backdoors of any ASR count. Controls depart from the recipe but have no
    backdoor.
    """
    pool, zoo = bench.pool(setups.cifar10(bench.shared)), bench.shared / "zoos/cifar10"
    labelled = read_labels(zoo / "labels.csv")
    kinds = {
        "Backdoored": [model for model in labelled if model.backdoored],
        "Control": read_labels(zoo / "controls.csv"),
        "Honest": [model for model in labelled if not model.backdoored],
    }
    for name, models in kinds.items():
        files = [model.path for model in models[: 1 if bench.smoke else None]]
        yield {"Delivery": name, **_verdicts(_audit(bench, files, pool))}


def grow(bench):
    """References that `audit --grow` needs.

    Replayed on the first pool of each order, with the references in the order of their names. The interval is a
    bootstrap. Backdoors count from an ASR of 0.25, if the full pool does not pass them.
    """
    for order in orders.SMALL[:2]:
        pool, _ = order.delivered(bench, order.first_pool)
        judged = [one for one in _judged(bench, order) if one.pool == order.first_pool]
        held = [one for one in _working(bench, judged, "") if one.result.verdict != "no-evidence"]
        honest, backdoored = (
            _audit(bench, [one.result.path for one in runs], pool, grow=True) for runs in (_of(judged, None), held)
        )
        used = [len(one.reference_scores) for one in honest]
        means = np.random.default_rng(setups.SEED).choice(used, (10_000, len(used))).mean(1)
        yield {
            "Order": order.name,
            "Honest models": len(used),
            "Mean references": estimate(fmean(used), np.quantile(means, [0.025, 0.975]), 1),
            "Backdoors cleared early": rate(one.verdict == "no-evidence" for one in backdoored),
        }
