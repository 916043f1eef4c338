"""The Trojan Detection Challenge (NeurIPS 2022): making its data sets, solving its tasks, and scoring the answers."""

from typing import Literal, get_args

from mysteryshop.errors import TaskError, suggest

Track = Literal["detection", "target-label", "trigger-synthesis", "final-round"]
Split = Literal["train", "val", "test"]

TRACKS: tuple[Track, ...] = get_args(Track)
SOURCES = ("MNIST", "CIFAR-10", "CIFAR-100", "GTSRB")

_FOLDERS = {
    "detection": "detection",
    "target-label": "target_label_prediction",
    "trigger-synthesis": "trigger_synthesis",
    "final-round": "detection",
}


def check_track(track: str) -> None:
    if track not in TRACKS:
        raise TaskError(f"Unknown track '{track}'. {suggest(track, TRACKS)}")


def folder_of(track: Track, split: Split) -> str:
    """Within a data set. The final round has a test split only, and learns from detection's training split."""
    check_track(track)
    if track == "final-round" and split == "val":
        raise TaskError("The final round has no validation split.")
    return f"{_FOLDERS[track]}/{'final_round_test' if (track, split) == ('final-round', 'test') else split}"


def is_detection(track: Track) -> bool:
    return track in ("detection", "final-round")
