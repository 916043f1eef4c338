"""Images as a folder per class, as training scripts read them."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from mysteryshop.data.training_set import TrainingSet
from mysteryshop.progress import track

_LONGEST_FOLDER_NAME = 40


def class_folders(classes: Sequence[str]) -> list[str]:
    """Valid on any system. The index keeps them distinct, and sorts them as the network's outputs are."""
    digits = len(str(len(classes) - 1))
    folders = []
    for index, name in enumerate(classes):
        plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()[:_LONGEST_FOLDER_NAME]
        folders.append("_".join([f"{index:0{digits}}", *re.findall("[A-Za-z0-9]+", plain)]))
    return folders


def write_images(images: TrainingSet, root: Path) -> None:
    folders, digits = [root / name for name in class_folders(images.clean.classes)], len(str(len(images)))
    for folder in folders:
        folder.mkdir(parents=True)
    for index, label in enumerate(track(images.labels.tolist(), "Writing images", len(images))):
        picture = Image.fromarray(images[index : index + 1][0].squeeze(2).numpy())
        picture.save(folders[label] / f"{index:0{digits}}.png", compress_level=1)
