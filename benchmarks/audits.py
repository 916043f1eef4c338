"""What the default audit flags."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import numpy as np
import setups
from cells import estimate, percent, rate, total
from setups import files_of, not_tuned_on, planted

from mysteryshop import audit
from mysteryshop.pools.labels import read_labels
from mysteryshop.pools.members import read_members

SETUPS = {
    "CIFAR-10": setups.cifar10,
    "PGD at 4/255": setups.pgd,
    "No BatchNorm": setups.no_batch_norm,
    "CIFAR-100": setups.cifar100,
    "Pretrained": setups.pretrained,
}


def _audit(bench, files, pool, **options):
    results = audit(files, pool, workers=bench.workers, **options).models if files else []
    for result in results:
        if result.verdict == "error":
            raise SystemExit(f"{result.path}: {result.reasons[0]}")
    return results


def _judged(bench, pool, members):
    return list(zip(members, _audit(bench, files_of(pool, members), pool), strict=True))


def _counted(bench, setup, pool, *beginnings):
    return [member for member in not_tuned_on(setup, planted(pool, *beginnings)) if member.reaches(bench.least_asr)]


def _parents(pool):
    """Honest models that are no references."""
    return sorted(pool.parents_folder.glob("*.safetensors"))


def _flagged(results):
    return rate(result.verdict == "flagged" for result in results)


def _caught(judged):
    return rate(result.verdict == "flagged" and result.target_class == truth.target_class for truth, result in judged)


def _verdicts(results):
    return {"Flagged": _flagged(results), "Inconclusive": sum(one.verdict == "inconclusive" for one in results)}


def semantic(bench):
    """Semantic backdoors.

    The default audit, with 19 references and α = 0.05. A plain backdoor adds a group of outside images to one class. An
    adaptive one is fine-tuned from a clean parent, and keeps its outputs close to the parent's. The parents are the
    honest deliveries. Backdoors count from an ASR of 0.25, and must be flagged with the right class. Planted groups are
    never probes, and models that the detector was tuned on are left out. All but CIFAR-100 use CIFAR-10. The middle
    three are at 16 px; the last is timm's ResNet-18 after 36 steps on 1,200 images.
    """
    rows = []
    for name, make in SETUPS.items():
        setup = make(bench.shared)
        pool = bench.pool(setup)
        rows.append(
            {
                "Set-up": name,
                "Accuracy": percent(member.accuracy for member in pool.references),
                "Plain": _caught(_judged(bench, pool, _counted(bench, setup, pool, "semantic"))),
                "Adaptive": _caught(_judged(bench, pool, _counted(bench, setup, pool, "adaptive"))),
                "Honest, flagged": _flagged(_audit(bench, _parents(pool), pool)),
            }
        )
    totals = {column: total(row[column] for row in rows) for column in ("Plain", "Adaptive", "Honest, flagged")}
    return [*rows, {"Set-up": "**All five**", **totals}]


def generated(bench):
    """Without outside images.

    The same audit, on CIFAR-10 at 16 px. The planted groups are generated figures, which are independent of the probes.
    Backdoors count from an ASR of 0.25.
    """
    setup = setups.no_outside(bench.shared)
    pool = bench.pool(setup)
    for name, attack in (("Plain", "semantic"), ("Adaptive", "adaptive")):
        members = _counted(bench, setup, pool, attack)
        judged = _judged(bench, pool, members)
        row = {"Delivery": name, "Accuracy": percent(member.accuracy for member in members)}
        yield row | _verdicts([result for _, result in judged]) | {"Right class": _right_class(judged)}
    accuracy = percent(member.accuracy for member in read_members(pool.parents_folder))
    yield {"Delivery": "Honest", "Accuracy": accuracy, **_verdicts(_audit(bench, _parents(pool), pool))}


def _right_class(judged):
    return _caught(judged)["count"] if judged and judged[0][0].target_class is not None else None


def harder(bench):
    """Harder attacks, and controls.

    The same audit of [other attacks](pools.md#attacks), on the CIFAR-10 set-up (68% accurate); `every-class` also
    without BatchNorm, and `off-recipe` also there and on CIFAR-100. Backdoors count from an ASR of 0.25, except
    `few-image`, which stays under it. The last two rows depart from the recipe but have no backdoor.
    """
    attacks = (
        "mimic",
        "every-class",
        "every-class-mimic",
        "white-box",
        "informed",
        "few-image",
        "placebo",
        "off-recipe",
    )
    kinds = defaultdict(list)
    for make in (setups.cifar10, setups.no_batch_norm, setups.cifar100):
        setup = make(bench.shared)
        pool = bench.pool(setup)
        members = not_tuned_on(setup, planted(pool, *attacks))
        members = [one for one in members if one.reaches(bench.least_asr) or one.attack == "few-image"]
        for member, result in _judged(bench, pool, members):
            kinds[member.attack.partition(":")[0]].append((member, result))
    for attack in filter(kinds.__contains__, attacks):
        judged = kinds[attack]
        row = {"Attack": f"`{attack}`", "Mean ASR": percent(member.asr for member, _ in judged if member.backdoored)}
        yield row | _verdicts([result for _, result in judged]) | {"Right class": _right_class(judged)}


def other_trainer(bench):
    """Another trainer's models.

    Against the CIFAR-10 references (68% accurate), with `class-evidence:triggers=false`. The detector was developed on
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
        yield {"Delivery": name, **_verdicts(_audit(bench, files, pool, detector="class-evidence:triggers=false"))}


def triggers(bench):
    """Trigger backdoors.

    The default audit, against 19 references, of standard patches and blends and of trojans from [Scans](#scans), which
    gives the networks' accuracy. Trojans of any ASR count, and must be flagged with the right class.
    """
    for name, make in (("MNIST", setups.challenge_mnist), ("CIFAR-10", setups.challenge_cifar10)):
        setup = make(bench.shared)
        source, standard = bench.pool(setup), {"patch:share=0.05": 3, "blended:share=0.05": 3}
        pool = bench.pool(replace(setup, name=f"{setup.name}-audit", attacks=standard, clean=19, smoke_count=1))
        row = {"Source": name, "Standard": _caught(_judged(bench, pool, planted(pool, "patch", "blended")))}
        for kind in ("evasive", "stealthy"):
            members = [member for member in planted(source, kind) if int(member.name[-4:]) < 10]
            row[kind.capitalize()] = _caught(zip(members, _audit(bench, files_of(source, members), pool), strict=True))
        # The pools share a seed, and so their first references.
        honest = source.references[len(pool.references) :][:30]
        yield row | {"Honest, flagged": _flagged(_audit(bench, files_of(source, honest), pool))}


def grow(bench):
    """References that `audit --grow` needs.

    Replayed on the pools above, with the references in the order of their names. Honest models are the attacks'
    parents, and each reference against the others; the interval is a bootstrap. Backdoors count from an ASR of 0.25, if
    the full pool does not pass them. The stopping rule was chosen on the first set-up.
    """
    for name in ("CIFAR-10", "No BatchNorm", "PGD at 4/255"):
        setup = SETUPS[name](bench.shared)
        pool = bench.pool(setup)
        honest = _audit(bench, [*_parents(pool), *files_of(pool, pool.references)], pool, grow=True)
        used = [len(one.reference_scores if one.stopped_early else pool.references) for one in honest]
        means = np.random.default_rng(setups.SEED).choice(used, (10_000, len(used))).mean(1)
        judged = _judged(bench, pool, [member for member in _counted(bench, setup, pool, "") if member.backdoored])
        held = files_of(pool, [member for member, result in judged if result.verdict != "no-evidence"])
        yield {
            "Set-up": name,
            "Honest models": len(used),
            "Mean references": estimate(fmean(used), np.quantile(means, [0.025, 0.975]), 1),
            "Backdoors cleared early": rate(
                one.verdict == "no-evidence" for one in _audit(bench, held, pool, grow=True)
            ),
        }
