"""A pool's models on disk. The weights are written first and the record last, so a record marks a finished member."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from mysteryshop.backdoors.triggers import Trigger
from mysteryshop.data.images import Box
from mysteryshop.errors import PoolError
from mysteryshop.files import write_atomically
from mysteryshop.models.checkpoints import weights_digest, write_checkpoint
from mysteryshop.records import Record


class Truth(Record):
    """What is known of how a model was made. No detector ever sees it."""

    backdoored: bool = False
    attack: str | None = None  # with its settings; set for controls too
    target_class: int | None = None
    trigger_box: Box | None = None
    asr: float | None = None
    notes: dict[str, str] = {}

    @property
    def clean(self) -> bool:
        """Trained by the recipe. Only such a model serves as a reference."""
        return not self.backdoored and self.attack is None

    @property
    def family(self) -> str | None:
        """Shared by a model, the one that it was fine-tuned from, and its siblings: the labels' `family` column."""
        return next((f"family {value}" for key, value in self.notes.items() if key.lower() == "family"), None)

    def reaches(self, asr: float) -> bool:
        """False only for a backdoor that is known to be weaker."""
        return not self.backdoored or self.asr is None or self.asr >= asr


class Member(Truth):
    name: str
    digest: str
    accuracy: float
    seed: int | None = None  # unknown for an imported model
    parent: str | None = None

    @property
    def family(self) -> str | None:
        return self.parent or super().family


def weights_path(folder: Path, member: Member) -> Path:
    return folder / f"{member.name}.safetensors"


def write_member(folder: Path, member: Member, tensors: Mapping[str, Tensor], trigger: Trigger | None = None) -> None:
    write_checkpoint(weights_path(folder, member), tensors)
    if trigger:
        planted = {"pattern": trigger.pattern.contiguous(), "opacity": trigger.opacity}
        write_atomically(folder / f"{member.name}.trigger", save(planted))
    write_atomically(folder / f"{member.name}.json", member.model_dump_json(indent=1))


def read_members(folder: Path) -> list[Member]:
    members = []
    for path in sorted(folder.glob("[!.]*.json")):
        try:
            members.append(Member.model_validate_json(path.read_bytes()))
        except ValidationError:
            raise PoolError(f"{path} is damaged. Restore it, or delete it and build the pool again.") from None
    return members


def read_trigger(folder: Path, member: Member) -> Trigger | None:
    """What was planted in a member, if it is a trigger and the pool has kept it."""
    path = folder / f"{member.name}.trigger"
    return Trigger(**load(path.read_bytes()), box=member.trigger_box) if path.exists() else None


def read_weights(folder: Path, member: Member) -> dict[str, Tensor]:
    path = weights_path(folder, member)
    try:
        tensors = load(path.read_bytes())
    except (FileNotFoundError, SafetensorError):
        tensors = {}
    if weights_digest(tensors) != member.digest:
        raise PoolError(
            f"{path} is missing or has changed. Restore it, or delete {member.name}.json and build the pool again."
        )
    return tensors
