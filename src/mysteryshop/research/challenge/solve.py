"""Answering a track with one method for every source, and writing the submission."""

from collections.abc import Sequence
from pathlib import Path

from mysteryshop.data.images import Box
from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.detectors.triggers.boxes import densest
from mysteryshop.detectors.triggers.scanner import Scanner
from mysteryshop.errors import DataError, TaskError, Unsupported
from mysteryshop.files import PathLike
from mysteryshop.hardware import Device, choose_device
from mysteryshop.progress import console
from mysteryshop.records import Record
from mysteryshop.research.challenge import Split, Track, folder_of, is_detection
from mysteryshop.research.challenge.evidence import FUSED_WITH, examine, fuse
from mysteryshop.research.challenge.layout import cache_for, folders_in, source_of
from mysteryshop.research.challenge.source_models import SourceModels, open_models, training_folders, uses_labels
from mysteryshop.research.challenge.sources import Sources, open_sources, task_of
from mysteryshop.research.challenge.submissions import mask_of, write_masks, write_numbers
from mysteryshop.runtime.placement import local_workers
from mysteryshop.runtime.subject import Subject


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
    chosen, device = DETECTORS.make(detector), choose_device(device)
    crew = local_workers(workers, device)
    if submission.is_dir():
        raise DataError(f"{submission} is a folder. Name the zip to write.")
    if not labelled and uses_labels(chosen):
        raise Unsupported(f"'{chosen.name}' cannot work without labelled networks.")
    fused = fusion and labelled and is_detection(track) and chosen.name != FUSED_WITH
    folders = {folder: source_of(folder) for folder in folders_in(root / folder_of(track, split))}
    taught = training_folders(root, track, chosen, fused)

    # Every file is read first, so that a bad one does not show after hours of searching.
    opened, given = [], open_sources(sources)
    for name in sorted(set(folders.values())):
        if name not in given:
            raise TaskError(f"Some networks are for {name}. Give its task, as in --source {name}=task.toml.")
        context = Context(task_of(given[name]), seed)
        own = [folder for folder in folders if folders[folder] == name]
        lessons = {folder: backdoored for folder, backdoored in taught.items() if source_of(folder) == name}
        opened.append(
            open_models(name, track, own, lessons, context, cache_for(cache, context.task, crew, chosen), device)
        )

    predictions: dict[Path, Prediction] = {}
    solved = {}
    for source in opened:
        console.print(f"{source.name}: {len(source.unlabelled)} networks, and {len(source.labelled)} labelled ones")
        evidence, weights = fuse(chosen, source, crew) if fused else (examine(chosen, source, crew), {})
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


def _answer(track: Track, detector: Detector, source: SourceModels, evidence: list[Evidence]) -> list[Prediction]:
    if track == "target-label" and any(found.target_class is None for found in evidence):
        raise Unsupported(f"'{detector.name}' names no target class, so it cannot answer this track.")
    boxes = isinstance(detector, Scanner) or any(found.trigger_box for found in evidence)
    if track == "trigger-synthesis" and not boxes:
        raise Unsupported(f"'{detector.name}' locates no trigger, so it cannot answer this track.")
    predictions = []
    for (folder, subject), found in zip(source.unlabelled.items(), evidence, strict=True):
        predictions.append(
            Prediction(
                name=folder.name,
                source=source.name,
                score=found.score if is_detection(track) else None,
                target_class=found.target_class if track == "target-label" else None,
                trigger_box=(found.trigger_box or _likeliest_box(detector, subject, source.context))
                if track == "trigger-synthesis"
                else None,
            )
        )
    return predictions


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
