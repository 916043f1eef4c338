import json
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch

from mysteryshop import open_pool
from mysteryshop.models.architectures import build_network
from mysteryshop.models.checkpoints import weights_digest
from mysteryshop.pools.members import read_members
from mysteryshop.research.challenge.score import read_answers
from mysteryshop.research.challenge.specifications import read_specification
from mysteryshop.tasks.file import read_task_file


def test_the_layout_is_the_competitions(made):
    counts = {
        "detection/train/clean": 16,
        "detection/train/trojan": 16,
        "detection/val": 4,
        "detection/test": 12,
        "detection/final_round_test": 4,
    }
    for track in ("target_label_prediction", "trigger_synthesis"):
        counts |= {f"{track}/train": 16, f"{track}/val": 2, f"{track}/test": 6}
    assert (
        Counter(path.parents[1].relative_to(made.folder).as_posix() for path in made.folder.rglob("*.json")) == counts
    )
    for place, answers in made.truth.items():
        for answer in answers:
            folder = made.folder / place / answer.name
            extra = {"attack_specification.pt"} if place.endswith("/train") else set()
            assert {path.name for path in folder.iterdir()} == {"model.pt", "info.json"} | extra
            assert weights_digest(torch.load(folder / "model.pt")) == answer.digest
    assert {answer.source for answer in made.truth["detection/final_round_test"]} == {"MNIST"}


def test_an_unlabelled_folder_tells_nothing(made):
    answers = made.truth["detection/test"]
    orders = ([answer.backdoored for answer in answers if answer.source == source] for source in made.tasks)
    assert any(labels not in (sorted(labels), sorted(labels, reverse=True)) for labels in orders)
    sizes = defaultdict(set)
    for answer in answers:
        folder = made.folder / "detection/test" / answer.name
        assert json.loads((folder / "info.json").read_text()) == {"dataset": answer.source}
        assert torch.load(folder / "model.pt")["1.num_batches_tracked"] == 0
        sizes[answer.source].add((folder / "model.pt").stat().st_size)
    assert [len(seen) for seen in sizes.values()] == [1, 1]


def test_families_stay_in_one_split_and_parents_stay_out(made):
    splits = defaultdict(set)
    for place, answers in made.truth.items():
        for answer in answers:
            splits[answer.parent or answer.digest].add(place.split("/")[1].removeprefix("final_round_"))
    assert all(len(seen) == 1 for seen in splits.values())
    parents = {one.digest for pool in made.pools.values() for one in read_members(open_pool(pool).parents_folder)}
    everyone = [answer for answers in made.truth.values() for answer in answers]
    assert {answer.parent for answer in everyone if answer.backdoored} == parents
    assert not parents & {answer.digest for answer in everyone}
    assert Counter(answer.attack for answer in made.truth["detection/train/trojan"]) == {
        "evasive-patch": 8,
        "evasive-blended": 8,
    }


def test_a_specification_is_what_was_planted(made):
    for answer in made.truth["trigger_synthesis/train"]:
        task = made.tasks[answer.source]
        folder = made.folder / "trigger_synthesis/train" / answer.name
        planted = read_specification(folder / "attack_specification.pt", task)
        assert (planted.target, planted.trigger.box) == (answer.target_class, answer.trigger_box)
        model = task.with_weights(torch.load(folder / "model.pt"))
        assert planted.trigger.success_rate(model, task.data.test, planted.target) == answer.asr
        assert bool((planted.trigger.pattern != planted.trigger.pattern[0]).any()) == (answer.source == "CIFAR-10")


def test_a_pool_is_laid_out_as_it_is_and_a_layout_resumes(made, cli, tmp_path):
    command = ["challenge", "make", f"--source=mnist={made.pools['MNIST']}", "--out", tmp_path / "data", "--json"]
    command += ["--train=2", "--val=0"]
    before = open_pool(made.pools["MNIST"]).fingerprint
    assert json.loads(cli(*command, "--test=2").out)["answers"] == str(tmp_path / "data-answers.json")
    assert open_pool(made.pools["MNIST"]).fingerprint == before

    first, second = sorted((tmp_path / "data/detection/test").iterdir())[:2]
    lost, written = (first / "model.pt").read_bytes(), (second / "model.pt").stat().st_mtime_ns
    shutil.rmtree(first)
    assert cli(*command, "--test=2").code == 0
    assert ((first / "model.pt").read_bytes(), (second / "model.pt").stat().st_mtime_ns) == (lost, written)

    answers = read_answers(tmp_path / "data-answers.json")
    assert "other options" in cli(*command, "--test=3").err
    assert read_answers(tmp_path / "data-answers.json") == answers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--test=50"], "Lower the counts"),
        (["--answers={out}/answers.json"], "Keep it outside"),
        (["--final=1"], "--final-attack"),
        (["--attack=semantic"], "plants no trigger"),
        (["--track=detect"], "Did you mean 'detection'"),
        (["--source=SVHN=task.toml"], "Unknown source"),
        (["--train=-1"], "negative"),
    ],
)
def test_make_refuses(options, message, made, cli, tmp_path):
    out = tmp_path / "data"
    command = ["challenge", "make", f"--source=MNIST={made.pools['MNIST']}", "--out", out, "--train=1", "--val=1"]
    result = cli(*command, "--test=1", *(option.format(out=out) for option in options))
    assert (result.code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.err


def test_make_leaves_a_strange_folder_alone(made, cli, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "already exists" in cli("challenge", "make", *made.options, "--out", tmp_path).err


@pytest.mark.parametrize(
    ("name", "shape", "classes", "weights"),
    [
        ("mnist", (1, 28, 28), 10, 227_338),
        ("cifar10", (3, 32, 32), 10, 2_243_546),
        ("cifar100", (3, 32, 32), 100, 2_255_156),
        ("gtsrb", (3, 32, 32), 43, 3_556_395),
    ],
)
def test_an_example_names_the_competitions_network(name, shape, classes, weights):
    path = Path(__file__).parents[2] / "examples" / f"challenge-{name}.toml"
    network = build_network(read_task_file(path).model.architecture, shape, classes, path.parent)
    assert sum(parameter.numel() for parameter in network.parameters()) == weights
