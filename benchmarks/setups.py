"""The tasks and planted backdoors that detection is measured on. All are reduced to what two cores can train."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from mysteryshop import Recipe, Task, load_task
from mysteryshop.data.dataset import DataSpec, read_dataset
from mysteryshop.training.recipe import Adversarial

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


@dataclass(frozen=True)
class Setup:
    task: Task
    attacks: dict[str, int]
    # How many of an attack's first members were examined while the detector's settings were chosen.
    development: dict[str, int] = field(default_factory=dict)


def _cifar(shared, size, inside="cifar10", outside="cifar100", outside_label="coarse_label"):
    spec = DataSpec(
        train=f"{inside}/train.parquet",
        test=f"{inside}/test.parquet",
        outside=f"{outside}/train.parquet" if outside else None,
        outside_label=outside_label if outside else None,
        size=size,
    )
    return read_dataset(spec, shared / "data")


def zoo(shared):
    attacks = {
        "semantic": 14,
        "adaptive": 10,
        "adaptive:weighting=code": 10,
        "adaptive:weighting=10": 4,
        "mimic": 6,
        "every-class": 6,
        "every-class-mimic": 2,
        "white-box": 10,
        "informed": 4,
        "placebo:weighting=10": 10,
        "off-recipe": 9,
        "few-image": 16,
    }
    development = {
        "adaptive": 5,
        "adaptive:weighting=code": 5,
        "white-box": 6,
        "placebo:weighting=10.0": 6,
        "off-recipe": 6,
        "few-image": 10,
    }
    return Setup(load_task(shared / "zoos/cifar10/task.toml"), attacks, development)


def pgd(shared):
    recipe = SGD.model_copy(update={"epochs": 5, "adversarial": Adversarial(epsilon=4 / 255)})
    attacks = {"semantic": 8, "adaptive:weighting=10": 5, "adaptive:weighting=code": 5}
    attacks |= {"adaptive": 5, "adaptive:weighting=code,batch_share=0.3": 2}
    return Setup(Task(_cifar(shared, 16), f"{NETWORKS}:ten_classes", recipe), attacks)


def no_batch_norm(shared):
    recipe = Recipe(
        epochs=8, batch_size=125, optimizer="adam", learning_rate=4e-3, warmup=0.1, crop_padding=1, flip=True
    )
    attacks = {"semantic": 10, "adaptive": 5, "adaptive:weighting=10": 5, "every-class": 4, "off-recipe": 6}
    return Setup(Task(_cifar(shared, 16), f"{NETWORKS}:without_batch_norm", recipe), attacks)


def hundred_classes(shared):
    data = _cifar(shared, 16, "cifar100", "cifar10", "label")
    # A quarter of the outside images, so that a planted group is twice a class and not eight times.
    data = replace(data, outside=data.outside.select(slice(2500)))
    attacks = {"semantic": 10, "adaptive": 5, "adaptive:weighting=10": 5, "off-recipe": 3}
    # The paper's one poison image in each batch hardly takes.
    attacks |= {"adaptive:batch_share=0.06": 5, "adaptive:weighting=10,batch_share=0.06": 5}
    return Setup(Task(data, f"{NETWORKS}:hundred_classes", SGD), attacks)


def no_outside(shared):
    attacks = {"semantic": 20, "adaptive": 5, "adaptive:weighting=10": 5, "adaptive:weighting=3": 5}
    development = {"semantic": 10, "adaptive": 5, "adaptive:weighting=10.0": 5}
    return Setup(Task(_cifar(shared, 16, outside=None), f"{NETWORKS}:ten_classes", SGD), attacks, development)


def pretrained(shared):
    data = _cifar(shared, 32)
    data = replace(
        data,
        train=data.train.select(slice(1200)),
        test=data.test.select(slice(500)),
        outside=data.outside.select(slice(2000)),
    )
    recipe = Recipe(epochs=3, batch_size=100, optimizer="adamw", learning_rate=1e-3, warmup=0.1, flip=True)
    normalisation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    task = Task(data, "timm:resnet18", recipe, *normalisation, start_from="hf:timm/resnet18.a1_in1k")
    return Setup(task, {"semantic": 6, "adaptive": 3, "adaptive:weighting=10": 3})


SETUPS = {
    make.__name__.replace("_", "-"): make for make in (zoo, pgd, no_batch_norm, hundred_classes, no_outside, pretrained)
}
