"""The examples of docs/extending.md as they stand and as 0.2.0 had them, and plug-ins that are broken."""

import json
import os
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from mysteryshop import ATTACKS, DETECTORS, list_detectors, registry
from mysteryshop.errors import TaskError
from mysteryshop.runtime import processes

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
(DETECTOR, LAYERS, TRIGGER, TRAINER), (EXPORT, COMMANDS), (PYPROJECT,) = (
    re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL) for language in ("python", "sh", "toml")
)
METHODS, ATTACK = DETECTOR + TRIGGER, re.search(r"--attack (\S+)", COMMANDS)[1]
RELEASED = (Path(__file__).parent / "shipping" / "released" / "my_methods.py").read_text()
UNDECORATED = re.sub(r"@\w+\.register\n", "", METHODS)


@pytest.fixture(autouse=True)
def _forget_plug_ins(monkeypatch):
    for known in (ATTACKS, DETECTORS):
        monkeypatch.setattr(known, "_methods", dict(known._methods))
    monkeypatch.setattr(registry, "_files_run", {})
    yield
    sys.modules.pop("my_methods", None)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as an installer does."""

    def lay_out(source, pyproject=PYPROJECT):
        info = tmp_path / "site" / "my_methods-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-methods\nVersion: 1.0\n")
        lines = []
        for group, points in tomllib.loads(pyproject)["project"]["entry-points"].items():
            lines += [f"[{group}]", *(f"{name} = {value}" for name, value in points.items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
        (info.parent / "my_methods.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)

    return lay_out


@pytest.mark.parametrize(
    ("way", "source", "attack"),
    [("package", METHODS, ATTACK), ("file", METHODS, ATTACK), ("file", RELEASED, "every-batch:images=8")],
    ids=["package", "file", "0.2.0"],
)
def test_the_commands_use_both_methods_with_two_workers(way, source, attack, task_file, install, cli, monkeypatch):
    monkeypatch.chdir(task_file.parent)
    if way == "package":
        install(source)
        processes.stop()  # workers keep the import path that they started with
    else:
        Path("my_methods.py").write_text(source)
        monkeypatch.setenv(*shlex.split(EXPORT)[1].split("="))

    lines = COMMANDS.replace(ATTACK, attack).splitlines()
    listing, built, evaluated = (cli(*shlex.split(line)[1:]) for line in lines)

    assert (listing.code, built.code, evaluated.code) == (0, 0, 0), built.err + evaluated.err
    assert all(words in listing.out for words in ("heavy-class", "heaviest row", "power=2.0"))
    (figures,) = json.loads(evaluated.out)["detectors"]
    assert figures["label"] == "heavy-class:power=1.0"
    planted = [model for model in figures["models"] if model["attack"] == attack]
    assert len(planted) == 4
    assert max(model["asr"] for model in planted) > 0.5


def test_an_entry_point_needs_no_decorator(install):
    install(UNDECORATED)
    assert (DETECTORS.make("heavy-class:power=3").power, ATTACKS.make("stripe").level) == (3, 1)
    assert DETECTORS.names()[-1] == "heavy-class"


def test_the_trainer_example_trains_a_pool(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # so that no worker process starts
    example = {"data": task.data, "make_network": lambda: task.untrained(torch.randint(2**31, ()).item()).network}
    example["__name__"] = "__main__"  # as in a script
    exec(TRAINER, example)
    members = example["pool"].counted
    assert (len(members), sum(member.backdoored for member in members)) == (6, 1)
    assert min(member.accuracy for member in members) > 2 / len(task.classes)


def test_the_layers_example_silences_a_channel(task, honest):
    example = {}
    exec(LAYERS, example)
    model, images = task.with_weights(honest[0]), task.data.test.floats(slice(4))
    found = example["logits_without_first_channel"](model, images)
    assert not found.allclose(model(images))
    model.head.weight[:, :16] = 0
    assert found.allclose(model(images), atol=1e-5)


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("import absent_library", "No module named 'absent_library'"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("", "has no attribute 'HeavyClass'"),
        (UNDECORATED + "HeavyClass = stripe", "not a subclass of Detector"),
        (UNDECORATED.replace('paper = "None"', ""), "must set: paper"),
        (UNDECORATED.replace("def examine", "def exam"), "must define: examine"),
        (UNDECORATED.replace('"heavy-class"', '"heavy"'), "that of the entry point"),
    ],
    ids=["import", "syntax", "exit", "absent", "kind", "paper", "abstract", "name"],
)
def test_a_broken_entry_point_fails_only_when_chosen(source, told, install, cli, task_file):
    built_in = DETECTORS.names()
    install(source)
    listing = list_detectors()
    assert [entry.name for entry in listing.detectors] == built_in
    (fault,) = listing.faults
    assert "'heavy-class' (my_methods:HeavyClass)" in fault
    assert told in fault
    chosen = cli("scan", "model.pt", "--task", task_file, "--detector", "heavy-class")
    assert (chosen.code, chosen.err.strip()) == (2, f"Error: {fault}")


def test_a_plug_in_cannot_take_a_built_in_name(install):
    install(UNDECORATED.replace("heavy-class", "soda"), PYPROJECT.replace("heavy-class", "soda"))
    assert DETECTORS.kind("soda").__name__ == "Soda"
    assert "Another detector has that name" in DETECTORS.faults()[0]


def test_a_broken_file_is_named_and_spares_the_others(tmp_path, monkeypatch, cli):
    (tmp_path / "good.py").write_text(METHODS.replace("Field(2.0, ", "Field("))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYSTERYSHOP_PLUGINS", os.pathsep.join(["absent.py", "good.py"]))
    with pytest.raises(TaskError, match=r"Unknown detector 'mine'.*\n.*absent\.py cannot be used"):
        DETECTORS.make("mine")
    listing = json.loads(cli("detectors", "--json").out)
    assert len(listing["faults"]) == 1
    assert listing["detectors"][-1]["explanations"]["power"] == "required; of the norm"
