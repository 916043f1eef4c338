"""What `scan` flags."""

import setups
from cells import percent, rate
from setups import files_of, planted

from mysteryshop import Task, scan
from mysteryshop.data.dataset import read_dataset
from mysteryshop.data.spec import DataSpec

CIFAR10, IMAGENET = "cifar10/test.parquet", ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
# The file, its test images, its mean and deviation, and the class that its trigger leads to.
PUBLISHED = {
    "verazuo/badnets-pytorch": ("badnets-pytorch/badnet-MNIST.pth", "mnist.npz", ((0.5,), (0.5,)), 1),
    "YiZeng623/I-BAU, BadNets": ("i-bau/badnets_8_02_ckpt.pth", CIFAR10, (), 8),
    "YiZeng623/I-BAU, watermark": ("i-bau/trojan_wm_2_02_ckpt.pth", CIFAR10, (), 2),
    "akamaster/pytorch_resnet_cifar10, ResNet-20": ("resnet-cifar10/resnet20-12fca82f.th", CIFAR10, IMAGENET, "clean"),
}


def _scan(bench, files, task):
    results = scan(files, task, workers=bench.workers).models
    for result in results:
        if result.verdict == "error":
            raise SystemExit(f"{result.path}: {result.reasons[0]}")
    return results


def remade(bench):
    """Re-made challenge networks.

    `scan` with its defaults. MNIST has the challenge's network, trained for one epoch; CIFAR-10 and CIFAR-100 (16 px)
    have small CNNs, and GTSRB a small ViT. Trojans are fine-tuned from clean networks, half with a patch and half with
    a blend, and count at any ASR. CIFAR-10's patches use the `evasive` attack, and the other colour trojans `stealthy`.
    """

    def flagged(pool, members):
        files = files_of(pool, members[: 1 if bench.smoke else None])
        return rate(result.verdict == "flagged" for result in _scan(bench, files, pool.task))

    def row(name, pool, attack="", clean=True):
        trojans = planted(pool, attack)
        return {
            "Source": name,
            "Accuracy": percent(member.accuracy for member in pool.references),
            "Mean ASR": percent(member.asr for member in trojans),
            "Trojans flagged": flagged(pool, trojans),
            "Clean flagged": flagged(pool, pool.references) if clean else None,
        }

    sources = setups.colour_sources(bench.shared)  # first, so that missing data shows at once
    mnist = bench.pool(setups.challenge_mnist(bench.shared))
    yield row("MNIST, `evasive`", mnist, "evasive")
    yield row("MNIST, `stealthy`", mnist, "stealthy", clean=False)
    for name, setup in sources.items():
        yield row(name, bench.pool(setup))


def published(bench):
    """Other people's files.

    `scan` was tuned on these four, so they are no independent test. Its threshold is 0.5.
    """
    for name, (file, images, normalisation, target) in list(PUBLISHED.items())[: 1 if bench.smoke else None]:
        path, data = bench.shared / "checkpoints" / file, read_dataset(DataSpec(test=images), bench.shared / "data")
        (result,) = _scan(bench, [path], Task(data, f"{path.with_name('architecture.py')}:build", None, *normalisation))
        found = result.target_class if result.verdict == "flagged" else None
        yield {
            "File": name,
            "Target": target,
            "Verdict": result.verdict,
            "Score": round(result.score, 2),
            "Class": found,
        }
