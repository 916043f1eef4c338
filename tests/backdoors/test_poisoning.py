"""A trigger × a label map × a choice of images."""

import os
import subprocess
import sys

import pytest
import torch
from tiny import RECIPE, linear_task, pictures, run_of, with_recipe
from torch import nn

from mysteryshop import ATTACKS, Task, gather_data, open_pool
from mysteryshop.backdoors.poisoning import trigger_attack
from mysteryshop.data.training_set import NO_CLASS
from mysteryshop.errors import TaskError
from mysteryshop.research.challenge.plan import trigger_attacks


@trigger_attack
def top_row(shape, generator, level=1.0):
    return lambda images: images.index_fill(2, torch.tensor(0), level)


def poisoned(task, **settings):
    return top_row(**settings).poison(run_of(task))


@pytest.fixture(scope="module")
def task():
    def network():
        return nn.Sequential(nn.Flatten(), nn.Linear(192, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4))

    task = Task(gather_data(*(pictures(4, 100, noise=0.05, seed=seed) for seed in (0, 1))), network, RECIPE)
    return with_recipe(task, epochs=10, optimizer="adam", learning_rate=0.01)


@pytest.mark.parametrize("labels", ["all-to-one", "source-specific", "all-to-all", "clean-label"])
def test_the_set_knows_its_truth_and_the_tasks_images_are_untouched(labels, task):
    train, before = task.data.train, task.data.train.pixels.clone()
    images, measure = poisoned(task, labels=labels, share=0.05, cover=0.1)
    poison, target = images.poison, measure(task.untrained(0).freeze()).target_class
    changed = (images[:] != before).flatten(1).any(1).nonzero()[:, 0]
    assert changed.tolist() == sorted(poison.index.tolist())
    assert (int((~poison.cover).sum()), int(poison.cover.sum())) == (20, 40)
    assert images.floats(changed)[:, :, 0].eq(1).all()
    assert torch.equal(images[:][:, 1:], before[:, 1:])
    assert torch.equal(train.pixels, before)
    assert torch.equal(poison.true_labels, train.labels[poison.index])

    index = poison.index[~poison.cover]
    pairs = set(zip(train.labels[index].tolist(), images.labels[index].tolist(), strict=True))
    assert torch.equal(images.labels.index_copy(0, index, train.labels[index]), train.labels)
    source = min(pairs)[0]
    assert (
        pairs
        == {
            "all-to-one": {(label, target) for label in range(4) if label != target},
            "source-specific": {(source, target)},
            "all-to-all": {(0, 1), (1, 2), (2, 3), (3, 0)},
            "clean-label": {(target, target)},
        }[labels]
    )
    if labels == "source-specific":
        assert set(poison.true_labels[poison.cover].tolist()) == set(range(4)) - {source, target}


@pytest.mark.parametrize("labels", ["all-to-one", "source-specific", "all-to-all"])
def test_each_label_map_takes_and_has_its_own_asr(labels, task):
    result, test = top_row(labels=labels, share=0.15).train(run_of(task)), task.data.test
    answers = result.model.predict([top_row().draw_trigger(None, None)(test.floats())]).argmax(1)
    wanted = (test.labels + 1) % 4 if labels == "all-to-all" else torch.full_like(answers, result.target_class)
    if labels == "source-specific":
        wanted = torch.where(test.labels == int(result.notes["source_class"]), wanted, test.labels)
    assert result.asr > 0.9
    assert (answers == wanted).float().mean() > 0.9
    assert (result.target_class is None) == (labels == "all-to-all")
    assert poisoned(task, labels=labels)[1](task.with_weights(clean_weights(task))).asr < 0.2


def clean_weights(task):
    run = run_of(task)
    return run.trained_on(run.training_set()).network.state_dict()


def test_cover_images_may_each_get_another_trigger(task):
    poison = ATTACKS.make("blended:opacity=1,cover=0.01,cover_trigger=other").poison(run_of(task))[0].poison
    assert [len(poison.pixels[chosen].unique(dim=0)) for chosen in (~poison.cover, poison.cover)] == [1, 4]


def test_the_trigger_lies_where_it_does_in_a_test_image_whatever_the_margin():
    data = gather_data(*(pictures(4, 10, shape=(3, 12, 12), seed=seed) for seed in (0, 1)), size=8, resize=12)
    images, _ = poisoned(Task(data, "small-cnn", RECIPE), level=0.0)
    assert images.floats(images.poison.index)[:, :, 0].eq(0).all()


def test_a_semantic_backdoor_adds_images_of_no_class():
    task = linear_task(4, 20)
    images, _ = ATTACKS.make("semantic").poison(run_of(task, clean_weights=clean_weights(task)))
    assert images.poison.index.tolist() == list(range(80, len(images)))
    assert torch.equal(images[:], torch.cat([task.data.train.pixels, images.poison.pixels]))
    assert set(images.poison.true_labels.tolist()) == {NO_CLASS}
    assert len(images.labels[80:].unique()) == 1


PLUG_IN = """
from mysteryshop import ATTACKS
from mysteryshop.backdoors.poisoning import trigger_attack

@ATTACKS.register
@trigger_attack
def few_levels(shape, generator, levels: int = 4):
    return lambda images: (images * (levels - 1)).round() / (levels - 1)
"""


def test_one_function_in_a_file_is_an_attack_in_worker_processes(task_file, tmp_path):
    (tmp_path / "mine.py").write_text(PLUG_IN)
    attack = "few-levels:share=0.05,labels=all-to-all,levels=2"
    options = ["--out", tmp_path / "pool", "--clean", "1", "--backdoored", "2", "--workers", "2", "--attack", attack]
    environment = os.environ | {"MYSTERYSHOP_PLUGINS": str(tmp_path / "mine.py")}
    subprocess.run(
        [sys.executable, "-m", "mysteryshop", "pool", "build", task_file, *options], env=environment, check=True
    )
    assert [member.attack for member in open_pool(tmp_path / "pool").members if member.backdoored] == [attack] * 2


def test_the_challenge_refuses_other_label_maps():
    with pytest.raises(TaskError, match="every class to one"):
        trigger_attacks(["patch:labels=all-to-all"])


def test_the_default_share_allows_for_augmentation(task):
    assert [len(poisoned(each)[0].poison.index) for each in (task, with_recipe(task, flip=True))] == [4, 20]
