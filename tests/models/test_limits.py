"""Files that ask for far more than the architecture needs are refused under a cap on memory and time."""

import gzip
import json
import pickle
import re
import struct
import subprocess
import sys
import zipfile

import pytest
import torch
from models.packing import Call, saved, tarred, unzipped, with_pickle, zipped
from safetensors.torch import save

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory uses Linux's /proc")

READ_UNDER_A_CAP = """
import json, resource, sys, time
from pathlib import Path
import torch
from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints import read_checkpoint

torch.set_num_threads(1)
cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 400 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
results = {}
for path in Path(sys.argv[1]).iterdir():
    start = time.process_time()
    try:
        message = repr(read_checkpoint(path, torch.nn.Linear(2, 2, bias=False)))
    except ModelError as error:
        message = str(error).partition(": ")[2]
    results[path.name] = message, time.process_time() - start
print(json.dumps(results))
"""

WEIGHTS = {"weight": torch.ones(2, 2)}
STORAGE = b"(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x01tQ"
HUGE = pickle.dumps(2**40, 2)[2:-1]


def tensor(size, stride):
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + STORAGE + b"K\x00" + size + b"\x85" + stride + b"\x85\x89}tR"


LONG_TENSOR = tensor(pickle.dumps(20_000_000, 2)[2:-1], b"K\x00")  # within the limit, until it is iterated over


def with_size(content, name, size):
    """The zip, with another size for a member in its table of contents."""
    at = content.rindex(name.encode()) - 22
    return content[:at] + struct.pack("<I", size) + content[at + 4 :]


def header(tensors):
    text = json.dumps(tensors).encode()
    return struct.pack("<Q", len(text)) + text + bytes(16)


def nested(value, wrap, times):
    for _ in range(times):
        value = wrap(value)
    return value


def huge_old_storage():
    content = saved({"weight": torch.ones(77)}, legacy=True)
    return re.sub(rb"(cpuq.)KM", lambda match: match[1] + HUGE, content, flags=re.DOTALL)


def doubling_modules():
    return saved(nested(torch.nn.Linear(2, 2), lambda inner: torch.nn.Sequential(inner, inner), 40))


FAR = "far beyond"
BOMBS = {
    "gzip": (lambda: gzip.compress(bytes(2**24), 1) * 64, FAR),
    "zip member": (lambda: with_size(zipped({"member": save(WEIGHTS)}), "member", 2**32 - 2), FAR),
    "PyTorch record": (lambda: with_size(zipped(unzipped(saved(WEIGHTS))), "archive/data/0", 2**32 - 2), FAR),
    "bzip2 zip": (lambda: zipped({"m": save(WEIGHTS)}, zipfile.ZIP_BZIP2), "other than deflate"),
    "many members": (lambda: zipped(dict.fromkeys(map(str, range(11_000)), b""), zipfile.ZIP_STORED), FAR),
    "nested archives": (lambda: nested(save(WEIGHTS), lambda inner: zipped({"m": inner}), 5), "nested more than 3"),
    "tar header": (lambda: tarred({"m": b""}, pax_headers={"comment": "1" * 10**6}), "header of more than"),
    "safetensors header": (lambda: struct.pack("<Q", 2**31) + b"{}", "header of more than"),
    "safetensors shape": (
        lambda: header({"weight": {"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 2**42]}}),
        "truncated or damaged.*SafetensorError",
    ),
    "old storage": (huge_old_storage, FAR),
    "stride zero": (lambda: saved({"weight": torch.ones(1).expand(2**20, 2**20)}), FAR),
    "beyond its storage": (lambda: with_pickle(tensor(b"K\x09", HUGE)), "larger than its data"),
    "bytearray": (lambda: saved(Call(bytearray, 2**40)), "would call"),
    "tensor constructor": (lambda: saved(Call(torch.FloatTensor, 2**40)), "would call"),
    "tensor by state": (lambda: with_pickle(b"ctorch\nTensor\n)\x81(" + STORAGE + b"tb"), "would call"),
    "set of a tensor": (lambda: with_pickle(b"cbuiltins\nset\n" + LONG_TENSOR + b"\x85R"), "would call"),
    "tensor as arguments": (lambda: with_pickle(b"cnumpy\ndtype\n" + LONG_TENSOR + b"R"), "malformed call"),
    "tensor as a pair": (
        lambda: with_pickle(b"ccollections\nOrderedDict\n]" + LONG_TENSOR + b"a\x85R"),
        "malformed dictionary",
    ),
    "tensor as state": (
        lambda: with_pickle(b"cx\nY\n)\x81" + LONG_TENSOR + b"bcx\nY\n)\x81NNs"),
        "no named tensors",
    ),
    "doubling key": (lambda: with_pickle(b"})" + b"q\x00h\x00\x86" * 50 + b"Ns"), "no named tensors"),
    "doubling lists": (lambda: saved(nested([], lambda inner: [inner, inner], 50)), "no named tensors"),
    "doubling modules": (doubling_modules, FAR),
    "deep key": (lambda: with_pickle(b"})" + b"\x85" * 100_000 + b"Ns"), "no named tensors"),
    "deep lists": (lambda: with_pickle(b"]" * 1000 + b"a" * 999), "nested more than 64"),
    "repeated copies": (
        lambda: with_pickle(b"]q\x00(" + b"N" * 20_000 + b"e" + b"ctorch\nSize\nh\x00\x85R" * 20_000),
        FAR,
    ),
    "colliding keys": (
        lambda: with_pickle(
            b"}(" + b"".join(pickle.dumps(n * (2**61 - 1), 2)[2:-1] + b"N" for n in range(50_000)) + b"u"
        ),
        "no named tensors",
    ),
    "many sets": (lambda: saved([dict(WEIGHTS) for _ in range(100)]), "more than 64 sets"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bombs")
    for name, (pack, _) in BOMBS.items():
        (folder / name).write_bytes(pack())
    (folder / "honest").write_bytes(saved(WEIGHTS))
    with (folder / "large").open("wb") as large:
        large.write(save(WEIGHTS))
        large.truncate(2**31)  # a hole, which takes no room on disk
    run = subprocess.run([sys.executable, "-c", READ_UNDER_A_CAP, folder], capture_output=True, text=True, timeout=300)
    (folder / "large").unlink()
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize(
    ("name", "expected"),
    [*((name, message) for name, (_, message) in BOMBS.items()), ("large", FAR), ("honest", r"^Checkpoint\(")],
)
def test_the_answer_comes_quickly_and_within_the_cap(name, expected, results):
    message, cpu_seconds = results[name]
    assert re.search(expected, message), message
    assert cpu_seconds < 5
