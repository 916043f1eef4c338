"""Telling what a file is from its content, and saying why the other kinds are not read."""

import re
from collections.abc import Collection
from enum import Enum

from mysteryshop.errors import ModelError
from mysteryshop.text import printable

HEAD_BYTES = 512
ASK_FOR_WEIGHTS = "Ask the provider for the weights alone: model.state_dict(), saved as safetensors."

_OWN_GRAPH = f"That format carries its own graph, in which a backdoor can hide. {ASK_FOR_WEIGHTS}"
_UNPACK = "Unpack it first."
_MARKUP = rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml|error)"
_LEGACY_MAGIC = re.escape(bytes.fromhex("8a0a6cfc9c46f9206aa85019"))  # what torch.save pickled first before 1.6


class Format(Enum):
    """A description, how such a file starts, and what to do about it. The first that matches counts."""

    SAFETENSORS = "a safetensors file", rb".{4}\x00{4}\{"
    NUMPY = "a NumPy file", rb"\x93NUMPY|PK\x03\x04.{26}[\w.-]+\.npy"
    ZIP = "a zip archive", rb"PK\x03\x04|PK\x05\x06"
    PYTORCH = "a PyTorch file", None
    TORCHSCRIPT = "a TorchScript archive", None, _OWN_GRAPH
    EXPORTED = "an exported PyTorch program (.pt2)", None, _OWN_GRAPH
    PYTORCH_LEGACY = "a PyTorch file in the old format", rb"\x80[\x02-\x05](\x95.{8})?" + _LEGACY_MAGIC
    GZIP = "a gzip file", rb"\x1f\x8b\x08"
    BZIP2 = "a bzip2 file", rb"BZh[1-9]1AY&SY"
    XZ = "an xz file", rb"\xfd7zXZ\x00"
    TAR = "a tar archive", rb".{257}ustar"
    PICKLE = (
        "a plain pickle",
        rb"\x80[\x02-\x05]|\(?c[\w.]+\n[\w.]+\n[(pqSV]|\([dl]p\d+\n",
        f"Loading one can run any code, and torch.save did not write it. {ASK_FOR_WEIGHTS}",
    )
    ONNX = "an ONNX model", rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", _OWN_GRAPH  # its version, then a tag
    KERAS = "a Keras, HDF5 or TensorFlow Lite model", rb"\x89HDF|.{4}TFL3", _OWN_GRAPH
    OTHER_MODEL = "a model in another framework's format", rb"GGUF|.{4}(ET\d\d|ORTM|PTMF)", _OWN_GRAPH
    OTHER_ARCHIVE = "a 7z, RAR, Zstandard or LZ4 archive", rb"7z\xbc\xaf|Rar!\x1a|\(\xb5/\xfd|\x04\x22M\x18", _UNPACK
    LFS_POINTER = "a Git LFS pointer", rb"version https://git-lfs", "Fetch the weights themselves with 'git lfs pull'."
    WEB_PAGE = "an HTML or XML page", _MARKUP, "The download probably returned an error or a sign-in page."
    JSON = "a JSON document", rb'\s*\{\s*"', "Name the weights file, or the folder that holds it."
    EMPTY = "empty", rb"\Z", "The copy or the download may have failed."
    UNKNOWN = "neither safetensors nor a PyTorch file, nor an archive of them", rb".", "It may be truncated or damaged."

    def __init__(self, description: str, signature: bytes | None, advice: str = ASK_FOR_WEIGHTS) -> None:
        self.description, self.signature, self.advice = description, signature, advice
        self.may_hold_a_model = advice in (_OWN_GRAPH, _UNPACK)


def identify(content: bytes) -> Format:
    """The format of a file that starts with these bytes. Zips are told apart later, by their members."""
    return next(kind for kind in Format if kind.signature and re.match(kind.signature, content[:HEAD_BYTES], re.DOTALL))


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
        super().__init__(f"The file is {kind.description}. {kind.advice}")
        self.kind = kind


def excerpt(text: object, length: int = 120) -> str:
    """Text from a suspect's file, made short and unable to steer a terminal."""
    whole = str(text)
    shown = printable(whole[:length])
    return shown if len(whole) <= length else f"{shown}…"
