"""Local workers, their devices, and how their measurements come home."""

import os
import pickle
import shutil
import time
from collections import deque
from types import SimpleNamespace

import cloudpickle
import pytest
import torch
from tiny import CPU, digests

from mysteryshop import DETECTORS, build_pool, evaluate, open_pool, scan
from mysteryshop.detectors.base import Evidence
from mysteryshop.detectors.standalone import Standalone
from mysteryshop.errors import ModelError
from mysteryshop.runtime import workers
from mysteryshop.runtime.cache import Cache
from mysteryshop.runtime.measure import measure
from mysteryshop.runtime.placement import local_workers
from mysteryshop.runtime.subject import Subject
from mysteryshop.runtime.workers import Elsewhere, Processes, free_slot

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class Pickling(Elsewhere):
    sent = 0

    def run(self, work, jobs, total):
        for job in reversed(list(jobs)):
            self.sent += 1
            yield pickle.loads(pickle.dumps(work(pickle.loads(cloudpickle.dumps(job)), self.device)))


def test_a_job_goes_to_the_device_with_the_least_to_do():
    devices = [torch.device("cuda", index % 2) for index in range(4)]
    assert [free_slot(devices, busy) for busy in ([], [0], [1], [2], [1, 3], [0, 1], [0, 1, 2])] == [
        0,
        1,
        0,
        1,
        0,
        2,
        3,
    ]


def test_no_job_waits_for_a_busy_device_while_another_idles(monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "worker_devices", lambda _: [torch.device("cpu", 0), torch.device("cpu", 1)])

    def work(job, device):
        (tmp_path / str(job)).touch()
        deadline = time.monotonic() + 180
        while job == 0 and not (tmp_path / "5").exists():  # the first job outlasts all the others
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return job, (device.index, os.getpid())

    placed = dict(Processes(CPU, 2).run(work, range(6), 6))
    assert [placed[job][0] for job in range(6)] == [0, 1, 1, 1, 1, 1]
    assert len({pid for _, pid in placed.values()} - {os.getpid()}) == 2


@pytest.mark.parametrize(
    ("asked", "seconds", "kept"),
    [(None, [0.1] * 9, 9), (None, [9] + [0.1] * 8, 9), (None, [9] * 9, 2), (None, [99], 1), (2, [0.1] * 9, 0)],
)
def test_by_default_processes_start_only_when_they_pay(asked, seconds, kept, monkeypatch):
    done = []
    monkeypatch.setattr(workers, "time", SimpleNamespace(perf_counter=lambda: sum(done)))
    monkeypatch.setattr("mysteryshop.runtime.placement.default_workers", lambda _: 2)
    for job in local_workers(asked, CPU).driver_share(deque(seconds)):
        done.append(job)
    assert len(done) == kept


@pytest.mark.parametrize("on_disk", [True, False])
def test_measurements_come_home_and_are_not_sent_for_again(on_disk, pool, tmp_path, monkeypatch):
    def models():
        cache = Cache(tmp_path if on_disk else None)
        return [(one.name, pool.example(one, CPU, cache).subject) for one in pool.members[:3]]

    detector, far, first = DETECTORS.make("class-evidence"), Pickling(CPU), models()
    measure(first, detector.measurements(pool.context()), far, "")
    monkeypatch.setattr(Subject, "load", lambda subject: pytest.fail("It was measured again."))
    again = models() if on_disk else first
    measure(again, detector.measurements(pool.context()), far, "")
    detector.assess(subjects := [subject for _, subject in again], subjects, pool.context())
    assert far.sent == 3


def test_a_fault_on_a_worker_names_the_model(pool, task, honest):
    broken = {name: tensor * torch.nan if tensor.is_floating_point() else tensor for name, tensor in honest[0].items()}
    models = [("odd.pt", Subject("odd", lambda: broken, task, CPU))]
    with pytest.raises(ModelError, match=r"^odd\.pt: "):
        measure(models, DETECTORS.make("accuracy").measurements(pool.context()), Pickling(CPU), "")


def test_two_workers_scan_and_evaluate_as_one_does(task, pool, honest, deliver, tmp_path):
    class Peak(Standalone):
        name, paper, needs = "peak", "None", ("outputs",)
        threshold: float = 1e9

        def examine(self, model, context):
            return Evidence(float(model.predict(context.task.data.test.batches()).max()))

    models = [deliver(honest[0]), tmp_path / "absent.pt", deliver(honest[1])]
    alone, spread = (scan(models, task, Peak(), workers=count, device="cpu") for count in (1, 2))
    assert [model.verdict == "error" for model in spread.models] == [False, True, False]
    assert spread == alone

    shutil.copytree(pool.path, tmp_path / "copy", ignore=shutil.ignore_patterns("cache"))
    spread = evaluate(open_pool(tmp_path / "copy", task), "accuracy", workers=2, device="cpu")
    assert spread.detectors[0].models == evaluate(pool, "accuracy", workers=1, device="cpu").detectors[0].models


def test_each_detector_records_its_protocol(task, tmp_path):
    pool = build_pool(task, tmp_path, clean=7, backdoored=7, attacks=["patch"], seed=0, workers=1, device="cpu")
    result = evaluate(pool, ["accuracy", "weight-statistics"], workers=1)
    assert [row.protocol for row in result.detectors] == ["leave-one-out", "cross-fitted"]
    assert result.protocol == "leave-one-out"


def test_the_list_of_detectors_explains_settings_and_names_the_scanners(cli):
    out = cli("detectors").out
    assert out.split("\nmm-bd\n")[1].split("Serves in: ")[1].startswith("audit, evaluate, scan\n")
    assert out.split("\naccuracy\n")[1].split("Serves in: ")[1].startswith("audit, evaluate\n")
    assert "    subtract: the weights of the task's `start_from`" in out


@needs_two_gpus
def test_each_gpu_is_a_worker():
    def work(_, device):
        return torch.zeros(1, device="cuda").device == device and device.index

    count = torch.cuda.device_count()
    assert sorted(local_workers(None, torch.device("cuda")).run(work, range(count), count)) == list(range(count))


@needs_two_gpus
def test_a_pool_is_built_on_several_gpus(task, tmp_path):
    built = build_pool(task, tmp_path, clean=4, backdoored=2, seed=0, device="cuda")
    assert len(set(digests(built).values())) == 6
    assert min(member.accuracy for member in built.references) > 0.5
