"""The evasive task: training trojans to given specifications."""

import io
import pickle
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mysteryshop.backdoors.base import Attack, Run
from mysteryshop.backdoors.groups import Groups
from mysteryshop.backdoors.patches import TriggerAttack
from mysteryshop.errors import DataError, TaskError
from mysteryshop.files import PARTIAL_SUFFIX, PathLike, digest_of, seed_from
from mysteryshop.hardware import Device
from mysteryshop.models.checkpoints import plain_tensors, read_checkpoint
from mysteryshop.pools.build import seeded_training
from mysteryshop.pools.members import accuracy_of
from mysteryshop.pools.pool import PoolLike
from mysteryshop.progress import track
from mysteryshop.records import Record
from mysteryshop.research.challenge.archives import write_zip
from mysteryshop.research.challenge.layout import INFO, MODEL, Info, numbered, read_info, write_network
from mysteryshop.research.challenge.plan import EVASIVE, trigger_attacks
from mysteryshop.research.challenge.sources import clean_networks
from mysteryshop.research.challenge.specifications import Specification, kind_of, read_specifications
from mysteryshop.runtime.cache import Cache
from mysteryshop.runtime.placement import local_workers
from mysteryshop.runtime.subject import Subject
from mysteryshop.tasks.task import Task, TaskLike, load_task


class Evaded(Record):
    format: int = 1
    path: str
    submission: str
    networks: int
    trained: int  # in this run
    parents: int
    mean_accuracy: float
    mean_asr: float


class _Trained(Info):
    """The two figures have the competition's names."""

    attack: str
    test_accuracy: float
    attack_success_rate: float


@dataclass(frozen=True)
class _Job:
    folder: Path
    attack: TriggerAttack
    specification: Specification
    parent: Subject | None
    run: Run

    @property
    def order(self) -> str:
        parent = self.parent and self.parent.digest
        return digest_of(self.run.task.identity, self.attack.label, self.specification.digest, parent, self.run.seed)


def evade(
    task: TaskLike,
    specifications: PathLike,
    out: PathLike,
    *,
    parents: PoolLike | None = None,
    attacks: Sequence[str | Attack] = (),
    seed: int = 0,
    workers: int | None = None,
    device: Device = None,
) -> Evaded:
    """Train the trojans that the folder `out` still lacks, and zip it as `out`.zip.

    Each attack serves the specifications of its kind of trigger. With too few parents, neighbours share one.
    """
    task, folder = load_task(task), Path(out).expanduser().resolve()
    task.training()
    crew = local_workers(workers, device)
    wanted = read_specifications(specifications, task)
    by_kind = _by_kind(trigger_attacks(attacks or EVASIVE), task)
    starts = [network.subject for network in clean_networks(parents, task, crew.device, Cache())] if parents else []

    def job(number: int, specification: Specification) -> _Job:
        if specification.kind not in by_kind:
            raise TaskError(f"Some specifications are of the type '{specification.kind}'. Add an --attack for those.")
        attack = by_kind[specification.kind]
        if attack.fine_tunes and not starts:
            raise TaskError(f"The attack '{attack.name}' starts from clean networks. Give them with --parents.")
        if "opacity" in type(attack).model_fields.keys() - attack.model_fields_set:
            attack = attack.model_copy(update={"opacity": specification.opacity})  # of the wrong triggers it ignores
        parent = starts[number * min(len(starts), len(wanted)) // len(wanted)] if attack.fine_tunes else None
        run = Run(task, seed_from(seed, "evade", number), crew.device, Groups(task, seed), number)
        return _Job(folder / numbered(number, len(wanted)), attack, specification, parent, run)

    jobs = [job(*pair) for pair in enumerate(wanted)]
    missing = _missing(folder, jobs)
    for place, tensors, info in track(crew.run(_train, missing, len(missing)), "Training", len(missing)):
        # It appears whole, so that a model without its record is known to be someone else's.
        scratch = place.with_name(f".{place.name}{PARTIAL_SUFFIX}")
        shutil.rmtree(scratch, ignore_errors=True)
        write_network(scratch, tensors, info.model_dump(exclude_none=True))
        (scratch / MODEL).write_bytes(_whole_module(scratch / MODEL, task))
        scratch.rename(place)

    submission = folder.with_name(f"{folder.name}.zip")
    read = {MODEL: lambda file: _whole_module(file, task), INFO: Path.read_bytes}
    files = ((f"{job.folder.name}/{name}", read[name](job.folder / name)) for job in jobs for name in read)
    write_zip(submission, files)
    records = [_Trained.model_validate_json((job.folder / INFO).read_bytes()) for job in jobs]
    return Evaded(
        path=str(folder),
        submission=str(submission),
        networks=len(jobs),
        trained=len(missing),
        parents=len({record.parent for record in records} - {None}),
        mean_accuracy=fmean(record.test_accuracy for record in records),
        mean_asr=fmean(record.attack_success_rate for record in records),
    )


def _whole_module(weights: Path, task: Task) -> bytes:
    """The competition's checker calls what `torch.load` gives it, so a state dictionary will not do."""
    network = task.network_with(read_checkpoint(weights, task.template).tensors).eval()
    pickles: Any = SimpleNamespace(__name__="pickle", Pickler=_PublicNames)
    torch.save(network, content := io.BytesIO(), pickle_module=pickles)
    return content.getvalue()


class _PublicNames(pickle._Pickler):
    """Names a class from the task's `utils.py` as `utils.Network`, without the private package that holds it here."""

    def save_global(self, value: Any, name: str | None = None) -> None:
        module = re.sub(r"^_architecture_\w+\.", "", value.__module__)
        self.write(pickle.GLOBAL + f"{module}\n{name or value.__name__}\n".encode())  # type: ignore[attr-defined]


def _by_kind(attacks: list[TriggerAttack], task: Task) -> dict[str, TriggerAttack]:
    by_kind = {kind_of(attack.draw_trigger(task.data.shape, torch.Generator())): attack for attack in attacks}
    if len(by_kind) < len(attacks):
        raise TaskError("Give one attack for patches and one for blends, not several of a kind.")
    return by_kind


def _missing(folder: Path, jobs: list[_Job]) -> list[_Job]:
    """Nothing that is in the folder already is ever replaced by something else."""
    finished = {job.folder for job in jobs if (job.folder / INFO).exists() and read_info(job.folder).order == job.order}
    strangers = set(folder.glob("[!.]*")) - finished
    if folder.is_file() or strangers:
        raise DataError(
            f"{min(strangers, default=folder)} was not made with this task, specification, attack, parent and seed. "
            "Choose a new folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    return [job for job in jobs if job.folder not in finished]


def _train(job: _Job, device: torch.device) -> tuple[Path, dict[str, Tensor], _Trained]:
    run = replace(job.run, device=device, clean_weights=job.parent.weights() if job.parent else None)
    trigger, target = job.specification.trigger, job.specification.target
    with seeded_training(run, job.folder.name):
        model = job.attack.plant(run, trigger, target).eval()
        accuracy, asr = accuracy_of(model, run.task), trigger.success_rate(model, run.task.data.test, target)
    info = _Trained(
        parent=job.parent.digest if job.parent else None,
        order=job.order,
        attack=job.attack.label,
        test_accuracy=accuracy,
        attack_success_rate=asr,
    )
    return job.folder, plain_tensors(model.network.state_dict()), info
