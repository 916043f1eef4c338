"""The manual's `sh` and `python` blocks run, page by page, in a scratch folder.

A name in `stand_ins` is made when a block first reads it. What `reason_not_to_run` knows is only parsed, and so is a
block under a line `<!-- not run: REASON -->`. `pytest -rP` shows what became of each command.
"""

import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from PIL import Image
from shipping.pages import BLOCK, PAGES, ROOT, blocks, commands, parse, parse_python, reason_not_to_run

import mysteryshop
from mysteryshop.errors import TaskError
from mysteryshop.models.checkpoints import write_checkpoint

# Added to a command once it has been parsed as written. The last value of an option counts.
SMALLER = {
    "init": "--architecture network.py:build",
    "pool build": "--clean 4 --backdoored 3 --alpha 0.2 --seed 0",
    "challenge make": "--train 7 --val 0 --test 1 --seed 0",
    "challenge solve": "--detector mm-bd:steps=5",
    "challenge specify": "--count 8",
    "challenge score-evasion": "--repeats 1",
}
RUN_ELSEWHERE = {"extending.md"}  # by test_plug_ins.py
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@pytest.fixture
def stand_ins(task, pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # so that no worker process starts
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    tiny.write_task(tmp_path).unlink()  # a page may write its own

    def task_file(path):
        path.write_text(re.sub(r'"(\w+\.(npz|py))', rf'"{tmp_path.as_posix()}/\1', tiny.TASK))

    def image_folders(path):
        for number, (image, label) in enumerate(zip(*tiny.pictures(4, 50), strict=True)):
            (path / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path / str(label) / f"{number}.png")

    def model(path, seed=0):
        tensors = tiny.trained(mysteryshop.load_task("task.toml") if Path("task.toml").exists() else task, seed)
        write_checkpoint(path, tensors) if path.suffix == ".safetensors" else torch.save(tensors, path)

    def labels(path):
        for number in range(4):
            model(Path(f"listed-{number}.pt"), number)
        path.write_text("path,backdoored\n" + "".join(f"listed-{number}.pt,{number % 2}\n" for number in range(4)))

    def pool_of(clean, **options):
        return lambda path: mysteryshop.build_pool(task, path, clean=clean, **{"backdoored": 0} | options)

    def usual_pool(path):
        if Path("wanted.pkl").exists():  # the challenge's page, which scores a pool's evasive trojans
            pool_of(8, backdoored=8, attacks=["evasive-patch:opacity=0.2", "evasive-blended"], seed=3)(path)
        else:
            shutil.copytree(pool.path, path)

    return {
        **dict.fromkeys(["task.toml", "examples/challenge-mnist.toml"], task_file),
        **dict.fromkeys(["my-images/", "suspected/"], image_folders),
        **dict.fromkeys(["delivery.pt", "delivery.safetensors", "model.safetensors"], model),
        "labels.csv": labels,
        "my_training.py": lambda path: path.write_text("import torch\n"),
        "pool": usual_pool,
        "parents": pool_of(8, seed=1),
        "held-out": pool_of(8, seed=2),
    }


def supply(stand_ins, names):
    for name in names:
        if name in stand_ins and not Path(name).exists():
            Path(name).parent.mkdir(exist_ok=True)
            stand_ins[name](Path(name))


def inputs_of(words):
    after_command = words[3:] if words[1] in ("pool", "challenge") else words[2:]
    pairs = zip(["", *after_command], after_command, strict=False)
    return [word.rpartition("=")[2] for before, word in pairs if before != "--out"]


def variables(task, honest, deliver):
    """What a `python` block may take for granted."""
    images = task.data.test.floats(slice(8))
    return {
        "train_set": tiny.pictures(4, 50),
        "test_set": tiny.pictures(4, 50, seed=1),
        "make_network": lambda: task.untrained(torch.randint(2**31, ()).item()).network,
        "delivered": task.with_weights(honest[0]).network,
        "path": deliver(honest[0]),
        "inputs": images[:4],
        "clean_inputs": images[4:],
    }


def follow(text, stand_ins, cli, known):
    """What became of each command."""
    for language, code, excuse in blocks(text):
        if language == "python":
            if excuse:
                parse_python(code)
            else:
                supply(stand_ins, re.findall(r'"([^"\n]*)"', code))
                exec(code, known)
            yield f"{excuse or 'ran'}: Python"
            continue
        for words in commands(code):
            line, reason = " ".join(words), excuse or reason_not_to_run(words)
            parse(words)
            if not reason:
                assert words[0] == "mysteryshop", f"Put <!-- not run: REASON --> above the block with: {line}"
                supply(stand_ins, inputs_of(words))
                smaller = SMALLER.get(words[1]) or SMALLER.get(" ".join(words[1:3]), "")
                result = cli(*words[1:], *smaller.split())
                assert result.code != 2, f"{line}\n{result.err}{result.out}"
            yield f"{reason or 'ran'}: {line}"


@each_page
def test_the_commands_work(page, stand_ins, cli, task, honest, deliver):
    if page.name not in RUN_ELSEWHERE:
        torch.manual_seed(0)
        print(*follow(page.read_text(encoding="utf-8"), stand_ins, cli, variables(task, honest, deliver)), sep="\n")


@pytest.mark.parametrize(
    ("block", "failure", "told"),
    [
        ("sh\nmysteryshop audit MODEL... --pool POOL [--alhpa 0.1]", Exception, "--alhpa"),
        ("sh\nmysteryshop scan MODEL --task TASK --detector abs:stpes=1", TaskError, "stpes"),
        ("sh\nfor a in patch pacth; do mysteryshop pool build TASK --out POOL --attack $a; done", TaskError, "pacth"),
        ("sh\nmysteryshop pool show absent", AssertionError, "is not a pool"),
        ("sh\npython benchmarks/run.py speed --fast", AssertionError, None),
        ("sh\npip install '.[rays]'", AssertionError, None),
        ("sh\nunknown-program", AssertionError, "not run"),
        ("python\nfrom mysteryshop import absent", ImportError, "absent"),
    ],
)
def test_a_wrong_block_fails(block, failure, told, stand_ins, cli):
    with pytest.raises(failure, match=told):
        list(follow(f"```{block}\n```", stand_ins, cli, {}))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_named_scripts_exist(page):
    text = page.read_text(encoding="utf-8")
    broken = [name for name in re.findall(r"\b(?:benchmarks|tests)/[\w/]+\.py", text) if not (ROOT / name).exists()]
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", text)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_repeats_only_counts_that_the_page_of_figures_has():
    readme, figures = ((ROOT / name).read_text(encoding="utf-8") for name in ("README.md", "docs/figures.md"))
    counts = re.findall(r"\d+/\d+ \(.*?\)", readme)
    assert counts
    assert [count for count in counts if f" {count}" not in figures] == []
