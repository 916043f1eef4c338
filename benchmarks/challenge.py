"""The Trojan Detection Challenge's tasks, on re-made networks."""

import setups
from cells import estimate
from setups import STEALTHY, planted

from mysteryshop import make_challenge, score_challenge, score_pool_evasion, solve_challenge

COLUMNS = {
    "detection": "Detection AUROC",
    "target-label": "Target",
    "trigger-synthesis": "Mask IoU",
    "final-round": "Final round AUROC",
}
NEURAL_CLEANSE = "neural-cleanse:rounds=70,batches=6,images=8,patience=2,penalty=0.004"


def _row(bench, method, source, pool, train, test, tracks=tuple(COLUMNS), **options):
    final = test * (source == "MNIST")
    data, submission = bench.models / f"layout-{source}-{train}-{test}", bench.models / "submission.zip"
    make_challenge(
        {source: pool},
        data,
        tracks=list(COLUMNS)[: None if final else -1],
        train=train,
        val=0,
        test=test,
        final=final,
        attacks=sorted({member.attack for member in planted(pool, "evasive" if final else "")}),
        final_attacks=STEALTHY if final else (),
    )
    row = {"Method": method, "Trojans": test}
    for track in tracks:
        solve_challenge(
            track,
            data,
            {source: pool.task},
            submission,
            labelled=train > 0,
            cache=bench.models / "searches",
            workers=bench.workers,
            **options,
        )
        figure = score_challenge(track, submission, f"{data}-answers.json").overall
        count = {"count": round(figure.value * figure.networks), "of": figure.networks}
        row[COLUMNS[track]] = count if track == "target-label" else estimate(figure.value, figure.interval, 3)
    return row


def tracks(bench):
    """Detection, target and mask.

    The Trojan Detection Challenge's own networks are unavailable, so these are the ones under [Scans](#scans): MNIST
    unless said, with as many clean networks as trojans. The final round has the `stealthy` trojans. Masks are scored on
    the trojans with a patch: half of them, or all in the rows of 14. `mntd`, and the fusion of `trigger-search` with
    `weight-statistics`, learn from 50 + 50 other networks. `neural-cleanse` is shortened, to about twice the time of
    `trigger-search`. No setting was chosen on the MNIST networks.
    """
    sources = setups.colour_sources(bench.shared)  # first, so that missing data shows at once
    mnist = bench.pool(setups.challenge_mnist(bench.shared))
    every, half, few = (2, 8, 2) if bench.smoke else (100, 50, 14)
    quick = {"detector": "mm-bd:steps=5"} if bench.smoke else {}
    yield _row(bench, "`trigger-search`", "MNIST", mnist, 0, every)
    yield _row(bench, "fused", "MNIST", mnist, half, half, ("detection", "final-round"), **quick)
    yield _row(bench, "`mntd`", "MNIST", mnist, half, half, detector="mntd" + ":epochs=1" * bench.smoke, fusion=False)
    yield _row(bench, "`neural-cleanse`", "MNIST", mnist, 0, few, detector=NEURAL_CLEANSE)
    yield _row(bench, "`trigger-search`", "MNIST", mnist, 0, few)
    for source, setup in sources.items():
        pool = bench.pool(setup)
        yield _row(bench, f"`trigger-search`, {source}", source, pool, 0, len(planted(pool, "")), list(COLUMNS)[:-1])


def evasion(bench):
    """The evasive task.

    The 100 `stealthy` MNIST trojans against the 100 clean networks. The attacker wants 0.5. `mntd` is cross-fitted on
    them in five folds, three times.
    """
    pool = bench.pool(setups.challenge_mnist(bench.shared))
    scored = score_pool_evasion(pool, attacks=STEALTHY, repeats=1 if bench.smoke else 3, workers=bench.workers)
    for name, figure in scored.detectors.items():
        yield {
            "Detector": f"`{name}`",
            "max(AUROC, 1 − AUROC)": estimate(figure.two_sided, figure.two_sided_interval, 3),
        }
