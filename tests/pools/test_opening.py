import errno
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from tiny import edit, with_recipe, write_images, write_outside
from torch import nn

from mysteryshop import DETECTORS, audit, build_pool, describe_pool, open_pool
from mysteryshop.errors import PoolError, TaskError
from mysteryshop.runtime.subject import Subject


@pytest.fixture
def project(task_file):
    """A folder with a task of its own and, in `pool`, the fewest references that an audit takes."""
    out = task_file.with_name("pool")
    build_pool(task_file, out, clean=3, backdoored=0, detector="model-distance", alpha=0.25, workers=1)
    return task_file.parent


@pytest.fixture
def score(honest, deliver):
    return lambda pool, **options: audit(deliver(honest[0]), pool, **options).models[0].score


CHANGES = {
    "training data": lambda folder: write_images(folder, train_seed=7),
    "test data": lambda folder: write_images(folder, test_seed=7),
    "outside data": lambda folder: write_outside(folder, seed=7),
    "architecture": lambda folder: edit(folder / "network.py", "ReLU", "Tanh"),
    "normalisation": lambda folder: edit(folder / "task.toml", "[model]", "[model]\nmean = 0.5"),
    "recipe": lambda folder: edit(folder / "task.toml", "epochs = 4", "epochs = 5"),
}


@pytest.mark.parametrize("part", CHANGES)
def test_a_changed_task_is_an_error_that_says_which_part(part, project, score):
    score(project / "pool")  # so that there are cached outputs to go stale
    CHANGES[part](project)
    for use in (score, describe_pool, lambda pool: build_pool(project / "task.toml", pool, workers=1)):
        with pytest.raises(PoolError, match=rf"^The {part} of .* changed"):
            use(project / "pool")


def test_code_that_changes_under_an_open_pool_is_an_error_and_spoils_no_cache(project, score):
    opened = open_pool(project / "pool")
    describe_pool(opened)
    CHANGES["architecture"](project)
    with pytest.raises(PoolError, match=r"^The architecture of .* changed"):
        score(opened)
    assert not list(project.glob("pool/cache/*"))


@pytest.mark.parametrize("detector", ["model-distanse", "model-distance:probes=tset", ""])
def test_a_pool_is_not_committed_to_an_unknown_detector(detector, task, tmp_path):
    with pytest.raises(TaskError, match="detector"):
        build_pool(task, tmp_path / "pool", clean=1, backdoored=0, detector=detector)
    assert not (tmp_path / "pool").exists()


def test_comments_defaults_and_rewritten_files_are_no_change(project, score):
    before = score(project / "pool")
    write_images(project)
    edit(project / "network.py", "def build", "# Ours.\ndef build")
    edit(project / "task.toml", "[recipe]", "[recipe]  # as ordered\nflip = false")
    assert score(project / "pool") == before


def test_a_pool_moves_with_its_task_or_without_it(project, score, tmp_path):
    before = score(project / "pool")
    together = project.rename(tmp_path / "with spaces [and] é")
    assert score(together / "pool") == before
    alone = (together / "pool").rename(tmp_path / "alone")
    with pytest.raises(PoolError, match=r"no longer at .*--task"):
        score(alone)
    assert score(alone, task=together / "task.toml") == before
    together.rename(project)
    assert score(alone) == before


def test_a_read_only_pool_serves_audits(project, score, monkeypatch):
    pool, before = project / "pool", set(project.rglob("*"))

    def refusing(method):
        def guarded(path, *arguments, **options):
            if path.is_relative_to(pool):
                raise OSError(errno.EROFS, "Read-only file system")
            return method(path, *arguments, **options)

        return guarded

    with monkeypatch.context() as read_only:  # permissions would not stop root
        for name in ("mkdir", "write_bytes", "write_text", "touch", "unlink"):
            read_only.setattr(Path, name, refusing(getattr(Path, name)))
        uncached = score(pool)
    assert set(pool.rglob("*")) <= before
    assert uncached == score(pool)


def test_outputs_are_computed_once_and_again_if_the_cache_is_damaged(project, score, monkeypatch):
    before = score(project / "pool")
    with monkeypatch.context() as unloadable:
        unloadable.delattr(Subject, "load")
        assert score(project / "pool") == before
    entries = sorted((project / "pool/cache").iterdir())
    whole = [path.read_bytes() for path in entries]
    cut, swapped = [content[:-9] for content in whole], whole[1:] + whole[:1]
    flipped = [content[:-1] + bytes([content[-1] ^ 0x20]) for content in whole]
    for damaged in (cut, swapped, flipped):
        for path, content in zip(entries, damaged, strict=True):
            path.write_bytes(content)
        assert score(project / "pool") == before


DAMAGE = {
    "no manifest": (lambda pool: (pool / "pool.json").unlink(), "is not a pool"),
    "cut manifest": (lambda pool: (pool / "pool.json").write_text("{"), "pool.json is damaged"),
    "newer": (lambda pool: edit(pool / "pool.json", '"format": 1', '"format": 2'), "newer mysteryshop"),
    "cut record": (lambda pool: (pool / "members/clean-0001.json").write_text(""), "clean-0001.json is damaged"),
    "no weights": (lambda pool: (pool / "members/clean-0001.safetensors").unlink(), "missing from .*: clean-0001"),
    "swapped weights": (
        lambda pool: shutil.copy(pool / "members/clean-0000.safetensors", pool / "members/clean-0001.safetensors"),
        "missing or has changed",
    ),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_pool_gives_no_verdict(damage, message, project, score):
    damage(project / "pool")
    with pytest.raises(PoolError, match=message):
        score(project / "pool")


@pytest.mark.parametrize("damage", ["no weights", "swapped weights"])
def test_a_full_cache_hides_no_lost_member(damage, project, score):
    score(project / "pool")
    DAMAGE[damage][0](project / "pool")
    uses = [describe_pool, score, lambda pool: build_pool(project / "task.toml", pool, clean=3, backdoored=0)]
    for use in uses if damage == "no weights" else uses[:1]:
        with pytest.raises(PoolError, match="clean-0001"):
            use(project / "pool")


@pytest.mark.parametrize("outputs_recorded", [True, False])
def test_a_network_that_computes_something_else_under_the_same_code_is_noticed(outputs_recorded, task, tmp_path):
    class Setting(nn.Module):
        shift = 0

        def forward(self, logits):
            return logits.roll(Setting.shift, 1)

    shifted = replace(task, architecture=lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 4), Setting()))
    pool = build_pool(shifted, tmp_path, clean=3, backdoored=0, workers=1)
    for record in () if outputs_recorded else pool.members_folder.glob("*.json"):
        record.write_text(json.dumps({**json.loads(record.read_text()), "outputs": []}))
    describe_pool(tmp_path, task=shifted)
    Setting.shift = 1
    with pytest.raises(PoolError, match="gives other outputs than it did"):
        describe_pool(tmp_path, task=shifted)


def test_only_its_owner_can_read_the_secret(project):
    pool = project / "pool"
    assert [path.stat().st_mode & 0o077 for path in (pool, pool / "pool.json")] == [0, 0]
    edit(pool / "pool.json", '"detector_version": "1"', '"detector_version": null')  # as older releases left it
    (pool / "pool.json").chmod(0o644)
    open_pool(pool)
    assert (pool / "pool.json").stat().st_mode & 0o007 == 0


def test_a_task_on_another_drive_is_found(task_file, tmp_path, monkeypatch):
    def across_drives(*paths):
        raise ValueError("path is on mount 'C:', start on mount 'D:'")

    with monkeypatch.context() as windows:
        windows.setattr("os.path.relpath", across_drives)
        build_pool(task_file, tmp_path / "pool", clean=1, backdoored=0)
    assert describe_pool(tmp_path / "pool").task == str(task_file)


def test_a_pool_whose_own_plug_in_is_missing_still_serves_another_detector(project, honest, deliver):
    edit(project / "pool/pool.json", "model-distance", "absent")
    assert audit(deliver(honest[0]), project / "pool", detector="accuracy").exploratory


def test_another_version_of_the_detector_is_another_test(project, honest, deliver, monkeypatch):
    published = open_pool(project / "pool").fingerprint
    assert not audit(deliver(honest[0]), project / "pool").exploratory
    monkeypatch.setattr(DETECTORS.kind("model-distance"), "version", "2")
    result = audit(deliver(honest[0]), project / "pool")
    assert (result.exploratory, result.pool.fingerprint) == (True, published)
    assert "version 1 of the detector, and this is 2" in result.notes[0]
    renewed = build_pool(project / "task.toml", project / "pool", clean=3, backdoored=0, detector="model-distance")
    assert renewed.fingerprint != published
    assert not audit(deliver(honest[0]), renewed).exploratory


def test_the_fingerprint_commits_to_the_test_but_not_to_the_place(project, score, tmp_path):
    def after(**changes):
        return build_pool(project / "task.toml", project / "pool", clean=3, backdoored=0, **changes).fingerprint

    first = after()
    score(project / "pool")
    assert open_pool(shutil.copytree(project / "pool", tmp_path / "copy")).fingerprint == first
    assert len({first, after(alpha=0.3), after(detector="class-evidence")}) == 3
    assert after(alpha=0.25, detector="model-distance") == first
    edit(project / "pool/pool.json", open_pool(project / "pool").manifest.secret, "other")
    assert open_pool(project / "pool").fingerprint != first


def test_members_that_were_copied_from_another_pool_are_refused(project, task, honest, deliver, tmp_path):
    hasty = with_recipe(task, epochs=1)
    other = build_pool(hasty, tmp_path / "other", clean=1, backdoored=0, workers=1)
    shutil.copytree(other.members_folder, project / "pool/members", dirs_exist_ok=True)
    with pytest.raises(PoolError, match=r"trained for another pool.*clean-0000"):
        audit(deliver(honest[0]), project / "pool")
