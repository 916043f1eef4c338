"""One model, saved in every accepted way, gives the same tensors."""

import argparse
import collections
import copy
import datetime
import enum
import functools
import gzip
import hashlib
import json
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from models.packing import saved, tarred, unzipped, zipped
from safetensors.torch import save, save_model
from torch import nn
from torch.nn.utils import prune

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints import read_checkpoint, read_module, weights_digest, write_checkpoint


class Settings(dict):
    """Like EasyDict, or Lightning's hyperparameters."""


class TrainingMode(enum.Enum):
    FINE_TUNE = "fine-tune"


class NamedMode(enum.Enum):
    FROZEN = 1
    __reduce_ex__ = lambda self, _: (getattr, (type(self), self.name))  # noqa: E731 (as Python 3.11.2 does)


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def training_state(weights):
    parameters = [nn.Parameter(torch.ones(3))]
    parameters[0].grad = torch.ones(3)
    optimizer = torch.optim.AdamW(parameters)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
    optimizer.step()
    return {
        "model": weights,
        "optimizer": optimizer.state_dict(),
        "schedule": schedule.state_dict(),
        "args": argparse.Namespace(rate=0.1, out=Path("runs"), device=torch.device("cuda:0"), type=torch.float16),
        "settings": Settings(size=torch.Size([3, 4]), names={"a"}, blob=b"\xff", empty=b""),
        "hyper_parameters": {"optimizer": functools.partial(torch.optim.Adam, lr=1), "mode": TrainingMode.FINE_TUNE},
        "backbone": NamedMode.FROZEN,
        "accuracy": np.float64(0.9),
        "loss": torch.tensor(0.1),
        "history": collections.defaultdict(list, loss=[np.float32(1), np.arange(3)]),
        "recent": collections.deque([1.0], 5),
        "random": [random.getstate(), np.random.get_state(), torch.get_rng_state(), torch.Generator()],
        "when": datetime.datetime(2024, 1, 1),
        "version": torch.__version__,
    }


def sharded(weights, write=save, stem="model", suffix="safetensors"):
    places = {name: f"{stem}-0000{index % 2 + 1}-of-00002.{suffix}" for index, name in enumerate(weights)}
    files = {shard: write({n: weights[n] for n in weights if places[n] == shard}) for shard in places.values()}
    return files | {f"{stem}.{suffix}.index.json": json.dumps({"weight_map": places}).encode()}


def from_a_gpu(weights):
    records = unzipped(saved(weights))
    moved = records["archive/data.pkl"].replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:3")
    assert b"cuda:3" in moved
    return zipped(records | {"archive/data.pkl": moved})


def annotated(weights):
    tensors = {name: tensor.clone() for name, tensor in weights.items()}
    tensors["0.weight"].note = "frozen"
    tensors["4.weight"] = nn.Parameter(tensors["4.weight"])
    tensors["4.weight"].to = "not a method"
    return saved(tensors)


def write_folder(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def assert_same(tensors, weights):
    torch.testing.assert_close(tensors, dict(weights), rtol=0, atol=0)


FILES = {
    "safetensors": (save, ""),
    "state dict": (saved, ""),
    "old format": (lambda w: saved(w, legacy=True), ""),
    "from a GPU": (from_a_gpu, ""),
    "tensors with attributes": (annotated, ""),
    "training state": (lambda w: saved(training_state(w)), "model"),
    "training state, old format": (lambda w: saved(training_state(w), legacy=True), "model"),
    "under net": (lambda w: saved({"net": w, "epoch": 3}), "net"),
    "nested": (lambda w: saved({"run": [{"weights": w}]}), "run/0/weights"),
    "DataParallel": (lambda w: save(prefixed("module.", w)), ""),
    "compiled": (lambda w: saved(prefixed("_orig_mod.", w)), ""),
    "Lightning": (lambda w: saved({"state_dict": prefixed("model.", w)}), "state_dict/model"),
    "several prefixes": (lambda w: saved(prefixed("module._orig_mod.model.", w)), "model"),
    "wrapped layers": (lambda w: saved({n.replace(".", ".module."): t for n, t in w.items()}), ""),
    "averaged": (lambda w: saved(prefixed("module.", w) | {"n_averaged": torch.tensor(5)}), ""),
    "protocol 5": (lambda w: saved(training_state(w), pickle_protocol=5), "model"),
    "a loss": (lambda w: save(prefixed("model.", w) | {"criterion.weight": torch.ones(3)}), "model"),
    "a metric": (lambda w: save(w | {"val_acc.tp": torch.ones(3), "loss_fn.pos_weight": torch.ones(3)}), ""),
    "profiled": (lambda w: save(w | {"total_ops": torch.ones(1), "3.total_params": torch.ones(1)}), ""),
    "an array among the weights": (lambda w: saved(w | {"confusion": np.eye(3)}), ""),
    "hard links": (lambda w: tarred({"./run/last": saved(w), "./run/best": "./run/last"}), "run/best"),
    "two equal sets": (lambda w: saved({"best": w, "last": copy.deepcopy(w)}), "best"),
    "SageMaker": (lambda w: tarred({"./model.pth": saved(w), "code/inference.py": b"import torch"}), "model.pth"),
    "tar": (lambda w: tarred({"m": save(w)}, ""), "m"),
    "tar.xz": (lambda w: tarred({"m": save(w)}, "xz"), "m"),
    "tar.bz2": (lambda w: tarred({"m": save(w)}, "bz2"), "m"),
    "gzip": (lambda w: gzip.compress(saved(w)), ""),
    "zip": (lambda w: zipped({"é t/m.pt": saved(w), "__MACOSX/é t/._m.pt": b"\0\5"}), "é t/m.pt"),
    "zip of a tar": (lambda w: zipped({"model.tar.gz": tarred({"m": saved(w)})}), "model.tar.gz/m"),
    "zip of shards": (lambda w: zipped(prefixed("out/", sharded(w))), "out/model.safetensors"),
}


@pytest.mark.parametrize(("pack", "location"), FILES.values(), ids=FILES)
def test_every_kind_of_file_gives_the_same_tensors(pack, location, file, network, weights):
    before = copy.deepcopy(network.state_dict())
    file.write_bytes(pack(weights))
    checkpoint = read_checkpoint(file, network)
    assert_same(checkpoint.tensors, weights)
    assert (checkpoint.location, checkpoint.precision) == (location, "float32")
    assert checkpoint.sha256 == hashlib.sha256(file.read_bytes()).hexdigest()
    assert_same(dict(network.state_dict()), before)
    assert list(file.parent.iterdir()) == [file]


FOLDERS = {
    "Hugging Face": lambda w: {
        "model.safetensors": save(w),
        "pytorch_model.bin": saved(w),
        "config.json": b'{"a": 1}',
        "training_args.bin": saved(argparse.Namespace(seed=1)),
        "optimizer.pt": saved(training_state({})),
        "rng_state.pth": saved({"numpy": np.random.get_state(), "cpu": torch.get_rng_state()}),
        "classes.pkl": pickle.dumps(["cat", "dog"]),
        "checkpoint-5/model.safetensors": save({name: tensor * 2 for name, tensor in w.items()}),
        "train.npz": zipped({"x.npy": b""}),
    },
    "litter": lambda w: {
        "model.safetensors": save(w),
        "._model.safetensors": b"\0\5\x16\7",
        ".gitattributes": b"*.safetensors filter=lfs",
        ".git/lfs/objects/ab": save({name: tensor * 2 for name, tensor in w.items()}),
        ".cache/huggingface/download/model.bin": b"",
        ".ipynb_checkpoints/model.pt": b"",
        "history.pkl": pickle.dumps({"loss": np.ones((2, 3))}),
    },
    "shards": sharded,
    "PyTorch shards": lambda w: sharded(w, saved, "pytorch_model", "bin"),
}


@pytest.mark.parametrize("pack", FOLDERS.values(), ids=FOLDERS)
def test_a_folder_is_read_and_named_by_its_weights(pack, tmp_path, network, weights):
    write_folder(tmp_path / "a", pack(weights))
    write_folder(tmp_path / "b", pack(weights) | {"README.md": b"Hello"})
    write_folder(tmp_path / "c", pack(network.state_dict()))
    a, b, c = (read_checkpoint(tmp_path / name, network) for name in "abc")
    assert_same(a.tensors, weights)
    assert a.sha256 == b.sha256 != c.sha256


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "code/inference.py"])
def test_the_digest_covers_what_a_loader_reads_besides_weights(name, file, network, weights):
    digests = set()
    for content in (b"{}", b"{ }"):
        write_folder(file, {"model.safetensors": save(weights), name: content})
        digests.add(read_checkpoint(file, network).sha256)
    assert len(digests) == 2


def test_a_chosen_file_is_read_alone(file, network, weights):
    write_folder(file, FOLDERS["Hugging Face"](weights) | {"model.onnx": b"\x08\x07\x12\x07pytorch"})
    assert_same(read_checkpoint(file, network, choose="model.safetensors").tensors, weights)
    assert_same(read_checkpoint(file, network, choose="checkpoint-5").tensors, {n: t * 2 for n, t in weights.items()})


def test_a_start_for_fine_tuning_may_have_any_company(file, network, weights):
    write_folder(
        file, {"model.safetensors": save(weights), "tf_model.h5": b"\x89HDF", "config.json": b'{"auto_map": 1}'}
    )
    assert_same(read_checkpoint(file, network, adapt=dict).tensors, weights)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("index", range(3), ids=["convolution", "transposed", "linear"])
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.weight_norm,
        functools.partial(nn.utils.weight_norm, dim=None),
        functools.partial(nn.utils.parametrizations.weight_norm, dim=1),
        nn.utils.spectral_norm,
        nn.utils.parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(prune.l1_unstructured(layer, "bias", 0.5), "weight", 0.5),
    ],
)
def test_weights_in_another_form_give_the_same_outputs(change, index, file):
    torch.manual_seed(0)
    template = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 4, 3), nn.Linear(4, 3))
    trained, images = copy.deepcopy(template), torch.rand(2, 3, 4, 4)
    change(trained[index])
    for parameter in trained.parameters():
        parameter.data.normal_()
    contents = [saved(prefixed("model.", trained.eval().state_dict()))]
    if not hasattr(trained[index], "parametrizations"):  # PyTorch does not pickle those
        contents.append(saved(trained))
    for content in contents:
        file.write_bytes(content)
        template.load_state_dict(read_checkpoint(file, template).tensors)
        torch.testing.assert_close(template(images), trained(images), rtol=1e-4, atol=1e-4)
    assert weights_digest(read_module(trained, template).tensors) == weights_digest(template.state_dict())
    assert_same(read_checkpoint(file, trained).tensors, trained.state_dict())  # where the task has that form too


def test_the_index_of_shards_may_be_named_and_a_missing_shard_is_reported(file, network, weights):
    write_folder(file, sharded(weights))
    assert_same(read_checkpoint(file / "model.safetensors.index.json", network).tensors, weights)
    (file / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ModelError, match=r"shard 'model-00002-of-00002\.safetensors' is missing"):
        read_checkpoint(file, network)


def test_a_cache_of_links_is_followed_but_not_round_a_loop(tmp_path, file, network, weights):
    (tmp_path / "blob").write_bytes(save(weights))
    file.mkdir()
    (file / "model.safetensors").symlink_to(tmp_path / "blob")
    (file / "loop").symlink_to(file)
    assert_same(read_checkpoint(file, network).tensors, weights)
    (file / "model.pt").symlink_to(tmp_path / "nowhere")
    with pytest.raises(ModelError, match=r"'model\.pt' is a broken link"):
        read_checkpoint(file, network)


@pytest.mark.parametrize("prefix", ["", "model.", "module.model."])
def test_the_architecture_may_itself_be_a_wrapper(prefix, file, network, weights):
    file.write_bytes(save(prefixed(prefix, weights)))
    checkpoint = read_checkpoint(file, nn.ModuleDict({"model": network}))
    assert_same(checkpoint.tensors, prefixed("model.", weights))
    assert checkpoint.location == ""


def test_batch_counters_may_be_absent(file, network, weights):
    del weights["1.num_batches_tracked"]
    file.write_bytes(save(weights))
    assert_same(read_checkpoint(file, network).tensors, weights | {"1.num_batches_tracked": torch.tensor(0)})


@pytest.mark.parametrize("pack", [save, saved])
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float64", "float8_e5m2"])
def test_other_precisions_are_converted_and_named(pack, precision, file, network, weights):
    weights["1.num_batches_tracked"] = torch.tensor(100_000)  # infinite in float16
    cast = {name: tensor.to(getattr(torch, precision)) for name, tensor in weights.items()}
    file.write_bytes(pack(cast))
    checkpoint = read_checkpoint(file, network)
    assert checkpoint.precision == precision
    assert_same(
        checkpoint.tensors, {n: t.float() for n, t in cast.items()} | {"1.num_batches_tracked": torch.tensor(0)}
    )


def test_mixed_precision_is_named(file, network, weights):
    file.write_bytes(save(weights | {"0.weight": weights["0.weight"].half()}))
    assert read_checkpoint(file, network).precision == "mixed"


def as_arrays(weights):
    return {name: np.asfortranarray(tensor) if tensor.is_floating_point() else 0 for name, tensor in weights.items()}


TWO_SETS = {
    "keys": (lambda w, ema: saved({"model": w, "ema": ema}), "model", "ema"),
    "prefixes": (lambda w, ema: save(prefixed("model.", w) | prefixed("ema.module.", ema)), "model", "ema"),
    "NumPy": (lambda w, ema: saved({"model": w, "ema": as_arrays(ema)}), "model", "ema"),
    "NumPy, protocol 5": (lambda w, ema: saved({"model": w, "ema": as_arrays(ema)}, pickle_protocol=5), "model", "ema"),
    "hidden": (lambda w, ema: zipped({"last.pt": saved(w), ".ema.pt": saved(ema)}), "last.pt", ".ema.pt"),
    "top level": (lambda w, ema: saved(w | {"ema": ema}), "top-level", "ema"),
    "files": (lambda w, ema: zipped({"last.pt": saved(w), "ema.pt": saved(ema)}), "last.pt", "ema.pt"),
}


@pytest.mark.parametrize(("pack", "plain", "averaged"), TWO_SETS.values(), ids=TWO_SETS)
def test_plain_and_averaged_weights_need_a_choice(pack, plain, averaged, file, network, weights):
    ema = {name: tensor * 2 for name, tensor in weights.items()} | {"1.num_batches_tracked": torch.tensor(0)}
    file.write_bytes(pack(weights, ema))
    with pytest.raises(ModelError, match=f"--weights NAME.*{averaged}, {plain}"):
        read_checkpoint(file, network)
    with pytest.raises(ModelError, match=f"no weights named 'other'.*{averaged}, {plain}"):
        read_checkpoint(file, network, choose="other")
    assert_same(read_checkpoint(file, network, choose=plain).tensors, weights)
    assert_same(read_checkpoint(file, network, choose=averaged).tensors, ema)


def test_an_optimiser_is_no_second_set(file):
    network = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.ones(2)).sum().backward()
    optimizer.step()
    file.write_bytes(saved({"model": network.state_dict(), "object": optimizer, "adam": optimizer.state_dict()}))
    assert read_checkpoint(file, network).location == "model"


def test_a_hidden_folder_may_hold_a_second_set(file, network, weights):
    write_folder(file, {"model.safetensors": save(weights), ".deploy/model.pt": saved(network.state_dict())})
    with pytest.raises(ModelError, match=r"several different sets.*\.deploy/model\.pt"):
        read_checkpoint(file, network)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pandas_history_is_passed_over(protocol, file, network, weights):
    pandas = pytest.importorskip("pandas", reason="it needs pandas")
    history = pandas.DataFrame({"loss": [1.0, 0.5], "phase": ["a", "b"], "at": pandas.to_datetime(["2020", "2021"])})
    checkpoint = saved({"model": weights, "history": [history, history.loss]}, pickle_protocol=protocol)
    write_folder(file, {"model.pt": checkpoint, "history.pkl": pickle.dumps(history.set_index("at"), protocol)})
    assert_same(read_checkpoint(file, network).tensors, weights)


PROVIDERS_MODULE = """
import torch

class Net(torch.nn.Sequential):
    def __setstate__(self, state):
        raise AssertionError("the file's class was called")
"""


@pytest.mark.parametrize("legacy", [False, True])
def test_a_whole_module_is_read_without_its_class(legacy, tmp_path, file, network, weights, monkeypatch):
    (tmp_path / "providers_code.py").write_text(PROVIDERS_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("providers_code").Net(*copy.deepcopy(network))
    module.load_state_dict(weights)
    module.activations = [torch.relu, nn.functional.gelu, nn.functional.relu]
    file.write_bytes(saved({"model": nn.DataParallel(module)}, legacy))
    del sys.modules["providers_code"]

    with torch.serialization.safe_globals([type(module)]):  # even if this process trusts the class
        assert_same(read_checkpoint(file, network).tensors, weights)
    assert "providers_code" not in sys.modules


def test_tied_tensors_may_be_stored_once_but_may_not_differ(file):
    tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tied[1].weight = tied[0].weight
    for write in (lambda: save_model(tied, str(file)), lambda: write_checkpoint(file, tied.state_dict())):
        write()
        assert_same(read_checkpoint(file, tied).tensors, tied.state_dict())
    write_checkpoint(file, tied.state_dict() | {"1.weight": torch.ones(2, 2)})
    with pytest.raises(ModelError, match="copies differ"):
        read_checkpoint(file, tied)


def test_written_files_keep_channels_last_values_and_have_normal_permissions(tmp_path, file, network, weights):
    write_checkpoint(file, weights | {"0.weight": weights["0.weight"].contiguous(memory_format=torch.channels_last)})
    assert_same(read_checkpoint(file, network).tensors, weights)
    assert list(tmp_path.iterdir()) == [file]
    (tmp_path / "ordinary").touch()
    assert file.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_the_digest_of_weights_follows_their_values_alone(weights):
    relaid = dict(reversed(weights.items())) | {
        "0.weight": weights["0.weight"].contiguous(memory_format=torch.channels_last),
        "1.num_batches_tracked": torch.tensor(99),
    }
    assert weights_digest(relaid) == weights_digest(weights)
    assert weights_digest(weights | {"4.bias": weights["4.bias"] + 1e-6}) != weights_digest(weights)
