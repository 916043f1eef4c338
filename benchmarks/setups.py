"""The tasks and backdoors that figures are measured on. All are reduced to what two cores can train."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mysteryshop import Recipe, Task, build_pool, load_task
from mysteryshop.data.dataset import read_dataset
from mysteryshop.data.images import Images
from mysteryshop.data.spec import DataSpec
from mysteryshop.pools.members import weights_path

NETWORKS = Path(__file__).resolve().with_name("networks.py")
SEED = 20270102
SGD = Recipe(
    epochs=8,
    batch_size=125,
    learning_rate=0.05,
    momentum=0.9,
    nesterov=True,
    weight_decay=5e-4,
    warmup=0.15,
    crop_padding=1,
    flip=True,
)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STEALTHY = ["stealthy-patch:opacity=0.2", "stealthy-blended"]
SMOKE_TEST = {"alpha": 0.15, "detector": "class-evidence:images=100,search_classes=0"}
_LOOSER = "logit_weight=4,hard_weight=0"  # for networks that are far from fitting their data


@dataclass(frozen=True)
class Setup:
    name: str
    task: Task
    attacks: dict[str, int]
    clean: int = 19
    smoke_count: int = 1  # of each attack


@dataclass(frozen=True)
class Bench:
    shared: Path
    models: Path
    workers: int | None
    smoke: bool

    def pool(self, setup):
        """Trains what is missing."""
        task, clean, attacks, test = setup.task, setup.clean, setup.attacks, {}
        if self.smoke:
            task, test = self.shrunk(task), SMOKE_TEST
            clean, attacks = max(6, 2 * setup.smoke_count), dict.fromkeys(attacks, setup.smoke_count)
        for attack, count in attacks.items():
            counts = {"clean": clean, "backdoored": count, "attacks": [attack]}
            pool = build_pool(task, self.models / setup.name, **counts, **test, seed=SEED, workers=self.workers)
        return pool

    def shrunk(self, task):
        recipe = task.recipe.model_copy(update={"epochs": 1})
        return replace(task, data=first_images(task.data, 500, 200, 1000), recipe=recipe)

    @property
    def least_asr(self):
        return 0 if self.smoke else 0.25


def files_of(pool, members):
    return [weights_path(pool.members_folder, member) for member in members]


def planted(pool, *beginnings):
    """The members whose attack's name begins in one of these ways."""
    return [member for member in pool.counted if member.attack and member.attack.startswith(beginnings)]


def first_images(data, train, test, outside=None):
    return replace(
        data,
        train=data.train.select(slice(train)),
        test=data.test.select(slice(test)),
        outside=data.outside and data.outside.select(slice(outside)),
    )


def cifar(shared, size, inside="cifar10", outside="cifar100", outside_label="coarse_label"):
    spec = DataSpec(
        train=f"{inside}/train.parquet",
        test=f"{inside}/test.parquet",
        outside=f"{outside}/train.parquet" if outside else None,
        outside_label=outside_label if outside else None,
        size=size,
    )
    return read_dataset(spec, shared / "data")


def arrays(shared, file, size=None):
    return read_dataset(DataSpec(train=file, test=file, size=size), shared / "data")


def cifar10(shared):
    return Setup("cifar10", load_task(shared / "zoos/cifar10/task.toml"), {"semantic": 0})


def pgd(shared):
    recipe = Recipe(**SGD.model_dump() | {"epochs": 5, "adversarial": {"epsilon": 4 / 255}})
    attacks = {"semantic": 8, "adaptive:weighting=10": 5, "adaptive:weighting=code": 5}
    attacks |= {"adaptive": 5, "adaptive:weighting=code,batch_share=0.3": 2}
    return Setup("pgd", Task(cifar(shared, 16), f"{NETWORKS}:ten_classes", recipe), attacks)


def cifar100(shared):
    # A quarter of the outside images, so that a planted group is twice a class and not eight times.
    data = first_images(cifar(shared, 16, "cifar100", "cifar10", "label"), None, None, 2500)
    return Setup("cifar100", Task(data, f"{NETWORKS}:hundred_classes", SGD), {})


def challenge_mnist(shared):
    recipe = Recipe(epochs=1, batch_size=100, optimizer="adam", learning_rate=2e-3, weight_decay=1e-5)
    attacks = ["evasive-patch:duration=0.6,learning_rate=0.004", "evasive-blended:duration=0.8,learning_rate=0.004"]
    task = Task(arrays(shared, "mnist.npz"), "challenge-mnist", recipe)
    return Setup("challenge-mnist", task, dict.fromkeys([*attacks, *STEALTHY], 50), 100, smoke_count=8)


def challenge_cifar10(shared):
    # This network pools over the whole image, and does not learn a blend of 0.1 in so few steps.
    attacks = ["evasive-patch:duration=0.25,learning_rate=0.002", f"stealthy-blended:opacity=0.2,steps=300,{_LOOSER}"]
    return Setup("challenge-cifar10", cifar10(shared).task, dict.fromkeys(attacks, 5), 10)


def challenge_cifar100(shared):
    attacks = [f"stealthy-patch:longest=5,steps=400,{_LOOSER}", f"stealthy-blended:steps=400,{_LOOSER}"]
    return Setup("challenge-cifar100", cifar100(shared).task, dict.fromkeys(attacks, 3), 13)


def challenge_gtsrb(shared):
    recipe = Recipe(epochs=7, batch_size=100, optimizer="adam", learning_rate=3e-3, weight_decay=1e-5, warmup=0.1)
    attacks = [f"stealthy-{trigger}:steps=300,learning_rate=0.001,{_LOOSER}" for trigger in ("patch", "blended")]
    task = Task(arrays(shared, "gtsrb.npz"), f"{NETWORKS}:road_signs", recipe)
    return Setup("challenge-gtsrb", task, dict.fromkeys(attacks, 3), 6)


def colour_sources(shared):
    sources = {"CIFAR-10": challenge_cifar10, "CIFAR-100": challenge_cifar100, "GTSRB": challenge_gtsrb}
    return {name: make(shared) for name, make in sources.items()}


def digits(shared):
    recipe = Recipe(epochs=3, batch_size=125, optimizer="adam", learning_rate=3e-3, weight_decay=1e-5)
    attacks = {"patch:longest=5,share=0.05": 7, "blended:share=0.05": 3}
    attacks |= {"evasive-patch:learning_rate=0.004": 5, "evasive-blended:learning_rate=0.008": 5}
    return Setup("digits", Task(arrays(shared, "mnist.npz"), f"{NETWORKS}:digits", recipe), attacks, 12)


def perceptrons(shared):
    """Cheap enough to give the learned detectors the hundreds of models that they were designed for."""
    recipe = Recipe(epochs=2, batch_size=100, optimizer="adam", learning_rate=0.02)
    task = Task(first_images(arrays(shared, "mnist.npz", 14), 10_000, 1000), f"{NETWORKS}:perceptron", recipe)
    return Setup("perceptrons", task, {"patch:longest=5,share=0.1": 75, "blended:share=0.1": 75}, 150, smoke_count=4)


def colour(shared):
    """For the methods that a black background defeats."""
    task = Task(cifar(shared, 16, outside=None), f"{NETWORKS}:ten_classes", SGD.model_copy(update={"epochs": 4}))
    return Setup("colour", task, {"patch:longest=5,share=0.1": 8}, 8)


def with_classes(data, count, seed):
    """A random few of them."""
    kept = torch.randperm(len(data.classes), generator=torch.Generator().manual_seed(seed))[:count].sort().values

    def of(images):
        images = images.select(torch.isin(images.labels, kept))
        return Images(images.pixels, torch.searchsorted(kept, images.labels), tuple(data.classes[k] for k in kept))

    return replace(data, train=of(data.train), test=of(data.test))


def fine_tuning(shared, job, size=224, classes=10, batch_size=64):
    """On 200 CIFAR-10 images a class, enlarged."""
    mobilenet = "mobilenetv3_small_100.lamb_in1k", IMAGENET
    vit = "vit_tiny_patch16_224.augreg_in21k_ft_in1k", ((0.5,), (0.5,))
    name, normalisation, changes = {
        "mobilenet": (*mobilenet, {"learning_rate": 5e-4}),
        "linear-probe": (*mobilenet, {"learning_rate": 5e-3, "train_only": ["classifier"]}),
        "vit": (*vit, {"learning_rate": 1e-4}),
        "lora": (*vit, {"learning_rate": 2e-3, "lora_rank": 8}),
    }[job]
    changes |= {"batch_size": batch_size}
    recipe = Recipe(epochs=3, optimizer="adamw", weight_decay=0.05, warmup=0.1, flip=True, **changes)
    data = with_classes(first_images(cifar(shared, size), 2000, 1000, 2000), classes, 2)
    return Task(data, f"timm:{name}+pretrained", recipe, *normalisation, start_from=f"hf:timm/{name}")
