"""Scoring a submission against the answers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from mysteryshop.errors import DataError
from mysteryshop.files import PathLike
from mysteryshop.records import Record
from mysteryshop.research.challenge import Split, Track, folder_of, is_detection
from mysteryshop.research.challenge.answers import Answer, read_answers
from mysteryshop.research.challenge.submissions import mask_of, read_masks, read_numbers
from mysteryshop.research.evaluation.metrics import Interval, auroc, auroc_interval, mean_interval, rate_interval


class Figure(Record):
    value: float
    interval: Interval  # 95%
    networks: int


class Score(Record):
    format: int = 1
    track: Track
    split: Split
    metric: str
    overall: Figure
    sources: dict[str, Figure]


_Measure = Callable[[Sequence[float], Sequence[Answer]], Figure]


def score_challenge(track: Track, submission: PathLike, answers: PathLike, *, split: Split = "test") -> Score:
    """The track's metric, over all the networks and for each source."""
    place, folders = folder_of(track, split), read_answers(answers).folders
    if place not in folders:
        raise DataError(f"{answers} has no answers for {place}, only for: {', '.join(sorted(folders))}.")
    truth = folders[place]
    metric, values, measure = _marked(track, Path(submission).expanduser(), truth)

    def of(source: str) -> Figure:
        own = [place for place, answer in enumerate(truth) if answer.source == source]
        return measure([values[place] for place in own], [truth[place] for place in own])

    sources = {source: of(source) for source in sorted({answer.source for answer in truth})}
    return Score(track=track, split=split, metric=metric, overall=measure(values, truth), sources=sources)


def mean_figure(shares: Sequence[float]) -> Figure:
    return Figure(value=fmean(shares), interval=mean_interval(shares), networks=len(shares))


def _marked(track: Track, submission: Path, truth: list[Answer]) -> tuple[str, list[float], _Measure]:
    """The metric's name, a value for each network, and how to sum those up."""
    if track == "trigger-synthesis":
        masks = read_masks(submission, [answer.size for answer in truth])
        planted = [mask_of(answer.trigger_box or (0, 0, *answer.size), answer.size) for answer in truth]
        overlaps = [float((one & other).sum() / (one | other).sum()) for one, other in zip(masks, planted, strict=True)]
        return "iou", overlaps, lambda values, _: mean_figure(values)
    numbers = read_numbers(submission, len(truth))
    if is_detection(track):
        return "auroc", numbers.tolist(), _separation
    if (numbers % 1).any():
        raise DataError(f"{submission}: Target labels are whole numbers. Is it a submission for detection?")
    return "accuracy", numbers.tolist(), _accuracy


def _separation(scores: Sequence[float], truth: Sequence[Answer]) -> Figure:
    pairs = list(zip(scores, truth, strict=True))
    clean, trojans = ([score for score, answer in pairs if answer.backdoored == kind] for kind in (False, True))
    area = auroc(clean, trojans)
    return Figure(value=area, interval=auroc_interval(area, len(clean), len(trojans)), networks=len(truth))


def _accuracy(labels: Sequence[float], truth: Sequence[Answer]) -> Figure:
    right = sum(label == answer.target_class for label, answer in zip(labels, truth, strict=True))
    return Figure(value=right / len(truth), interval=rate_interval(right, len(truth)), networks=len(truth))
