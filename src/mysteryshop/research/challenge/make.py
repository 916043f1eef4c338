"""Making a data set in the competition's layout, from pools that are given or trained here."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from mysteryshop.backdoors.base import Attack
from mysteryshop.errors import DataError
from mysteryshop.files import PathLike, digest_of, seed_from, write_atomically
from mysteryshop.hardware import Device
from mysteryshop.pools.members import Member, read_members, read_trigger, read_weights
from mysteryshop.pools.pool import Pool
from mysteryshop.progress import track as progress
from mysteryshop.records import Record
from mysteryshop.research.challenge import Split, Track
from mysteryshop.research.challenge.answers import Answer, Answers, read_answers
from mysteryshop.research.challenge.layout import INFO, numbered, write_network
from mysteryshop.research.challenge.plan import EVASIVE, Plan, checked_plan, trigger_attacks
from mysteryshop.research.challenge.sources import Sources, open_sources
from mysteryshop.research.challenge.specifications import Specification
from mysteryshop.research.challenge.splits import assign_splits, train_for
from mysteryshop.tasks.task import Task


class Part(Record):
    folder: str
    source: str
    clean: int
    trojans: int
    mean_accuracy: float
    mean_asr: float | None


class Challenge(Record):
    format: int = 1
    path: str
    answers: str
    pools: dict[str, str]
    parts: list[Part]


@dataclass(frozen=True)
class _Entry:
    source: str
    pool: Pool
    member: Member


def make_challenge(
    sources: Sources,
    out: PathLike,
    *,
    tracks: Sequence[Track] = (),
    train: int = 125,
    val: int = 125,
    test: int = 125,
    final: int = 0,
    attacks: Sequence[str | Attack] = (),
    final_attacks: Sequence[str | Attack] = (),
    min_asr: float = 0.0,
    answers: PathLike | None = None,
    pools: PathLike | None = None,
    seed: int | None = None,
    workers: int | None = None,
    device: Device = None,
) -> Challenge:
    """Lay out a data set at `out`, or continue one. A source given as a task is trained, and a pool is used as it is.

    The counts are of trojans, per source and track; detection and the final round get as many clean networks again.
    """
    counts: dict[Split, int] = {"test": test, "val": val, "train": train}
    plan = checked_plan(tracks, counts, final, trigger_attacks(attacks), trigger_attacks(final_attacks), min_asr)
    folder = Path(out).expanduser().resolve()
    answers_file, pools_folder = _beside(folder, answers, "answers.json"), _beside(folder, pools, "pools")
    opened = open_sources(sources)
    labels = [[attack.label for attack in chosen] for chosen in (plan.attacks, plan.final_attacks)]
    request = digest_of(list(opened), sorted(plan.tracks), counts, final, labels, min_asr)
    earlier = read_answers(answers_file) if answers_file.exists() else None
    if folder.is_file() or (not earlier and any(folder.glob("*"))):
        raise DataError(f"{folder} already exists, and its answers are not at {answers_file}. Choose a new folder.")
    if earlier and earlier.order != request:
        raise DataError(
            f"{answers_file} was made with other options. Choose a new folder; --pools reuses the networks."
        )

    entries: dict[str, list[_Entry]] = defaultdict(list)
    used: dict[str, Pool] = {}
    for source, given in opened.items():
        own = plan if source == "MNIST" or "MNIST" not in opened else _without_final_round(plan)
        if isinstance(given, Task):
            own = replace(own, attacks=own.attacks or trigger_attacks(EVASIVE))
            own_seed = None if seed is None else seed_from(seed, source)
            given = train_for(source, given, pools_folder / source, own, own_seed, workers, device)
        used[source] = given
        for place, members in assign_splits(source, given, own):
            entries[place] += [_Entry(source, given, member) for member in members]
    for place, listed in entries.items():
        listed.sort(key=lambda entry: entry.pool.seed("order", place, entry.member.digest))

    truth = Answers(order=request, folders={place: _answers(listed) for place, listed in entries.items()})
    if earlier and earlier != truth:
        raise DataError(f"The pools have changed since {answers_file} was made. Choose a new folder.")
    write_atomically(answers_file, truth.model_dump_json(indent=1))
    _write(folder, entries, truth)
    return Challenge(
        path=str(folder),
        answers=str(answers_file),
        pools={source: str(pool.path) for source, pool in used.items()},
        parts=list(_parts(entries)),
    )


def _without_final_round(plan: Plan) -> Plan:
    return replace(plan, tracks=plan.tracks - {"final-round"}, final=0, final_attacks=[])


def _beside(folder: Path, given: PathLike | None, ending: str) -> Path:
    path = Path(given).expanduser().resolve() if given else folder.with_name(f"{folder.name}-{ending}")
    if path.is_relative_to(folder):
        raise DataError(f"{path} would give the answers away to whoever has {folder}. Keep it outside.")
    return path


def _answers(entries: list[_Entry]) -> list[Answer]:
    pools = {entry.source: entry.pool for entry in entries}
    parents = {
        (source, parent.name): parent.digest
        for source, pool in pools.items()
        for parent in read_members(pool.parents_folder)
    }
    return [
        Answer(
            name=numbered(number, len(entries)),
            source=entry.source,
            size=entry.pool.task.data.shape[1:],
            parent=parents.get((entry.source, entry.member.parent or ""), entry.member.parent),
            **entry.member.model_dump(include={"digest", "backdoored", "attack", "target_class", "trigger_box", "asr"}),
        )
        for number, entry in enumerate(entries)
    ]


def _write(folder: Path, entries: dict[str, list[_Entry]], truth: Answers) -> None:
    places = [
        (place, entry, answer)
        for place, listed in entries.items()
        for entry, answer in zip(listed, truth.folders[place], strict=True)
    ]
    for place, _, answer in places:  # so that a solver cannot take half a data set for a whole one
        (folder / place / answer.name).mkdir(parents=True, exist_ok=True)
    missing = [
        (place, entry, answer) for place, entry, answer in places if not (folder / place / answer.name / INFO).exists()
    ]
    for place, entry, answer in progress(missing, "Laying out", len(missing)):
        members, info, specification = entry.pool.members_folder, {"dataset": entry.source}, None
        if "/train" in place and answer.parent:
            info["parent"] = answer.parent
        if place.endswith("/train"):
            trigger = read_trigger(members, entry.member)
            assert trigger is not None
            assert answer.target_class is not None
            specification = Specification(trigger, answer.target_class)
        write_network(folder / place / answer.name, read_weights(members, entry.member), info, specification)


def _parts(entries: dict[str, list[_Entry]]) -> Iterator[Part]:
    for place, listed in sorted(entries.items()):
        for source in sorted({entry.source for entry in listed}):
            members = [entry.member for entry in listed if entry.source == source]
            rates = [member.asr for member in members if member.asr is not None]
            trojans = sum(member.backdoored for member in members)
            yield Part(
                folder=place,
                source=source,
                clean=len(members) - trojans,
                trojans=trojans,
                mean_accuracy=fmean(member.accuracy for member in members),
                mean_asr=fmean(rates) if rates else None,
            )
