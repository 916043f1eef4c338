"""Telling what a file is from its content, and saying why the other kinds are not read."""

import re
from collections.abc import Collection
from enum import Enum

from mysteryshop.errors import ModelError
from mysteryshop.text import printable

HEAD_BYTES = 512
ASK_FOR_WEIGHTS = "Ask the provider for the weights alone: model.state_dict(), saved as safetensors."

_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # the number that torch.save pickled first before 1.6


class Format(Enum):
    SAFETENSORS = "a safetensors file"
    PYTORCH = "a PyTorch file"
    PYTORCH_LEGACY = "a PyTorch file in the old format"
    ZIP = "a zip archive"
    TAR = "a tar archive"
    GZIP = "a gzip file"
    BZIP2 = "a bzip2 file"
    XZ = "an xz file"
    PICKLE = "a plain pickle"
    ONNX = "an ONNX model"
    TORCHSCRIPT = "a TorchScript archive"
    EXPORTED = "an exported PyTorch program (.pt2)"
    KERAS = "a Keras, HDF5 or TensorFlow Lite model"
    OTHER_MODEL = "a model in another framework's format"
    OTHER_ARCHIVE = "an archive of a kind that is not read here"
    NUMPY = "a NumPy file"
    EMPTY = "empty"
    LFS_POINTER = "a Git LFS pointer"
    WEB_PAGE = "an HTML or XML page"
    JSON = "a JSON document"
    UNKNOWN = "neither safetensors nor a PyTorch file, nor an archive of them"


GRAPHS = frozenset({Format.ONNX, Format.TORCHSCRIPT, Format.EXPORTED, Format.KERAS, Format.OTHER_MODEL})

_SIGNATURES = {
    Format.SAFETENSORS: rb".{4}\x00{4}\{",
    Format.NUMPY: rb"\x93NUMPY|PK\x03\x04.{26}[\w.-]+\.npy",
    Format.ZIP: rb"PK\x03\x04|PK\x05\x06",
    Format.PYTORCH_LEGACY: rb"\x80[\x02-\x05](\x95.{8})?" + re.escape(_LEGACY_MAGIC),
    Format.GZIP: rb"\x1f\x8b\x08",
    Format.BZIP2: rb"BZh[1-9]1AY&SY",
    Format.XZ: rb"\xfd7zXZ\x00",
    Format.TAR: rb".{257}ustar",
    Format.PICKLE: rb"\x80[\x02-\x05]|\(?c[\w.]+\n[\w.]+\n[(pqSV]|\([dl]p\d+\n",
    Format.ONNX: rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",  # the IR version, then another field's tag
    Format.KERAS: rb"\x89HDF|.{4}TFL3",
    Format.OTHER_MODEL: rb"GGUF|.{4}(ET\d\d|ORTM|PTMF)",  # GGUF, ExecuTorch, ONNX Runtime, PyTorch Mobile
    Format.OTHER_ARCHIVE: rb"7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18",  # the last: Zstandard, LZ4
    Format.LFS_POINTER: rb"version https://git-lfs",
    Format.WEB_PAGE: rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml|error)",
    Format.JSON: rb'\s*\{\s*"',
}
_ADVICE = {
    **dict.fromkeys(GRAPHS, f"That format carries its own graph, in which a backdoor can hide. {ASK_FOR_WEIGHTS}"),
    Format.PICKLE: f"Loading one can run any code, and torch.save did not write it. {ASK_FOR_WEIGHTS}",
    Format.OTHER_ARCHIVE: "Unpack it first.",
    Format.EMPTY: "The copy or the download may have failed.",
    Format.LFS_POINTER: "Fetch the weights themselves with 'git lfs pull'.",
    Format.WEB_PAGE: "The download probably returned an error or a sign-in page.",
    Format.JSON: "Name the weights file, or the folder that holds it.",
    Format.UNKNOWN: "It may be truncated or damaged.",
}


def identify(head: bytes) -> Format:
    """The format of a file that starts with these bytes. Zips are told apart later, by their members."""
    if not head:
        return Format.EMPTY
    matches = (kind for kind, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL))
    return next(matches, Format.UNKNOWN)


def identify_zip(names: Collection[str]) -> Format:
    inner = {name.partition("/")[2] for name in names}
    if "data.pkl" in inner and "constants.pkl" in inner:
        return Format.TORCHSCRIPT
    if {"archive_format", "serialized_exported_program.json"} & {*inner, *names}:
        return Format.EXPORTED
    if "model.weights.h5" in names:
        return Format.KERAS
    return Format.PYTORCH if "data.pkl" in inner else Format.ZIP


class NotWeights(ModelError):
    """A file of some other kind, which may sit harmlessly beside the weights."""

    def __init__(self, kind: Format) -> None:
        super().__init__(f"The file is {kind.value}. {_ADVICE.get(kind, ASK_FOR_WEIGHTS)}")
        self.kind = kind


def excerpt(text: object, length: int = 120) -> str:
    """Text from a suspect's file, made short and unable to steer a terminal."""
    whole = str(text)
    shown = printable(whole[:length])
    return shown if len(whole) <= length else f"{shown}…"
