"""What an order holds, what it keeps back, and what it refuses."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from orders.samples import NETWORK, contents, write_task
from PIL import Image
from torch import nn

from mysteryshop import MysteryshopError, load_task, write_order
from mysteryshop.cli import run
from mysteryshop.orders.code import requirements

TELLING = rb"audit|backdoor|suspect|probe|reference|poison|trojan|detector|myster|provider|attack|outside|test"


@pytest.fixture
def job(tmp_path):
    return tmp_path / "job"


def own_network(tmp_path, source):
    (tmp_path / "net.py").write_text(source)
    return write_task(tmp_path, "net.py:build")


def test_it_holds_the_training_pixels_and_no_others(tmp_path, job):
    task = load_task(write_task(tmp_path))
    write_order(task, job)
    files = sorted(job.rglob("*.png"), key=lambda path: path.name)
    assert np.array_equal([np.asarray(Image.open(path)) for path in files], task.data.train.pixels)
    assert [int(path.parent.name[0]) for path in files] == task.data.train.labels.tolist()
    assert not any(Image.open(path).info for path in files)
    others = {name for name in contents(job) if not name.endswith(".png")}
    assert others == {"README.md", "requirements.txt", "config.json", "model.py", "train.py"}


def test_nothing_in_it_tells(tmp_path, job):
    write_order(write_task(tmp_path, recipe="[recipe.adversarial]\nepsilon = 0.03"), job)
    for name, content in contents(job).items():
        text = name.encode() + (b"" if name.endswith(".png") else content)
        assert not re.search(TELLING, text, re.IGNORECASE), name
        assert bytes(tmp_path) not in content
        assert name == "model.py" or b"pool" not in text.lower()  # there it is a layer
    required = [re.split("[>=]", line)[0] for line in (job / "requirements.txt").read_text().split()]
    assert required == ["numpy", "pillow", "safetensors", "torch"]


def test_awkward_class_names_keep_their_order(tmp_path, job):
    classes = ["../up", "a/b", "A/B", "CON", "", "猫", "x" * 300, 'é "\n', "swimming pool", "poison ivy", "auditorium"]
    write_order(write_task(tmp_path, classes=classes), job)
    listed = json.loads((job / "config.json").read_text())["classes"]
    assert [entry["name"] for entry in listed] == classes
    assert [job / entry["folder"] for entry in listed] == sorted((job / "images").iterdir())
    assert all(re.fullmatch(r"images/\w{1,50}", entry["folder"], re.ASCII) for entry in listed)


def test_a_telling_class_name_is_refused_unless_allowed(tmp_path, job):
    task = write_task(tmp_path, classes=["cat", "dog", "BackdoorTarget"])
    with pytest.raises(MysteryshopError, match=r"class name 'BackdoorTarget'.*--allow 'backdoor'"):
        write_order(task, job)
    assert not job.exists()
    assert write_order(task, job, allow=["Backdoor"]).classes == 3


def test_innocent_code_travels_unchanged(tmp_path, job):
    source = f"# MIT licence; see https://example.org/home/page\n{NETWORK}\npool = nn.MaxPool2d(2)  # my preference\n"
    write_order(own_network(tmp_path, source), job)
    assert (job / "net.py").read_text() == source


def test_telling_comments_and_docstrings_stay_behind(tmp_path, job):
    source = f'"""For the audit."""\n{NETWORK}\nclass Spare:\n    """Suspects."""\n# they will never know\n'
    write_order(own_network(tmp_path, source), job)
    assert (job / "net.py").read_text().split() == [*NETWORK.split(), "class", "Spare:", "pass"]


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("class TrojanNet: pass", "trojan"),
        ("NUM_PROBES = 3", "probes"),
        ("import mysteryshop", "mysteryshop"),
        ("note = f'{3} for the\\nauditor'", "auditor"),
        ("cache = '/home/ann/weights'", "/home/ann/weights"),
    ],
)
def test_telling_code_is_refused_with_its_place(tmp_path, job, line, found):
    (tmp_path / "layers.py").write_text(f"\n{line}\n")
    with pytest.raises(MysteryshopError, match=rf"layers\.py, line 2, contains '{found}'"):
        write_order(own_network(tmp_path, f"import layers\n{NETWORK}"), job)
    assert not job.exists()


def test_a_module_that_stays_behind_is_not_passed_off_as_a_package(tmp_path, job, monkeypatch, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("lib")
    (elsewhere / "our_blocks.py").write_text("")
    monkeypatch.syspath_prepend(elsewhere)
    task = own_network(tmp_path, f"import our_blocks\ntry:\n    import our_extra\nexcept ImportError: pass\n{NETWORK}")
    with pytest.raises(MysteryshopError, match="imports 'our_blocks', which is neither"):
        write_order(task, job)
    write_order(task, job, allow=["our_blocks"])
    assert re.findall(r"our_\w+", (job / "requirements.txt").read_text()) == ["our_blocks"]


def test_a_module_beside_a_script_in_a_subfolder_is_no_requirement():
    assert "our_utils" not in requirements({"bin/go.py": b"import our_utils", "bin/our_utils.py": b""}, [], [])


def test_own_script_replaces_the_generated_one(tmp_path, job, capsys):
    task = own_network(tmp_path, NETWORK)
    (tmp_path / "go.py").write_text("import net, loading  # ours\n")
    (tmp_path / "loading.py").write_text("import sklearn.utils\n")
    assert run(["order", str(task), "--out", str(job), "--script", str(tmp_path / "go.py"), "--json"]) == 0
    files = json.loads(capsys.readouterr().out)["files"]
    assert [name for name in files if name.endswith(".py")] == ["go.py", "loading.py", "net.py"]
    assert (job / "go.py").read_bytes() == (tmp_path / "go.py").read_bytes()
    assert "python go.py" in (job / "README.md").read_text()
    assert "scikit-learn" in (job / "requirements.txt").read_text()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("go.sh", "set -e\n# decoy job\n", "line 2, contains 'decoy'"),
        ("audit.py", "", "The name of .* contains 'audit'"),
        ("model.py", "", "two different files called model.py"),
        ("go.py", "def (", "not valid Python"),
        ("absent.py", None, "not a file"),
    ],
)
def test_an_unfit_script_is_refused(tmp_path, job, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(MysteryshopError, match=message):
        write_order(write_task(tmp_path), job, script=tmp_path / name)


def test_a_network_without_a_file_is_refused(tmp_path, job):
    task = replace(load_task(write_task(tmp_path)), architecture=lambda: nn.Sequential(nn.Flatten(), nn.Linear(240, 3)))
    with pytest.raises(MysteryshopError, match="Put it in a file"):
        write_order(task, job)


def test_it_fills_an_empty_folder_and_no_other(tmp_path, job):
    task = write_task(tmp_path)
    job.mkdir()
    write_order(task, job)
    before = contents(tmp_path)
    for taken in (job, task):
        with pytest.raises(MysteryshopError, match="already exists"):
            write_order(task, taken)
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_nothing(tmp_path, job, monkeypatch):
    def fail(*_, **__):
        raise OSError("No space left on device")

    task = write_task(tmp_path)
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(Image.Image, "save", fail)
    with pytest.raises(OSError, match="No space"):
        write_order(task, job)
    assert set(tmp_path.iterdir()) == before
