import errno
import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import BrokenExecutor
from pathlib import Path

import pytest
import torch
from tiny import ARCHITECTURE, digests, edit, weights_of, with_recipe
from watching import running, wait_until

from mysteryshop import audit, build_pool, open_pool
from mysteryshop.errors import PoolError, TaskError
from mysteryshop.pools.pool import writing_to

# Each worker prints, and stalls in its second training run for as long as the file `stall` exists.
STALLING = """
import os, pathlib, time

trained = []


def stall(network, inputs):
    if network.training and network not in trained:
        trained.append(network)
        print("training", flush=True)
        folder = pathlib.Path(__file__).parent
        while len(trained) > 1 and (folder / "stall").exists():
            (folder / f"{os.getpid()}.pid").touch()
            time.sleep(0.1)


def stalling():
    network = build()
    network.register_forward_pre_hook(stall)
    return network
"""


def build(task, out, clean=2, backdoored=0, **options):
    return build_pool(task, out, clean=clean, backdoored=backdoored, **{"seed": 0, "workers": 1, **options})


def written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("members/[!.]*")}


@pytest.mark.skipif(sys.platform != "linux", reason="watches the workers through /proc")
def test_a_killed_build_leaves_no_worker_and_resumes_to_the_same_members(task_file, pool):
    folder, out = task_file.parent, task_file.with_name("pool")
    (folder / "network.py").write_text(ARCHITECTURE + STALLING)
    edit(task_file, ":build", ":stalling")
    (folder / "stall").touch()
    options = ["--out", out, "--clean", "6", "--backdoored", "1", "--seed", "0", "--workers", "2", "--device", "cpu"]
    command = [sys.executable, "-m", "mysteryshop", "pool", "build", task_file, *options, "--json"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as driver:
        try:
            wait_until(lambda: driver.poll() or (len(list(folder.glob("*.pid"))), len(written(out))) == (2, 4))
            assert driver.poll() is None
        finally:
            driver.kill()
        wait_until(lambda: not any(running(path.stem) for path in folder.glob("*.pid")))
        assert driver.stdout.read() == b""

    (folder / "stall").unlink()
    finished = written(out)
    resumed = build(task_file, out, clean=6, backdoored=1, device="cpu")
    assert len(resumed.members) == 7
    assert finished.items() <= written(out).items()
    assert digests(resumed).items() <= digests(pool).items()


@pytest.mark.parametrize("writes", range(5))
def test_a_full_disk_loses_no_finished_member(writes, task, tmp_path, monkeypatch, cli):
    room, write = iter(range(writes)), Path.write_bytes

    def write_until_full(path, content):
        if next(room, None) is None:
            write(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    command = ["pool", "build", task.path, "--out", tmp_path, "--clean", 2, "--backdoored", 0, "--workers", 1]
    with monkeypatch.context() as full:
        full.setattr(Path, "write_bytes", write_until_full)
        result = cli(*command)
    assert (result.code, "No space left" in result.err) == (2, True)
    finished = digests(open_pool(tmp_path)) if writes else {}
    assert len(finished) == (writes >= 3)  # the manifest, then each member's weights and record

    assert cli(*command).code == 0
    pool = open_pool(tmp_path)
    assert finished.items() <= digests(pool).items()
    assert len([weights_of(pool, member) for member in pool.members]) == 2
    assert not list(tmp_path.rglob("*.partial"))


def test_a_worker_that_dies_is_explained(task, tmp_path, monkeypatch):
    def die(*_):
        raise BrokenExecutor

    monkeypatch.setattr("mysteryshop.runtime.processes.submit", die)
    with pytest.raises(PoolError, match="fewer workers"):
        build(task, tmp_path, workers=2)


def test_a_second_build_is_refused_until_the_first_ends(task, tmp_path):
    with writing_to(tmp_path, task, seed=0, detector=None, alpha=None), pytest.raises(PoolError, match="Another build"):
        build(task, tmp_path)
    assert len(build(task, tmp_path).members) == 2


def test_a_pool_grows_as_if_built_at_once_and_never_shrinks(task, pool, tmp_path):
    small = build(task, tmp_path, 2, 1, device="cpu").fingerprint
    before = written(tmp_path)
    grown = build(task, tmp_path, 3, 2, seed=None, device="cpu")
    assert Counter(member.attack for member in grown.members) == {None: 3, "semantic": 2}
    assert before.items() <= written(tmp_path).items()
    assert digests(grown).items() <= digests(pool).items()
    assert small != grown.fingerprint == build(task, tmp_path, 1, 0).fingerprint


def test_without_a_seed_nobody_can_rebuild_the_pool(task, tmp_path):
    first, second = (build(task, tmp_path / name, clean=1, seed=None).members[0] for name in "ab")
    assert first.seed != second.seed
    assert first.digest != second.digest
    with pytest.raises(PoolError, match="another seed"):
        build(task, tmp_path / "a", seed=1)


def test_building_leaves_the_callers_random_state_alone(task, tmp_path):
    before = torch.get_rng_state()
    with torch.no_grad():
        build(task, tmp_path, 1, 1)
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu", torch.bfloat16), torch.inference_mode])
def test_the_callers_arithmetic_does_not_reach_the_references(mode, task_file, tmp_path):
    with mode():
        inside = build(task_file, tmp_path / "inside", clean=1)
    assert digests(inside) == digests(build(task_file, tmp_path / "outside", clean=1))


def test_a_folder_of_other_files_is_not_written_to(task, tmp_path):
    (tmp_path / "thesis.json").write_text(json.dumps("mine"))
    with pytest.raises(PoolError, match="is not a pool"):
        build(task, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.json"]


@pytest.mark.parametrize(
    "options",
    [
        {"clean": 0},
        {"backdoored": -1},
        {"workers": 0},
        {"alpha": 5},
        {"backdoored": 1, "attacks": ["semantic", "mimic"]},
    ],
    ids=str,
)
def test_impossible_counts_are_refused(options, task, tmp_path):
    with pytest.raises(PoolError):
        build(task, tmp_path / "pool", **options)
    assert not (tmp_path / "pool").exists()


def test_a_diverging_recipe_gives_advice_and_no_reference(task, tmp_path):
    with pytest.raises(TaskError, match=r"diverged.*lower learning rate"):
        build(with_recipe(task, learning_rate=1e30), tmp_path)
    assert (open_pool(tmp_path).counted, len(open_pool(tmp_path).members)) == ([], 3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_pool_built_on_a_gpu_scores_alike_on_both_devices(task, honest, deliver, tmp_path):
    attacks, out = ["semantic", "adaptive", "white-box"], tmp_path / "pool"
    pool = build(with_recipe(task, crop_padding=1), out, 4, 3, attacks=attacks, alpha=0.2, device="cuda")
    on_gpu = audit(deliver(honest[0]), pool, detector="model-distance", device="cuda").models[0]
    (out / "cache").rename(tmp_path / "cache")
    on_cpu = audit(deliver(honest[0]), pool, detector="model-distance", device="cpu").models[0]
    assert all(member.accuracy > 0.5 for member in pool.references)
    assert on_gpu.score == pytest.approx(on_cpu.score, rel=0.02)
