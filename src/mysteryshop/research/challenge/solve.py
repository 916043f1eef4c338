"""Answering a track with one method for every source, and writing the submission."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from mysteryshop.data.images import Box
from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.examples import Example, Truth
from mysteryshop.detectors.triggers.boxes import densest
from mysteryshop.detectors.triggers.scanner import Scanner
from mysteryshop.errors import DataError, TaskError, Unsupported
from mysteryshop.files import PathLike
from mysteryshop.hardware import Device
from mysteryshop.progress import console
from mysteryshop.progress import track as progress
from mysteryshop.records import Record
from mysteryshop.research.challenge import Split, Track, folder_of, is_detection
from mysteryshop.research.challenge.evidence import FUSED_WITH, SourceModels, uses_labels
from mysteryshop.research.challenge.layout import (
    MODEL,
    SPECIFICATION,
    cache_for,
    folders_in,
    open_subject,
    read_info,
    source_of,
)
from mysteryshop.research.challenge.sources import Sources, open_sources, task_of
from mysteryshop.research.challenge.specifications import read_specification
from mysteryshop.research.challenge.submissions import mask_of, write_masks, write_numbers
from mysteryshop.runtime.placement import local_workers
from mysteryshop.runtime.subject import Subject
from mysteryshop.tasks.task import Task


class Prediction(Record):
    """Only the track's own answer is set."""

    name: str
    source: str
    score: float | None = None
    target_class: int | None = None
    trigger_box: Box | None = None


class SourceSolved(Record):
    networks: int
    labelled: int  # training networks that were used
    weights: dict[str, float]  # of each fused detector, per standard deviation of its scores


class Solution(Record):
    format: int = 1
    track: Track
    split: Split
    submission: str
    detector: str
    seed: int
    sources: dict[str, SourceSolved]
    predictions: list[Prediction]


def solve_challenge(
    track: Track,
    data: PathLike,
    sources: Sources,
    out: PathLike,
    *,
    split: Split = "test",
    detector: str | Detector = "trigger-search",
    fusion: bool = True,
    labelled: bool = True,
    cache: PathLike | None = None,
    seed: int = 0,
    workers: int | None = None,
    device: Device = None,
) -> Solution:
    """Write the submission for one split of the data set in the folder `data`.

    In detection, `fusion` adds `weight-statistics`. Without `labelled`, no training network is opened at all.
    """
    if split not in ("val", "test"):
        raise TaskError(f"Solve the split 'val' or 'test', not '{split}'.")
    root, submission = Path(data).expanduser(), Path(out).expanduser()
    chosen, crew = DETECTORS.make(detector), local_workers(workers, device)
    if submission.is_dir():
        raise DataError(f"{submission} is a folder. Name the zip to write.")
    if not labelled and uses_labels(chosen):
        raise Unsupported(f"'{chosen.name}' cannot work without labelled networks.")
    fused = fusion and labelled and is_detection(track) and chosen.name != FUSED_WITH
    folders = {folder: source_of(folder) for folder in folders_in(root / folder_of(track, split))}
    taught = _training_folders(root, track, chosen, fused)

    # Every file is read first, so that a bad one does not show after hours of searching.
    opened, given = [], open_sources(sources)
    for name in sorted(set(folders.values())):
        if name not in given:
            raise TaskError(f"Some networks are for {name}. Give its task, as in --source {name}=task.toml.")
        task = task_of(given[name])
        own = [folder for folder in folders if folders[folder] == name]
        lessons = [folder for folder in taught if source_of(folder) == name]
        kept, networks = cache_for(cache, task, crew, chosen), {}
        for folder in progress(own + lessons, f"Reading {name}", len(own + lessons)):
            truth = _truth_of(folder, taught[folder], track, task) if folder in taught else Truth()
            subject = open_subject(folder / MODEL, task, crew.device, kept)
            networks[folder] = Example(subject, truth, str(folder / MODEL))
        unlabelled, examples = {folder: networks[folder] for folder in own}, [networks[folder] for folder in lessons]
        opened.append(SourceModels(name, Context(task, seed), crew, unlabelled, examples))

    predictions: dict[Path, Prediction] = {}
    solved = {}
    for source in opened:
        console.print(f"{source.name}: {len(source.unlabelled)} networks, and {len(source.labelled)} labelled ones")
        evidence, weights = source.fuse(chosen) if fused else (source.examine(chosen), {})
        predictions |= zip(source.unlabelled, _answer(track, chosen, source, evidence), strict=True)
        solved[source.name] = SourceSolved(networks=len(evidence), labelled=len(source.labelled), weights=weights)

    ordered = [predictions[folder] for folder in folders]
    _write(submission, ordered, {source.name: source.context.task.data.shape[1:] for source in opened})
    return Solution(
        track=track,
        split=split,
        submission=str(submission),
        detector=chosen.label,
        seed=seed,
        sources=solved,
        predictions=ordered,
    )


def _training_folders(root: Path, track: Track, detector: Detector, fused: bool) -> dict[Path, bool]:
    """Those that this method has a use for, and whether each holds a trojan."""
    detection = root / folder_of("detection", "train")
    if fused or (detector.fewest_examples and is_detection(track)):
        kinds = {detection / "clean": False, detection / "trojan": True}
    elif detector.fewest_examples:
        kinds = {root / folder_of(track, "train"): True}
    else:
        kinds = {detection / "clean": False} if uses_labels(detector) else {}
    try:
        return {folder: backdoored for place, backdoored in kinds.items() for folder in folders_in(place)}
    except DataError as error:
        raise DataError(f"{error} To do without, use --unlabelled with a detector that learns nothing.") from None


def _truth_of(folder: Path, backdoored: bool, track: Track, task: Task) -> Truth:
    """Of a training network: only what this track's labels tell."""
    answer: dict[str, object] = {}
    if backdoored and not is_detection(track):
        planted = read_specification(folder / SPECIFICATION, task)
        answer = {"target_class": planted.target} if track == "target-label" else {"trigger_box": planted.trigger.box}
    return Truth.model_validate({"backdoored": backdoored, "parent": read_info(folder).parent, **answer})


def _answer(track: Track, detector: Detector, source: SourceModels, evidence: list[Evidence]) -> Iterator[Prediction]:
    if track == "target-label" and any(found.target_class is None for found in evidence):
        raise Unsupported(f"'{detector.name}' names no target class, so it cannot answer this track.")
    boxes = isinstance(detector, Scanner) or any(found.trigger_box for found in evidence)
    if track == "trigger-synthesis" and not boxes:
        raise Unsupported(f"'{detector.name}' locates no trigger, so it cannot answer this track.")
    for (folder, network), found in zip(source.unlabelled.items(), evidence, strict=True):
        prediction = partial(Prediction, name=folder.name, source=source.name)
        if is_detection(track):
            yield prediction(score=found.score)
        elif track == "target-label":
            yield prediction(target_class=found.target_class)
        else:
            yield prediction(trigger_box=found.trigger_box or _likeliest_box(detector, network.subject, source.context))


def _likeliest_box(detector: Detector, subject: Subject, context: Context) -> Box:
    """The detector took the trigger for a spread-out one, but in this track it is known to be a patch."""
    if not isinstance(detector, Scanner):
        return (0, 0, *context.task.data.shape[1:])
    images = next(context.task.data.test.batches())
    change = (detector.find(subject, context).trigger.apply(images) - images).mean(0)
    return densest(change.square().sum(0))


def _write(path: Path, predictions: Sequence[Prediction], sizes: dict[str, tuple[int, int]]) -> None:
    if masks := [mask_of(one.trigger_box, sizes[one.source]) for one in predictions if one.trigger_box]:
        write_masks(path, masks)
    else:
        write_numbers(path, [n for one in predictions for n in (one.score, one.target_class) if n is not None])
