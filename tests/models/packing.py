"""The bytes of deliveries, well formed and not."""

import io
import tarfile
import zipfile

import torch


def saved(value, legacy=False, **options) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream, _use_new_zipfile_serialization=not legacy, **options)
    return stream.getvalue()


def zipped(members: dict, compression=zipfile.ZIP_DEFLATED) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def unzipped(content: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def tarred(members: dict, compression="gz", **attributes) -> bytes:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=f"w:{compression}") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):  # the name that it is a hard link to
                entry.type, entry.linkname, content = tarfile.LNKTYPE, content, b""
            entry.size = len(content)
            for attribute, value in attributes.items():
                setattr(entry, attribute, value)
            archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def with_pickle(instructions: bytes) -> bytes:
    """A PyTorch file with these instructions, and one float in the storage named 0."""
    return zipped(unzipped(saved(torch.zeros(1))) | {"archive/data.pkl": b"\x80\x02" + instructions + b"."})


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def __reduce__(self):
        return self.function, self.arguments
