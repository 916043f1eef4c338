"""Broken, foreign and hostile files: each is an error that says which, and nothing in them runs."""

import codecs
import functools
import json
import os
import pickle
import random
import re
import subprocess
import tarfile
import warnings
import zipfile

import pytest
import torch
from models.packing import Call, saved, tarred, unzipped, with_pickle, zipped
from safetensors.torch import save

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints import read_checkpoint


def changed(changes):
    return lambda weights: saved({name: tensor for name, tensor in (weights | changes).items() if tensor is not None})


def index_of(shard):
    return lambda w: zipped({"m.safetensors.index.json": json.dumps({"weight_map": dict.fromkeys(w, shard)})})


def linked_zip(_):
    link = zipfile.ZipInfo("model.pt")
    link.external_attr = 0o120777 << 16
    return zipped({link: "../elsewhere"})


def never_filled(weights):
    """The old format, with an empty list of the storages that follow."""
    content = saved(weights, legacy=True)
    return content[: content.rindex(b"\x80\x02]q\x00(")] + pickle.dumps([], 2) + bytes(10_000)


def beside(name, pack):
    return lambda w: zipped({"model.safetensors": save(w), name: pack(w) if callable(pack) else pack})


def replaced_as_it_loads(weights):
    rebuild, arguments = weights["4.bias"].__reduce_ex__(2)
    tensor = Call(torch._tensor._rebuild_from_type_v2, rebuild, torch.Tensor, arguments, {"data": torch.ones(3)})
    return saved(weights | {"4.bias": tensor})


BROKEN = {
    "empty": (lambda w: b"", "is empty"),
    "LFS": (lambda w: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
    "LFS in a zip": (lambda w: zipped({"m.safetensors": b"version https://git-lfs"}), "m.safetensors: .*LFS"),
    "HTML": (lambda w: b"\n<!DOCTYPE html><title>404</title>", "HTML"),
    "JSON": (lambda w: b'{"error": "denied"}', "JSON"),
    "text": (lambda w: b"hello", "neither safetensors nor"),
    "cut safetensors": (lambda w: save(w)[:-5], "truncated"),
    "cut header": (lambda w: save(w)[:40], "truncated"),
    "cut PyTorch": (lambda w: saved(w)[:-100], "truncated"),
    "cut old format": (lambda w: saved(w, legacy=True)[:-5], "truncated"),
    "cut tar.gz": (lambda w: tarred({"m": save(w)})[:-30], "truncated"),
    "cut tar": (lambda w: tarred({"m": save(w)}, "")[:900], "truncated"),
    "unfilled storage": (never_filled, "do not correspond"),
    "ONNX": (lambda w: b"\x08\x08\x12\x07pytorch\x1a\x032.1:", "ONNX.*own graph.*state_dict"),
    "ONNX in a tar": (lambda w: tarred({"m": b"\x08\x08\x12\x07pytorch"}), "ONNX"),
    "pt2": (lambda w: zipped({"m/archive_format": b"pt2", "m/models/model.json": b"{}"}), r"\.pt2.*own graph"),
    "Keras": (lambda w: b"\x89HDF\r\n\x1a\n", "Keras"),
    "plain pickle": (pickle.dumps, "plain pickle"),
    "no tensors": (lambda w: saved({"epoch": 1}), "no named tensors"),
    "no weights in a zip": (lambda w: zipped({"README": b"Soon"}), "no named tensors"),
    "missing": (changed({"4.bias": None}), r"Missing: 4\.bias\.$"),
    "extra": (changed({"gate.weight": torch.ones(2)}), r"architecture\. Extra: gate\.weight\.$"),
    "extra beside a prefix": (
        lambda w: save({f"model.{name}": tensor for name, tensor in w.items()} | {"shift": torch.ones(3)}),
        "Extra: shift",
    ),
    "missing under a prefix": (
        lambda w: saved({"net": {f"model.{name}": tensor for name, tensor in w.items() if name != "0.bias"}}),
        r"under 'net/model'.*Missing: 0\.bias\.$",
    ),
    "another architecture": (lambda w: save({"\x1b[2J": torch.ones(1)}), r"1\.weight and 5 more\. Extra: \\x1b\[2J"),
    "misshapen": (changed({"4.bias": torch.ones(1)}), r"4\.bias is \[1\], not \[3\]"),
    "integers": (changed({"4.bias": torch.ones(3, dtype=torch.int8)}), r"4\.bias is int8"),
    "complex": (changed({"4.bias": torch.ones(3, dtype=torch.cfloat)}), r"4\.bias is complex64"),
    "sparse": (lambda w: changed({"4.bias": torch.ones(3).to_sparse()})(w), "sparse"),
    "meta": (changed({"4.bias": torch.ones(3, device="meta")}), "special tensors"),
    "NaN": (changed({"4.bias": torch.tensor([0, torch.nan, 0])}), r"NaN or infinite values: 4\.bias"),
    "infinite": (changed({"4.bias": torch.tensor([0, -torch.inf, 0])}), "NaN or infinite"),
    "overflowing": (changed({"4.bias": torch.full([3], 1e300, dtype=torch.double)}), "NaN or infinite"),
    "negative variance": (changed({"1.running_var": -torch.ones(4)}), r"negative: 1\.running_var"),
    "tar traversal": (lambda w: tarred({"../m": save(w)}), "leaves the delivery's folder"),
    "zip traversal": (lambda w: zipped({"a\\..\\..\\m": save(w)}), "leaves the delivery's folder"),
    "tar symlink": (lambda w: tarred({"m": b""}, type=tarfile.SYMTYPE, linkname="../m"), "is a link"),
    "tar hard link": (lambda w: tarred({"m": b""}, type=tarfile.LNKTYPE, linkname="../m"), "is a link"),
    "zip symlink": (linked_zip, "is a link"),
    "one name twice": (lambda w: tarred({"m": save(w), "./m": save(w)}), "'m' twice"),
    "one record twice": (lambda w: zipped(unzipped(saved(w)) | {"archive/DATA.pkl": b""}), "two records"),
    "two tables of contents": (lambda w: zipped(unzipped(saved(w))) * 2, "more than one way"),
    "short record": (lambda w: zipped(unzipped(saved(w)) | {"archive/data/0": b""}), "not of the declared size"),
    "shard above": (index_of("../m"), "leaves the delivery's folder"),
    "absolute shard": (index_of("/m"), "leaves the delivery's folder"),
    "bad index": (lambda w: zipped({"m.safetensors.index.json": b"[]"}), "damaged shard index"),
    "TorchScript beside": (beside("model.pt", zipped({"m/data.pkl": b"", "m/constants.pkl": b""})), "in place of"),
    "ONNX beside": (beside("export/net", b"\x08\x08\x12\x07pytorch"), "ONNX.*in place of"),
    "Keras beside": (beside("tf_model.h5", b"\x89HDF\r\n"), "Keras.*in place of"),
    "Flax beside": (beside("flax_model.msgpack", b"\x82\xa6params"), "in place of"),
    "7z beside": (beside("more", b"7z\xbc\xaf\x27\x1c"), "Unpack it"),
    "LFS beside": (beside("pytorch_model.bin", b"version https://git-lfs"), "LFS.*in place of"),
    "another network beside": (beside("best.pt", saved({"fc.weight": torch.ones(2, 2)})), "second model"),
    "another module beside": (lambda w: saved({"a": w, "b": torch.nn.Linear(2, 2)}), "second model"),
    "a partial set beside": (lambda w: saved({"a": w, "b": dict(list(w.items())[1:])}), "second model"),
    "a list beside": (lambda w: saved({"model": w, "kept": list(w.values())}), "several sets.*'kept'"),
    "a list in a file": (beside("kept.pt", lambda w: saved(list(w.values()))), "several sets.*'kept.pt'"),
    "an averaged head": (lambda w: saved({"model": w, "ema": {"shadow_params": [w["4.weight"]]}}), "several sets"),
    "pickled arrays beside": (beside("a.pkl", lambda w: pickle.dumps({n: w[n].numpy() for n in w})), "plain pickle"),
    "an export beside": (beside("half.pt", lambda w: saved({n: w[n].half() for n in w})), "rounding can wake"),
    "an index of any class": (
        lambda w: with_pickle(b"cpandas.core.indexes.base\n_new_Index\ncx\nY\n}\x86R"),
        "would call",
    ),
    "an adapter without its settings": (beside("adapter_model.bin", saved({"a": torch.ones(1)})), "adapter_config"),
    "other weights named": (beside("config.json", b'{"transformers_weights": ".m.safetensors"}'), "transformers_w"),
    "code named": (beside("preprocessor_config.json", b'{"auto_map": {"A": "b.C"}}'), "auto_map"),
    "unknown parametrisation": (
        changed({"4.weight": None, "4.parametrizations.weight.original": torch.ones(3, 16)}),
        "remove_parametrizations",
    ),
    "a misshapen mask": (
        changed({"4.bias": None, "4.bias_orig": torch.ones(3), "4.bias_mask": torch.ones(3, 1)}),
        "fit",
    ),
    "replaced as it loads": (replaced_as_it_loads, "malformed tensor"),
    "negated as it loads": (lambda w: changed({"4.bias": w["4.bias"]._neg_view()})(w), "malformed tensor"),
    "junk beside weights": (lambda w: zipped({"m": save(w), "pytorch_model.bin": b"junk"}), "pytorch_model.bin"),
}


@pytest.mark.parametrize(("pack", "message"), BROKEN.values(), ids=BROKEN)
def test_the_error_says_what_is_wrong(pack, message, file, network, weights):
    file.write_bytes(pack(weights))
    with pytest.raises(ModelError) as error:
        read_checkpoint(file, network)
    path, _, reason = str(error.value).partition(": ")  # the path holds the test's name, which would match
    assert path == str(file)
    assert re.search(message, reason), reason


def test_large_finite_weights_are_not_taken_for_infinite(file, network, weights):
    file.write_bytes(changed({"4.bias": torch.full([3], 3e38)})(weights))
    assert read_checkpoint(file, network).tensors["4.bias"].min() > 1e38


def test_torchscript_is_refused_by_name(file, network):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(network, torch.rand(1, 3, 4, 4)).save(str(file))
    with pytest.raises(ModelError, match=r"TorchScript.*own graph.*Ask the provider"):
        read_checkpoint(file, network)


def test_a_missing_file_and_a_pipe_are_refused_without_waiting(file, network):
    with pytest.raises(ModelError, match="no such file"):
        read_checkpoint(file, network)
    if hasattr(os, "mkfifo"):
        os.mkfifo(file)
        with pytest.raises(ModelError, match="not a plain file"):
            read_checkpoint(file, network)


def leave_a_mark(path):
    path.touch()


PAYLOADS = {
    "system": lambda mark: Call(os.system, f"touch '{mark}'"),
    "eval": lambda mark: Call(eval, f"open({str(mark)!r}, 'w')"),
    "Popen": lambda mark: Call(subprocess.Popen, ["touch", str(mark)]),
    "outside the standard library": lambda mark: Call(leave_a_mark, mark),
    "in torch": lambda mark: Call(torch.save, 1, str(mark)),
    "getattr": lambda mark: Call(getattr, mark, "touch"),
    "only mentioned": lambda mark: os.system,
    "in a partial": lambda mark: functools.partial(os.system, f"touch '{mark}'"),
    "a codec": lambda mark: Call(codecs.encode, "text", "punycode"),
}
CARRIERS = {
    "zip format": lambda w, payload: saved({"model": w, "note": payload}),
    "old format": lambda w, payload: saved({"model": w, "note": payload}, legacy=True),
    "another file": lambda w, payload: zipped({"model.safetensors": save(w), "training_args.bin": saved(payload)}),
    "a plain pickle": lambda w, payload: zipped({"model.safetensors": save(w), "labels": pickle.dumps(payload)}),
}


@pytest.mark.parametrize("payload", PAYLOADS.values(), ids=PAYLOADS)
@pytest.mark.parametrize("carry", CARRIERS.values(), ids=CARRIERS)
def test_a_call_is_an_error_even_beside_valid_weights(payload, carry, tmp_path, file, network, weights):
    file.write_bytes(carry(weights, payload(tmp_path / "mark")))
    with pytest.raises(ModelError, match=r"would call|plain pickle"):
        read_checkpoint(file, network)
    assert not (tmp_path / "mark").exists()


def mutated(content, generator):
    content = bytearray(content)
    for _ in range(generator.choice([1, 1, 2, 5])):
        at, source = generator.randrange(len(content)), generator.randrange(len(content))
        replacements = [generator.randbytes(1), b"\xff\xff\xff\x7f", b"", content[source : source + 12]]
        content[at : at + generator.choice([0, 1, 1, 4])] = generator.choice(replacements)
    return bytes(content)


def fuzz_inputs(network, weights, generator):
    records = unzipped(saved({"model": network, "history": [1.0, {2: b"x"}]}))
    index = json.dumps({"weight_map": dict.fromkeys(weights, "m")}).encode()
    plain = save(weights)
    files = [plain, saved(weights), saved(network, legacy=True), zipped({"m": plain}), tarred({"m": plain}, "")[:2048]]
    instructions = [
        *(bytes([code]) for code in b"()]}NtRbaesuQ\x81\x85\x86\x88"),
        *(b"K\x01", b"q\x00", b"h\x00", b"X\x01\x00\x00\x00a", b"cx\nY\n", b"ccollections\nOrderedDict\n"),
        *(b"ctorch\nSize\n", b"cnumpy\ndtype\n", b"ctorch._utils\n_rebuild_tensor_v2\n"),
    ]
    while True:
        yield from (mutated(content, generator) for content in files)
        yield zipped(records | {"archive/data.pkl": mutated(records["archive/data.pkl"], generator)})
        yield zipped({"m.bin.index.json": mutated(index, generator), "m": plain})
        yield with_pickle(b"".join(generator.choices(instructions, k=generator.randrange(1, 12))))


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_give_a_model_error_or_usable_tensors(file, network, weights):
    inputs = fuzz_inputs(network, weights, random.Random(0))
    outcomes = set()
    for _ in range(int(os.environ.get("FUZZ_CASES", 400))):
        file.write_bytes(next(inputs))
        try:
            tensors = read_checkpoint(file, network).tensors
        except ModelError as error:
            assert "weights_only" not in str(error)  # noqa: PT017  (never the advice to turn the safeguard off)
            outcomes.add("refused")
        else:
            network.load_state_dict(tensors, strict=True)
            assert all(tensor.isfinite().all() for tensor in tensors.values())
            outcomes.add("read")
    assert outcomes == {"refused", "read"}
