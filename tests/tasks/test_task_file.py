import pytest
from tiny import TASK, edit

from mysteryshop import load_task
from mysteryshop.errors import TaskError
from mysteryshop.tasks.file import read_task_file

MOMENTUM, BUILD = "momentum = 0.9", 'architecture = "network.py:build"'
MISTAKES = {
    "misspelt key": ("epochs", "epoch", "Unknown key 'recipe.epoch'. Did you mean 'epochs'?"),
    "capitals": ("epochs", "EPOCHS", "Did you mean 'epochs'?"),
    "misspelt table": ("[recipe]", "[recipie]", "Did you mean 'recipe'?"),
    "abbreviation": ("learning_rate", "lr", "learning_rate, momentum"),
    "wrong table": (MOMENTUM, "mean = 0.5", "It belongs under [model]."),
    "inner table": (MOMENTUM, "epsilon = 0.01", "It belongs under [recipe.adversarial]."),
    "misspelt inner key": (MOMENTUM, "[recipe.adversarial]\nepsilom = 0.01", "Did you mean 'epsilon'?"),
    "missing key": ("epochs = 4", "", "'recipe.epochs' is missing."),
    "zero": ("epochs = 4", "epochs = 0", "'recipe.epochs' is 0."),
    "not a number": ("0.05", "nan", "'recipe.learning_rate' is nan."),
    "switch for a number": (MOMENTUM, "crop_padding = true", "recipe.crop_padding: give a number"),
    "unknown optimiser": (MOMENTUM, 'optimizer = "rmsprop"', "'sgd', 'adam' or 'adamw'"),
    "momentum for Adam": (MOMENTUM, MOMENTUM + '\noptimizer = "adam"', "apply to sgd only"),
    "Nesterov alone": (MOMENTUM, "nesterov = true", "needs a 'momentum'"),
    "epsilon in bytes": (MOMENTUM, "[recipe.adversarial]\nepsilon = 8", "write 0.03137"),
    "zero deviation": (BUILD, BUILD + "\nstd = 0", "'model.std.0' is 0."),
    "two means": (BUILD, BUILD + "\nmean = [0.5, 0.5]", "'model.mean' has 2 values"),
    "misspelt architecture": ("network.py:build", "resnet18", "Did you mean 'resnet-18'?"),
    "decimal comma": ("0.05", "0,05", "line 12"),
    "Windows path": ("outside.npz", r"C:\Users\outside.npz", "forward slashes"),
    "Windows path that is valid TOML": ('train = "images.npz"', r'train = "data\train"', "forward slashes"),
}


@pytest.mark.parametrize(("old", "new", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named_before_anything_is_trained(old, new, message, task_file, cli, tmp_path):
    edit(task_file, old, new)
    result = cli("pool", "build", task_file, "--out", tmp_path / "pool", "--workers", 1)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert not (tmp_path / "pool").exists()


SAVED = {
    "BOM": "\ufeff" + TASK,
    "CRLF": TASK.replace("\n", "\r\n"),
    "CR": TASK.replace("\n", "\r"),
    "no last newline": TASK.rstrip(),
    "comments and indents": TASK.replace("\n", "  # café\n\t"),
    "numbers spelt otherwise": TASK.replace("= 4\n", "= 4.0\n").replace("0.05", '"5e-2"'),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_file_means_the_same_however_it_was_saved(text, task, tmp_path):
    (tmp_path / "task.toml").write_bytes(text.encode())
    assert read_task_file(tmp_path / "task.toml") == read_task_file(task.path)


def test_an_unreadable_file_says_why(tmp_path):
    path = tmp_path / "task.toml"
    with pytest.raises(TaskError, match="Cannot read the task file"):
        load_task(path)
    path.write_text(TASK, encoding="utf-16")
    with pytest.raises(TaskError, match="Save it as UTF-8"):
        load_task(path)


def test_outputs_must_match_the_classes(task_file):
    edit(task_file.with_name("network.py"), "128, 4", "128, 10")
    with pytest.raises(TaskError, match="10 outputs, but the data has 4 classes"):
        load_task(task_file).untrained(0)


def test_a_task_for_scanning_needs_no_recipe_but_cannot_train(task_file):
    task_file.write_text(TASK.partition("[recipe]")[0])
    task = load_task(task_file)
    with pytest.raises(TaskError, match=r"no \[recipe\]"):
        task.training()
