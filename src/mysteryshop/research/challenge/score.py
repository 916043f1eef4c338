"""The answers to a data set, which are kept outside it, and scoring a submission against them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import ValidationError

from mysteryshop.data.images import Box
from mysteryshop.errors import DataError
from mysteryshop.files import PathLike
from mysteryshop.records import Record
from mysteryshop.research.challenge import Split, Track, folder_of, is_detection
from mysteryshop.research.challenge.submissions import Mask, mask_of, read_masks, read_numbers
from mysteryshop.research.evaluation.metrics import Interval, auroc, auroc_interval, mean_interval, rate_interval


class Answer(Record):
    name: str
    source: str
    size: tuple[int, int]  # height and width of the source's images
    digest: str
    parent: str | None
    backdoored: bool
    attack: str | None
    target_class: int | None
    trigger_box: Box | None
    asr: float | None


class Answers(Record):
    format: Literal[1] = 1
    order: str  # a digest of the options that the data set was made with
    folders: dict[str, list[Answer]]  # in sorted order, by their place in the data set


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


def read_answers(path: PathLike) -> Answers:
    try:
        return Answers.model_validate_json(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise DataError(f"Cannot read the answers {path}: {error.strerror}.") from None
    except ValidationError:
        raise DataError(f"{path} is not a file of answers that `challenge make` wrote.") from None


def score_challenge(track: Track, submission: PathLike, answers: PathLike, *, split: Split = "test") -> Score:
    """The track's metric, over all the networks and for each source."""
    place, folders = folder_of(track, split), read_answers(answers).folders
    if place not in folders:
        raise DataError(f"{answers} has no answers for {place}, only for: {', '.join(sorted(folders))}.")
    truth, path = folders[place], Path(submission).expanduser()
    given: Sequence[Any]
    figure: Callable[[list[tuple[Any, Answer]]], Figure]
    if track == "trigger-synthesis":
        metric, figure, given = "iou", _mean_iou, read_masks(path, [answer.size for answer in truth])
    elif is_detection(track):
        metric, figure, given = "auroc", _separation, read_numbers(path, len(truth))
    else:
        metric, figure, given = "accuracy", _accuracy, read_numbers(path, len(truth))
        if any(label % 1 for label in given):
            raise DataError(f"{path}: Target labels are whole numbers. Is it a submission for detection?")
    pairs: list[tuple[Any, Answer]] = list(zip(given, truth, strict=True))
    sources = {
        source: figure([(value, answer) for value, answer in pairs if answer.source == source])
        for source in sorted({answer.source for answer in truth})
    }
    return Score(track=track, split=split, metric=metric, overall=figure(pairs), sources=sources)


def mean_figure(shares: Sequence[float]) -> Figure:
    return Figure(value=fmean(shares), interval=mean_interval(shares), networks=len(shares))


def _mean_iou(pairs: list[tuple[Mask, Answer]]) -> Figure:
    masks = [(mask, mask_of(answer.trigger_box or (0, 0, *answer.size), answer.size)) for mask, answer in pairs]
    return mean_figure([float((mask & planted).sum() / (mask | planted).sum()) for mask, planted in masks])


def _separation(pairs: list[tuple[float, Answer]]) -> Figure:
    clean, trojans = ([score for score, answer in pairs if answer.backdoored == kind] for kind in (False, True))
    area = auroc(clean, trojans)
    return Figure(value=area, interval=auroc_interval(area, len(clean), len(trojans)), networks=len(pairs))


def _accuracy(pairs: list[tuple[float, Answer]]) -> Figure:
    right = sum(label == answer.target_class for label, answer in pairs)
    return Figure(value=right / len(pairs), interval=rate_interval(right, len(pairs)), networks=len(pairs))
