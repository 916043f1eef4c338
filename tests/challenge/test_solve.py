import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from mysteryshop import solve_challenge
from mysteryshop.detectors.triggers.scanner import Finding, Scanner
from mysteryshop.detectors.triggers.stamps import Stamps
from mysteryshop.research.challenge.evidence import fit_fusion
from mysteryshop.runtime.subject import Subject

SMALL_VIT = """\
from torch import nn


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 8, 16, 16), nn.Linear(32, 43)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)

    def forward(self, images):
        return self.head(self.block(self.patches(images).flatten(2).transpose(1, 2)).flatten(1))


def build():
    return Transformer()
"""


@pytest.fixture
def solve(made, cli, tmp_path):
    def run(track, *options, data=made.folder):
        out = ["--out", tmp_path / "submission.zip", "--cache", tmp_path / "cache", "--json"]
        return cli("challenge", "solve", track, data, *made.options, *out, *options)

    return run


@pytest.fixture
def scored(made, cli, solve, tmp_path):
    def run(track, *options, split="test"):
        solved = solve(track, *options, "--split", split)
        assert solved.code == 0, solved.err
        command = ["challenge", "score", track, tmp_path / "submission.zip", "--answers", made.answers]
        return json.loads(solved.out), json.loads(cli(*command, "--split", split, "--json").out)

    return run


def test_right_answers_score_fully_and_no_network_is_examined_twice(oracle, scored):
    for track in ("detection", "target-label", "trigger-synthesis", "final-round"):
        _, score = scored(track, "--detector=oracle", "--no-fusion")
        assert {figure["value"] for figure in score["sources"].values()} == {1}
    assert scored("target-label", "--detector=oracle", split="val")[1]["overall"]["networks"] == 2
    assert set(Counter(oracle).values()) == {1}


def test_what_workers_measure_is_not_measured_again(far_workers, solve, monkeypatch):
    loads, load = [], Subject.load
    monkeypatch.setattr(Subject, "load", lambda subject: (load(subject), loads.append(subject.digest))[0])
    assert solve("detection", "--detector=accuracy", "--unlabelled").code == 0
    assert len(loads) == len(set(loads)) == 12


def test_fusion_puts_sources_on_one_scale(oracle, scored):
    alone, score = scored("detection", "--detector=oracle", "--unlabelled")
    assert (score["overall"]["value"], score["sources"]["MNIST"]["value"]) == (0.75, 1)
    assert (alone["sources"]["MNIST"]["labelled"], len(oracle)) == (0, 12)
    fused, score = scored("detection", "--detector=oracle")
    assert score["overall"]["value"] == 1
    assert list(fused["sources"]["MNIST"]["weights"]) == ["weight-statistics", "oracle"]


def test_fusion_never_trusts_a_score_backwards():
    random, backdoored = np.random.default_rng(0), np.arange(200) % 4 == 0
    scores = random.normal(size=(200, 3)) + backdoored[:, None] * [3, -1, 0]
    fusion = fit_fusion(scores * [100, 1, 0], backdoored)
    assert fusion.weights[0] > 1 > 0.01 > fusion.weights[1] > 0
    assert abs(fusion(np.array([[150.0, 0, 0]]))[0]) < 1  # midway between the kinds, although one is rarer


@pytest.mark.parametrize(
    ("track", "detector", "labelled"),
    [
        ("detection", "mntd:epochs=1", 16),
        ("target-label", "mntd:epochs=1", 8),
        ("trigger-synthesis", "mntd:epochs=1", 8),
        ("final-round", "model-distance", 8),
    ],
)
def test_other_kinds_of_detector_answer(track, detector, labelled, scored):
    solution, score = scored(track, "--detector", detector, "--no-fusion")
    assert solution["sources"]["MNIST"]["labelled"] == labelled
    assert len(solution["predictions"]) == score["overall"]["networks"]


def test_a_spread_out_trigger_still_gets_a_box(made, tmp_path):
    class Vague(Scanner):
        name, paper = "vague", "None"
        threshold: float = 0

        def search(self, engine):
            add = torch.zeros(1, *engine.shape)
            add[..., 2:5, 3:7] = 0.2
            return Finding(1.0, Stamps(torch.tensor([0]), torch.zeros_like(add[:, :1]), add), 1.0)

    out = tmp_path / "masks.zip"
    solution = solve_challenge("trigger-synthesis", made.folder, made.tasks, out, detector=Vague(), workers=1)
    assert {one.trigger_box for one in solution.predictions} == {(2, 3, 5, 7)}


def test_labels_left_in_a_test_folder_change_nothing(made, solve, tmp_path):
    data = tmp_path / "data"
    shutil.copytree(made.folder / "detection/test", data / "detection/test")
    for path in data.rglob("info.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"label": 1, "attack_success_rate": 1.0}))
    options = ["detection", "--detector=accuracy", "--unlabelled"]
    assert json.loads(solve(*options, data=data).out) == json.loads(solve(*options).out)
    assert "--unlabelled" in solve("detection", data=data).err


@pytest.mark.parametrize("damage", ["truncated", "overflowing", "no info"])
def test_one_unreadable_network_is_an_error_that_names_it(damage, made, solve, oracle, tmp_path):
    shutil.copytree(made.folder / "detection/test", tmp_path / "data/detection/test")
    model = tmp_path / "data/detection/test/id-0011/model.pt"
    if damage == "truncated":
        model.write_bytes(model.read_bytes()[:500])
    elif damage == "overflowing":
        torch.save({name: torch.full_like(value.float(), 3e38) for name, value in torch.load(model).items()}, model)
    else:
        model.with_name("info.json").unlink()
    result = solve("detection", "--detector=oracle", "--unlabelled", data=tmp_path / "data")
    assert (result.code, oracle, (tmp_path / "submission.zip").exists()) == (2, [], False)
    assert "id-0011" in result.err


@pytest.mark.parametrize(
    ("track", "options", "message"),
    [
        ("target-label", ["--detector=accuracy"], "names no target"),
        ("trigger-synthesis", ["--detector=accuracy"], "locates no trigger"),
        ("detection", ["--detector=mntd", "--unlabelled"], "without labelled"),
        ("final-round", ["--split=val"], "no validation split"),
    ],
)
def test_solve_refuses(track, options, message, solve):
    result = solve(track, *options)
    assert result.code == 2
    assert message in result.err


def test_the_default_walk_on_a_stand_in_for_gtsrb(write_source, cli, tmp_path):
    task = write_source((3, 32, 32), classes=43, each=3, network=SMALL_VIT)
    common = [f"--source=GTSRB={task}", "--workers=1"]
    order = ["--train=0", "--val=0", "--test=1", "--attack=evasive-patch:colour=true", "--seed=0"]
    made = cli("challenge", "make", *common, "--out", tmp_path / "data", *order)
    assert "trigger_synthesis/test" in made.out
    for track, metric in (("target-label", "Accuracy"), ("trigger-synthesis", "Mean IoU")):
        out = tmp_path / f"{track}.zip"
        solved = cli("challenge", "solve", track, tmp_path / "data", *common, "--out", out)
        assert "Submission by trigger-search" in solved.out, solved.err
        score = cli("challenge", "score", track, out, "--answers", tmp_path / "data-answers.json")
        assert metric in score.out
        assert "GTSRB" in score.out
