"""The user's own script as the trainer."""

import shlex
import subprocess
import sys

import pytest
from tiny import edit, import_runs, trained

from mysteryshop import audit, build_pool, describe_pool, load_task, open_pool, write_order
from mysteryshop.data.export import write_images
from mysteryshop.data.training_set import TrainingSet
from mysteryshop.errors import PoolError, TaskError
from mysteryshop.runtime.transport import pack_task
from mysteryshop.training.command import Command

# NumPy alone, since importing torch would take most of the time.
SCRIPT = """\
import os, sys, time
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from settings import RATE

data, seed, out = Path(sys.argv[1]), int(sys.argv[2].partition("=")[2]), sys.argv[3]
files = [(file, label) for label, folder in enumerate(sorted(data.iterdir())) for file in folder.iterdir()]
x = np.stack([np.asarray(Image.open(file)).transpose(2, 0, 1).ravel() / 255 - 0.5 for file, _ in files])
y, random = np.eye(4)[[label for _, label in files]], np.random.default_rng(seed)
weight = random.normal(0, 0.05, (4, 192))
for batch in random.integers(len(x), size=(200, 20)):
    scores = np.exp(x[batch] @ weight.T)
    weight -= RATE * (scores / scores.sum(1, keepdims=True) - y[batch]).T @ x[batch] / 20
if Path("fault").exists():
    fault = Path("fault").read_text()
    Path("fault").unlink()
    exec(fault)
save_file({"1.weight": weight.astype("f")}, out)
"""
NETWORK = (
    "from torch import nn\n\ndef build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(192, 4, bias=False))\n"
)
COMMAND = "python learn.py {data} --seed={seed} {out}"


@pytest.fixture
def own(task_file):
    head = task_file.read_text().partition("[recipe]")[0]
    task_file.write_text(f'{head}mean = 0.5\n\n[trainer]\ncommand = "{COMMAND}"\n')
    for name, text in {"learn.py": SCRIPT, "settings.py": "RATE = 0.5\n", "network.py": NETWORK}.items():
        task_file.with_name(name).write_text(text)
    return task_file


def build(task, clean, **options):
    return build_pool(task, task.with_name("pool"), **{"clean": clean, "backdoored": 0, "workers": 1} | options)


def test_it_trains_the_references_and_the_backdoors_and_is_what_an_order_ships(own, tmp_path):
    pool = build(own, 3, backdoored=2, attacks=["semantic", "patch:share=0.2"], seed=0, alpha=0.15, workers=2)
    assert min(member.accuracy for member in pool.references) > 0.9
    assert [member.asr > 0.5 for member in pool.members if member.backdoored] == [True, True]

    order = write_order(own, tmp_path / "job")
    assert order.files == ["README.md", "learn.py", "requirements.txt", "settings.py"]
    (line,) = [line for line in (tmp_path / "job/README.md").read_text().splitlines() if "learn.py" in line]
    subprocess.run([sys.executable, *shlex.split(line)[1:]], cwd=tmp_path / "job", check=True)
    result = audit(tmp_path / "job/model", pool, grow=True, detector="accuracy")
    assert (result.models[0].verdict != "error", result.inputs.command) == (True, COMMAND.split())
    assert result.growth.trained >= 2


@pytest.mark.parametrize("out", ["{out}.safetensors", "{out}/weights.safetensors"])
def test_the_model_may_lie_beside_or_within_the_place_that_it_is_given(out, own):
    edit(own, "{out}", out)
    assert build(own, 1).references[0].accuracy > 0.9


FAULTS = {
    "1 / 0": r"(?s)ended with exit code 1.*ZeroDivisionError",
    "input('Log in?')": r"(?s)exit code 1.*Log in\?",
    "time.sleep(600)": "stopped after 5 seconds",
    "sys.exit()": "left no weights for the task's network",
    "weight = weight[:3]": r"left no weights.*1\.weight",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_run_that_fails_is_explained_and_loses_no_member(fault, own):
    first = build(own, 1).members
    own.with_name("fault").write_text(fault)
    edit(own, "[trainer]", "[trainer]\ntimeout = 5" if "sleep" in fault else "[trainer]")
    with pytest.raises(TaskError, match=FAULTS[fault]):
        build(own, 2)
    assert open_pool(own.with_name("pool")).members == first


def test_a_run_that_diverges_is_replaced(own):
    own.with_name("fault").write_text("weight *= np.nan")
    assert [member.diverged for member in build(own, 1).members] == [True, False]


def test_a_script_that_ignores_its_seed_is_stopped_at_its_second_run(own):
    edit(own.with_name("learn.py"), "default_rng(seed)", "default_rng(42)")
    edit(own.with_name("learn.py"), "in folder.iterdir()", "in sorted(folder.iterdir())")
    with pytest.raises(TaskError, match="ignores its seed"):
        build(own, 19)
    assert len(open_pool(own.with_name("pool")).members) == 1


def test_a_pool_notices_a_change_to_a_module_that_the_script_imports(own):
    pool = build(own, 1).path
    edit(own.with_name("settings.py"), "\n", "  # tuned\n")
    describe_pool(pool)
    edit(own.with_name("settings.py"), "0.5", "0.4")
    with pytest.raises(PoolError, match=r"^The trainer of .* changed"):
        describe_pool(pool)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("--seed={seed}", "", r"must hold \{seed\}"),
        ("[trainer]", "[recipe]\nepochs = 1\nbatch_size = 2\nlearning_rate = 1\n[trainer]", "takes the place of"),
    ],
)
def test_a_task_that_cannot_work_is_refused_when_it_is_read(old, new, message, own):
    edit(own, old, new)
    with pytest.raises(TaskError, match=message):
        load_task(own)


def test_a_program_that_is_not_there_and_an_attack_on_the_loop_are_refused(own):
    with pytest.raises(TaskError, match="changes the built-in training loop"):
        build(own, 1, backdoored=1, attacks=["mimic"])
    edit(own, "python", "no-such-program")
    with pytest.raises(TaskError, match="cannot be started"):
        build(own, 1)


def test_an_order_never_carries_the_test_images_that_the_command_names(own, tmp_path):
    edit(own, "{out}", "{out} --check images.npz")
    with pytest.raises(TaskError, match="must stay with you"):
        write_order(own, tmp_path / "job")


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("learn.py --config-path=parts", ["parts/deep/rate.yaml"]),
        ("-m parts", ["parts/__main__.py", "parts/rate.yaml"]),
        ("-m parts.fit", ["parts/fit.py", "parts/__init__.py"]),
    ],
)
def test_a_named_folder_or_package_is_part_of_the_trainer(words, names, own, tmp_path):
    edit(own, "learn.py", words)
    for name in (*names, "parts/.env", "parts/__pycache__/fit.pyc"):
        (own.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (own.parent / name).write_text("import settings\n")
    sent = {*names, "settings.py"}
    assert set(write_order(own, tmp_path / "job").files) - {"README.md", "requirements.txt", "learn.py"} == sent
    assert {f"./{name}" for name in sent} <= pack_task(load_task(own), training=True)["files"].keys()
    for name in sent:
        before = load_task(own).training()[1].digest
        (own.parent / name).write_text((own.parent / name).read_text() + "RATE = 1\n")
        assert load_task(own).training()[1].digest != before


@pytest.mark.parametrize("word", ["data", "data/test"])
def test_the_folders_of_the_tasks_data_are_never_sent(word, own, tmp_path):
    write_images(TrainingSet(load_task(own).data.test), own.parent / "data/test")
    edit(own, 'test = "images.npz"', 'test = "data/test"')
    edit(own, "{out}", f"{{out}} {word}")
    assert write_order(own, tmp_path / "job").files == ["README.md", "learn.py", "requirements.txt", "settings.py"]


@pytest.mark.parametrize(("word", "message"), [(".", "holds the whole task"), ("logs", r"loss\.txt changed while")])
def test_a_folder_that_cannot_be_pinned_down_is_refused(word, message, own):
    edit(own, "{out}", f"{{out}} --logs={word}")
    own.with_name("fault").write_text("os.mkdir('logs'); Path('logs/loss.txt').write_text('1')")
    with pytest.raises(TaskError, match=message):
        build(own, 1)
    edit(own, f"--logs={word}", "--logs={out}-logs")
    assert build_pool(own, own.with_name("new"), clean=1, backdoored=0, workers=1).references


def test_a_pool_never_mixes_trainers(task, tmp_path):
    (imported := tmp_path / "imported").mkdir()
    pool = import_runs(task, imported, {"first": trained(task)})
    with pytest.raises(PoolError, match=r"never mixes trainers.*pool import"):
        build_pool(task, pool.path, clean=2, backdoored=0)
    assert len(build_pool(task, pool.path, clean=1, backdoored=1).members) == 2

    build_pool(task, tmp_path / "pool", clean=1, backdoored=0, seed=0)
    with pytest.raises(PoolError, match=r"never mixes trainers.*pool build"):
        import_runs(task, tmp_path, {"first": trained(task)})


def test_what_a_shell_script_starts_is_part_of_the_trainer(tmp_path):
    (tmp_path / "run.sh").write_text('python "$(dirname "$0")/learn.py" --config=fast.yaml "$@" > log.txt\n')
    for name in ("learn.py", "fast.yaml", "log.txt"):
        (tmp_path / name).write_text("")
    trainer = Command(command="bash run.sh {data} {seed} {out}").in_folder(tmp_path)
    assert sorted(file.name for file in trainer.portable_files()) == ["fast.yaml", "learn.py", "run.sh"]
    before = trainer.digest
    (tmp_path / "learn.py").write_text("epochs = 2")
    assert trainer.digest != before
