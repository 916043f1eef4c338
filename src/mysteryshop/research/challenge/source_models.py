"""The networks that a solver is given, and all that it may know about them."""

from dataclasses import dataclass
from pathlib import Path

import torch

from mysteryshop.detectors.base import Context, Detector
from mysteryshop.detectors.examples import Example, Truth
from mysteryshop.errors import DataError
from mysteryshop.progress import track as progress
from mysteryshop.research.challenge import Track, folder_of, is_detection
from mysteryshop.research.challenge.layout import MODEL, SPECIFICATION, folders_in, open_subject, read_info
from mysteryshop.research.challenge.specifications import read_specification
from mysteryshop.runtime.cache import Cache
from mysteryshop.runtime.subject import Subject


@dataclass(frozen=True)
class SourceModels:
    """Nothing but the weights of the unlabelled ones has been read."""

    name: str
    context: Context
    unlabelled: dict[Path, Subject]
    labelled: list[Example]


def uses_labels(detector: Detector) -> bool:
    return bool(detector.fewest_examples) or "references" in detector.needs


def training_folders(root: Path, track: Track, detector: Detector, fused: bool) -> dict[Path, bool]:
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


def open_models(
    name: str,
    track: Track,
    unlabelled: list[Path],
    labelled: dict[Path, bool],
    context: Context,
    cache: Cache,
    device: torch.device,
) -> SourceModels:
    folders = [*unlabelled, *labelled]
    subjects = {
        folder: open_subject(folder / MODEL, context.task, device, cache)
        for folder in progress(folders, f"Reading {name}", len(folders))
    }

    def example(folder: Path, backdoored: bool) -> Example:
        answer: dict[str, object] = {}
        if backdoored and not is_detection(track):
            planted = read_specification(folder / SPECIFICATION, context.task)
            answer = (
                {"target_class": planted.target} if track == "target-label" else {"trigger_box": planted.trigger.box}
            )
        truth = Truth.model_validate({"backdoored": backdoored, "parent": read_info(folder).parent, **answer})
        return Example(subjects[folder], truth, str(folder / MODEL))

    examples = [example(*pair) for pair in labelled.items()]
    return SourceModels(name, context, {folder: subjects[folder] for folder in unlabelled}, examples)
