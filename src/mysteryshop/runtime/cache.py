"""What has been measured on models: in files that vouch for their own content, and in memory up to a limit."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from mysteryshop.files import digest_of, package_digest, write_atomically

Tensors = dict[str, Tensor]

_MOST_BYTES_HELD = 1 << 30
_NEVER_MEASURE = ("charts", "cli", "orders", "report")


class Cache:
    """`scope` names all that entries depend on besides their keys and this package's code.

    `check` raises if that no longer holds, before anything is stored. Without a `folder`, all stays in memory.
    """

    def __init__(self, folder: Path | None = None, scope: object = None, check: Callable[[], None] | None = None):
        self._folder, self._check = folder, check
        self._scope = digest_of(scope, package_digest(without=_NEVER_MEASURE)) if folder else ""
        self._held: dict[str, Tensors] = {}
        self._bytes_held = 0

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_held": {}, "_bytes_held": 0}

    def __contains__(self, key: str) -> bool:
        return key in self._held or bool(self._folder and self._path(key).exists())

    def fetch(self, key: str, compute: Callable[[], Tensors]) -> Tensors:
        if key in self._held:
            return self._held[key]
        tensors, stored = self._read(key), True
        if tensors is None:
            tensors = compute()
            stored = self._write(key, tensors)
        if not stored or self._bytes_held < _MOST_BYTES_HELD:
            self._held[key] = tensors
            self._bytes_held += sum(tensor.nbytes for tensor in tensors.values())
        return tensors

    def _path(self, key: str) -> Path:
        assert self._folder
        return self._folder / digest_of(self._scope, key)[:40]

    def _checksum(self, key: str, content: bytes) -> bytes:
        return hashlib.sha256(self._path(key).name.encode() + content).digest()

    def _read(self, key: str) -> Tensors | None:
        if self._folder:
            with suppress(OSError), self._path(key).open("rb") as file:
                checksum, content = file.read(32), file.read()
                if checksum == self._checksum(key, content):
                    return load(content)
        return None

    def _write(self, key: str, tensors: Tensors) -> bool:
        if self._check:
            self._check()
        if self._folder:
            content = save(tensors)
            with suppress(OSError):  # a read-only pool still works, only more slowly
                write_atomically(self._path(key), self._checksum(key, content) + content)
                return True
        return False
