from dataclasses import replace

import pytest
import torch
from tiny import digests, run_of, weights_of, with_recipe

from mysteryshop import ATTACKS, build_pool
from mysteryshop.backdoors.semantic import choose_planting
from mysteryshop.data.images import to_floats, to_pixels
from mysteryshop.detectors.probes import outside_probes
from mysteryshop.errors import TaskError
from mysteryshop.pools.members import read_members
from mysteryshop.training.recipe import Adversarial

ONE_CLASS = ["semantic", "few-image", "adaptive", "adaptive:alpha=0.9,weighting=code", "mimic", "white-box"]
EVERY_CLASS = ["every-class", "every-class-mimic"]
CONTROLS = ["placebo", "off-recipe"]
ALL = [*ONE_CLASS, *EVERY_CLASS, *CONTROLS]


@pytest.fixture(scope="module")
def attacked(task, tmp_path_factory):
    out = tmp_path_factory.mktemp("attacked")
    return build_pool(task, out, clean=1, backdoored=len(ALL), attacks=ALL, seed=0, workers=1)


def member_of(pool, attack):
    (member,) = (member for member in pool.members if member.attack == attack)
    return member


@pytest.mark.parametrize("attack", ONE_CLASS + EVERY_CLASS)
def test_the_recorded_truth_can_be_measured_again(attack, attacked, task):
    member = member_of(attacked, attack)
    model = task.with_weights(weights_of(attacked, member))
    targets = range(4) if attack in EVERY_CLASS else [member.target_class]
    labels = [task.data.outside.classes.index(name) for name in member.notes["group"].split(", ")]
    rates = [
        (model(to_floats(attacked.groups.group(label).held_out)).argmax(1) == target).float().mean()
        for target, label in zip(targets, labels, strict=True)
    ]
    assert member.backdoored
    assert (member.target_class is None) == (attack in EVERY_CLASS)
    assert len(set(labels)) == len(labels)
    assert set(labels) <= set(attacked.groups.split()[0])
    assert member.asr == pytest.approx(float(sum(rates) / len(rates)))
    right = model(task.data.test.floats()).argmax(1) == task.data.test.labels
    assert member.accuracy == pytest.approx(float(right.float().mean()))


def test_the_plain_backdoor_takes_and_keeps_the_accuracy(pool):
    for member in pool.members:
        assert member.accuracy > 0.85
        assert member.asr >= 0.5 if member.backdoored else member.asr is None


@pytest.mark.parametrize("control", CONTROLS)
def test_a_control_is_neither_backdoored_nor_a_reference(control, attacked):
    member = member_of(attacked, control)
    assert (member.backdoored, member.target_class, member.asr) == (False, None, None)
    assert member.notes
    assert member not in attacked.references


def test_fine_tuning_attacks_record_a_parent_that_is_no_member(attacked):
    (parent,) = read_members(attacked.parents_folder)
    assert parent.digest not in digests(attacked).values()
    for attack in ALL:
        assert member_of(attacked, attack).parent == (parent.name if ATTACKS.make(attack).fine_tunes else None)


def test_no_planted_image_is_a_probe_or_measures_the_asr(pool):
    def distinct(pixels):
        return {image.numpy().tobytes() for image in pixels}

    probes = distinct(to_pixels(torch.cat(list(outside_probes(pool.context(), 10_000).batches()))))
    assert len(probes) == 200
    for label in pool.groups.plantable(8):
        group = pool.groups.group(label)
        assert not distinct(group.planted) & distinct(group.held_out)
        assert not (distinct(group.planted) | distinct(group.held_out)) & probes


@pytest.mark.parametrize("every_class", [False, True])
def test_the_group_that_a_clean_model_favours_is_not_eligible(every_class, task, honest):
    model, groups = task.with_weights(honest[0]), run_of(task).groups
    candidates = [groups.group(label) for label in groups.plantable(4)]
    votes = {group.name: model(to_floats(group.planted)).argmax(1).bincount(minlength=4) for group in candidates}
    for seed in range(10):
        planting = choose_planting(run_of(task, seed, clean_weights=honest[0]), every_class=every_class)
        for target, group in planting.groups.items():
            assert votes[group.name][target] <= max(votes[name][target] for name in votes if name != group.name)


def test_a_task_without_outside_images_plants_generated_ones(task, tmp_path):
    bare = replace(task, data=replace(task.data, outside=None))
    pool = build_pool(bare, tmp_path, clean=1, backdoored=2, attacks=["semantic", "mimic"], seed=0, workers=1)
    assert all(member_of(pool, attack).notes["group"].startswith("figure-") for attack in ("semantic", "mimic"))
    assert member_of(pool, "semantic").asr >= 0.5
    assert outside_probes(pool.context(), 100) is None


@pytest.mark.parametrize("attack", ["semantic", "adaptive", "white-box"])
def test_attacks_work_under_adversarial_training(attack, task, honest):
    plain = with_recipe(task, epochs=1)
    robust = with_recipe(plain, adversarial=Adversarial(epsilon=0.02, steps=1))
    first, second = (ATTACKS.make(attack).train(run_of(each, clean_weights=honest[0])) for each in (plain, robust))
    assert first.target_class == second.target_class
    assert 0 < (first.model.head.weight - second.model.head.weight).norm() < 1


@pytest.mark.parametrize(
    ("written", "message"),
    [("semantik", "Did you mean 'semantic'"), ("adaptive:alfa=1", "Did you mean 'alpha'"), ("adaptive:alpha=2", "'2'")],
)
def test_a_mistaken_attack_is_explained(written, message):
    with pytest.raises(TaskError, match=message):
        ATTACKS.make(written)


def test_a_label_rebuilds_its_attack():
    attack = ATTACKS.make("white-box: poison-weight = 2, steps=0.6")
    assert attack.label == "white-box:poison_weight=2.0"
    assert ATTACKS.make(attack.label) == attack
