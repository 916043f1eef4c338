"""Orders that the default audit is measured on: a task, its pools, and what providers deliver against each."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import networks
import setups
from habits import Habit
from setups import SEED, SGD, cifar, first_images, with_classes

from mysteryshop import Task, build_pool
from mysteryshop.files import seed_from

REFERENCES = 19


@dataclass(frozen=True, eq=False)
class Order:
    name: str
    task: Callable  # of the shared folder and the pool's number
    pools: int
    honest: int  # per pool, besides the parents of the attacks that fine-tune
    habits: tuple[int, int, int]  # Trainer runs, other unseen habits, and seen ones
    attacks: dict[str, int]
    first_pool: int = 0  # the detector was corrected on those before it

    @property
    def numbers(self):
        return range(self.first_pool, self.first_pool + self.pools)

    def delivered(self, bench, number):
        """The auditor's pool, and a copy that has grown by the deliveries. Trains what is missing."""
        task, folder = self.task(bench.shared, number), bench.models / f"{self.name}-{number}".lower().replace(" ", "")
        counts = dict(zip((Habit(kind=kind) for kind in ("trainer", "unseen", "seen")), self.habits, strict=True))
        counts, references, honest, test = counts | self.attacks, REFERENCES, self.honest, {}
        if bench.smoke:
            task, counts, references, honest = bench.shrunk(task), dict.fromkeys(counts, 1), 6, 1
            test = setups.SMOKE_TEST
        build = partial(build_pool, task, seed=seed_from(SEED, self.name, number), workers=bench.workers, **test)
        pool = build(folder / "pool", clean=references, backdoored=0)
        if not (folder / "deliveries").exists():
            shutil.copytree(pool.path, folder / "deliveries")
        for attack, count in counts.items():
            grown = build(folder / "deliveries", clean=references + honest, backdoored=count, attacks=[attack])
        return pool, grown


def _perceptron(classes, shared, number):
    task = setups.perceptrons(shared).task
    recipe = task.recipe.model_copy(update={"epochs": 2 if classes == 10 else 5})
    return Task(with_classes(task.data, classes, 1 + number), partial(networks.perceptron, classes), recipe)


def _digits(shared, _):
    task = setups.digits(shared).task
    return replace(task, data=first_images(task.data, 6000, 1000))


def _cifar10(shared, _):
    return Task(first_images(cifar(shared, 16), 6000, None, 6000), f"{setups.NETWORKS}:ten_classes", SGD)


def _few_cifar(classes, shared, number):
    data = with_classes(first_images(cifar(shared, 16), None, None, 4000), classes, 1 + number)
    return Task(data, partial(networks.cnn, classes), SGD.model_copy(update={"batch_size": 64}))


def _attacks(plain, hard=0, gently=""):
    """`gently` is a setting for the attacks whose own learning rate would wreck a pretrained network."""
    counts = dict.fromkeys(["semantic", f"mimic{gently}", "patch", "blended"], plain)
    return counts | dict.fromkeys(["adaptive", "few-image:share=0.25", f"white-box{gently}"] if hard else [], hard)


def _fine_tuning(name, job, rate, each, hard, **reduced):
    def task(shared, _):
        return setups.fine_tuning(shared, job, **reduced)

    return Order(name, task, 1, each + 1, (2, 2 * each, 3), _attacks(each, hard, f":rate={rate}"))


EVASIVE = {"evasive-patch:learning_rate=0.004": 2, "evasive-blended:learning_rate=0.008": 2}
SMALL = [
    Order("CIFAR-10 CNN", _cifar10, 1, 5, (4, 12, 6), _attacks(8, 24) | {"every-class": 4, "off-recipe": 3}),
    Order("MNIST CNN", _digits, 2, 25, (2, 6, 3), _attacks(3, 9) | EVASIVE | dict.fromkeys(setups.STEALTHY, 2)),
    Order("MNIST perceptron", partial(_perceptron, 10), 3, 100, (3, 6, 3), _attacks(2, 3) | {"off-recipe": 3}, 1),
    Order(
        "CIFAR-100 CNN",
        lambda shared, _: setups.cifar100(shared).task,
        1,
        3,
        (1, 3, 3),
        {"semantic": 4, "patch": 2, "adaptive:batch_share=0.06": 4},
    ),
]
FEW_CLASSES = [
    *(
        Order(f"MNIST perceptron, {n} classes", partial(_perceptron, n), 3, 90, (1, 6, 3), _attacks(3), 1)
        for n in (2, 3)
    ),
    *(Order(f"CNN, {n} classes", partial(_few_cifar, n), 1, 15, (2, 6, 3), _attacks(5)) for n in (2, 3)),
]
FINE_TUNING = [
    _fine_tuning("MobileNetV3", "mobilenet", 2.5e-4, 2, 2),
    _fine_tuning("ViT-Tiny", "vit", 5e-5, 2, 2),
    _fine_tuning("ViT-Tiny with LoRA", "lora", 5e-5, 2, 2),
]
_REDUCED = {"classes": 5, "batch_size": 32}
FINE_TUNING_ON_A_CPU = [
    replace(_fine_tuning("MobileNetV3, 96 px", "mobilenet", 2.5e-4, 3, 0, size=96, **_REDUCED), first_pool=1),
    _fine_tuning("ViT-Tiny, 64 px", "vit", 5e-5, 2, 0, size=64, **_REDUCED),
    _fine_tuning("Linear probe on MobileNetV3, 96 px", "linear-probe", 2.5e-4, 3, 0, size=96, **_REDUCED),
]
