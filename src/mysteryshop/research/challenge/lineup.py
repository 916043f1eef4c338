"""The networks that a solver is given, and all that it may know about them."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mysteryshop.detectors.base import Context, Detector
from mysteryshop.detectors.learner import Example, Learner
from mysteryshop.errors import DataError
from mysteryshop.progress import track as progress
from mysteryshop.research.challenge import Track, folder_of, is_detection
from mysteryshop.research.challenge.layout import MODEL, SPECIFICATION, Network, folders_in, open_subject, read_info
from mysteryshop.research.challenge.specifications import read_specification
from mysteryshop.runtime.subject import Cache


@dataclass(frozen=True)
class Lineup:
    """One source's networks. Nothing but the weights of the unlabelled ones has been read."""

    name: str
    context: Context
    unlabelled: dict[Path, Network]
    labelled: list[Network]
    examples: list[Example]  # one for each of `labelled`


def learns(detector: Detector) -> bool:
    return isinstance(detector, Learner) or "references" in detector.needs


def training_folders(root: Path, track: Track, detector: Detector, fused: bool) -> dict[Path, bool]:
    """Those that this method has a use for, and whether each holds a trojan."""
    detection = root / folder_of("detection", "train")
    if fused or (isinstance(detector, Learner) and is_detection(track)):
        kinds = {detection / "clean": False, detection / "trojan": True}
    elif isinstance(detector, Learner):
        kinds = {root / folder_of(track, "train"): True}
    else:
        kinds = {detection / "clean": False} if learns(detector) else {}
    try:
        return {folder: backdoored for place, backdoored in kinds.items() for folder in folders_in(place)}
    except DataError as error:
        raise DataError(f"{error} To do without, use --unlabelled with a detector that learns nothing.") from None


def open_lineup(
    name: str,
    track: Track,
    unlabelled: list[Path],
    labelled: dict[Path, bool],
    context: Context,
    cache: Cache,
    device: torch.device,
) -> Lineup:
    folders = [*unlabelled, *labelled]
    networks = {
        folder: Network(str(folder / MODEL), open_subject(folder / MODEL, context.task, device, cache))
        for folder in progress(folders, f"Reading {name}", len(folders))
    }

    def example(folder: Path, backdoored: bool) -> Example:
        subject = networks[folder].subject
        if is_detection(track) or not backdoored:
            return Example(subject, backdoored)
        planted = read_specification(folder / SPECIFICATION, context.task)
        if track == "target-label":
            return Example(subject, True, target_class=planted.target)
        return Example(subject, True, trigger_box=planted.trigger.box)

    return Lineup(
        name,
        context,
        {folder: networks[folder] for folder in unlabelled},
        [replace(networks[folder], parent=read_info(folder).parent) for folder in labelled],
        [example(*pair) for pair in labelled.items()],
    )
