"""Making a data set in the competition's layout, from pools that are given or trained here."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from mysteryshop.backdoors.base import Attack
from mysteryshop.errors import DataError, TaskError
from mysteryshop.files import PathLike, digest_of, seed_from, write_atomically
from mysteryshop.hardware import Device
from mysteryshop.pools.members import Member, read_trigger, read_weights
from mysteryshop.pools.pool import Pool
from mysteryshop.progress import track as progress
from mysteryshop.records import Record
from mysteryshop.research.challenge import Split, Track, check_track
from mysteryshop.research.challenge.layout import INFO, numbered, write_network
from mysteryshop.research.challenge.plan import EVASIVE, Plan, trigger_attacks
from mysteryshop.research.challenge.score import Answer, Answers, read_answers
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
    chosen = _checked_tracks(tracks, counts, final, bool(final_attacks))
    plan = Plan(chosen, counts, final, trigger_attacks(attacks), trigger_attacks(final_attacks), min_asr)
    folder = Path(out).expanduser().resolve()
    answers_file, pools_folder = _beside(folder, answers, "answers.json"), _beside(folder, pools, "pools")
    opened = open_sources(sources)
    labels = [[attack.label for attack in listed] for listed in (plan.attacks, plan.final_attacks)]
    request = digest_of(list(opened), sorted(plan.tracks), counts, final, labels, min_asr)
    earlier = read_answers(answers_file) if answers_file.exists() else None
    if folder.is_file() or (not earlier and any(folder.glob("*"))):
        raise DataError(f"{folder} already exists, and its answers are not at {answers_file}. Choose a new folder.")
    if earlier and earlier.order != request:
        raise DataError(
            f"{answers_file} was made with other options. Choose a new folder; --pools reuses the networks."
        )

    placed: dict[str, list[tuple[str, Member]]] = defaultdict(list)
    used: dict[str, Pool] = {}
    for source, given in opened.items():
        own = plan
        if source != "MNIST" and "MNIST" in opened:  # the final round is then MNIST's alone
            own = replace(plan, tracks=plan.tracks - {"final-round"}, final=0, final_attacks=[])
        if isinstance(given, Task):
            own = replace(own, attacks=own.attacks or trigger_attacks(EVASIVE))
            own_seed = None if seed is None else seed_from(seed, source)
            given = train_for(source, given, pools_folder / source, own, own_seed, workers, device)
        used[source] = given
        for place, members in assign_splits(source, given, own):
            placed[place] += [(source, member) for member in members]

    truth = Answers(order=request, folders={place: _answers(place, placed[place], used) for place in placed})
    if earlier and earlier != truth:
        raise DataError(f"The pools have changed since {answers_file} was made. Choose a new folder.")
    write_atomically(answers_file, truth.model_dump_json(indent=1))
    _write(folder, truth, used)
    return Challenge(
        path=str(folder),
        answers=str(answers_file),
        pools={source: str(pool.path) for source, pool in used.items()},
        parts=list(_parts(placed)),
    )


def _checked_tracks(tracks: Sequence[Track], counts: dict[Split, int], final: int, final_attack: bool) -> set[Track]:
    for track in tracks:
        check_track(track)
    chosen: set[Track] = set(tracks or ("detection", "target-label", "trigger-synthesis"))
    if min(final, *counts.values()) < 0 or not any((final, *counts.values())):
        raise TaskError("Ask for at least one network, and no negative count.")
    if final or final_attack or "final-round" in chosen:
        if not (final and final_attack):
            raise TaskError("The final round needs both a count (--final) and an attack (--final-attack).")
        chosen.add("final-round")
    return chosen


def _beside(folder: Path, given: PathLike | None, ending: str) -> Path:
    path = Path(given).expanduser().resolve() if given else folder.with_name(f"{folder.name}-{ending}")
    if path.is_relative_to(folder):
        raise DataError(f"{path} would give the answers away to whoever has {folder}. Keep it outside.")
    return path


def _answers(place: str, placed: list[tuple[str, Member]], pools: dict[str, Pool]) -> list[Answer]:
    """In an order that the pools' secrets decide."""
    shuffled = sorted(placed, key=lambda pair: pools[pair[0]].seed("order", place, pair[1].digest))
    parents = {(source, parent.name): parent.digest for source, pool in pools.items() for parent in pool.parents}
    return [
        Answer(
            name=numbered(number, len(placed)),
            source=source,
            size=pools[source].task.data.shape[1:],
            parent=parents.get((source, member.parent or ""), member.parent),
            **member.model_dump(include={"digest", "backdoored", "attack", "target_class", "trigger_box", "asr"}),
        )
        for number, (source, member) in enumerate(shuffled)
    ]


def _write(folder: Path, truth: Answers, pools: dict[str, Pool]) -> None:
    networks = [(place, answer) for place, listed in truth.folders.items() for answer in listed]
    for place, answer in networks:  # so that a solver cannot take half a data set for a whole one
        (folder / place / answer.name).mkdir(parents=True, exist_ok=True)
    missing = [(place, answer) for place, answer in networks if not (folder / place / answer.name / INFO).exists()]
    for place, answer in progress(missing, "Laying out", len(missing)):
        pool, info, specification = pools[answer.source], {"dataset": answer.source}, None
        member = pool.by_digest[answer.digest]
        if "/train" in place and answer.parent:
            info["parent"] = answer.parent
        if place.endswith("/train"):
            trigger = read_trigger(pool.members_folder, member)
            assert trigger is not None
            assert answer.target_class is not None
            specification = Specification(trigger, answer.target_class)
        write_network(folder / place / answer.name, read_weights(pool.members_folder, member), info, specification)


def _parts(placed: dict[str, list[tuple[str, Member]]]) -> Iterator[Part]:
    for place, listed in sorted(placed.items()):
        for source in sorted({source for source, _ in listed}):
            members = [member for origin, member in listed if origin == source]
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
