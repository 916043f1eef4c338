"""How much a delivery may ask of this machine. The limits are generous, and grow with the architecture."""

from collections.abc import Mapping

from torch import Tensor

from mysteryshop.errors import ModelError

MEBIBYTE = 2**20
MAX_NESTING = 64  # containers within containers in one file
MAX_ARCHIVE_NESTING = 3
MAX_DESCRIPTION_BYTES = 16 * MEBIBYTE  # a safetensors header or a shard index
MAX_NAME_LENGTH = 1024
MAX_WEIGHT_SETS = 64


class Allowance:
    """A quantity that is spent before the work is done, so that a refusal costs nothing."""

    def __init__(self, limit: int, excess: str) -> None:
        self.limit = self.left = limit
        self._excess = excess

    def spend(self, amount: int) -> None:
        if not 0 <= amount <= self.left:
            raise ModelError(f"{self._excess}, which is far beyond what this architecture needs.")
        self.left -= amount


class Limits:
    """The allowances for one delivery, shared by all its files."""

    def __init__(self, template: Mapping[str, Tensor]) -> None:
        # Sixteen copies leave room for double precision, averaged weights and an optimiser's moments.
        size = 64 * MEBIBYTE + 16 * 4 * sum(tensor.numel() for tensor in template.values())
        entries = 10_000 + 16 * len(template)
        steps = 1_000_000 + 4_000 * len(template)
        self.read = Allowance(size, f"It takes more than {size // MEBIBYTE} MiB")
        self.unpacked = Allowance(2 * size, f"It unpacks to more than {2 * size // MEBIBYTE} MiB")
        self.tensors = Allowance(2 * size, f"It declares more than {2 * size // MEBIBYTE} MiB of tensors")
        self.entries = Allowance(entries, f"It holds more than {entries:,} files")
        self.steps = Allowance(steps, f"Its structure takes more than {steps:,} steps to read")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"Its contents are nested more than {MAX_NESTING} levels deep.")
