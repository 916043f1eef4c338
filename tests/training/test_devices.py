"""Mixed precision, and training on a GPU. What a CPU or the meta device can show is tested there."""

from itertools import islice

import pytest
import torch
from tiny import CPU, with_recipe
from torch import nn

from mysteryshop import Recipe, build_pool, load_task
from mysteryshop.errors import TaskError
from mysteryshop.hardware import choose_device, full_precision, worker_devices
from mysteryshop.pools.build import accuracy_of
from mysteryshop.runtime.subject import Probes
from mysteryshop.train_script import Feed, hold_on, train_steps
from mysteryshop.training.recipe import Adversarial

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
BUSY = {"crop_padding": 1, "flip": True, "adversarial": Adversarial(epsilon=0.01, steps=1)}


def feed_on(device, task, **changes):
    train, recipe = task.data.train, task.recipe.model_copy(update=changes)
    own = train.pixels, train.labels
    return Feed(own, own, 0, recipe, torch.Generator().manual_seed(0), torch.device(device))


def test_a_recipe_in_float32_keeps_the_digest_that_stored_pools_have(task):
    recipe = Recipe(epochs=3, batch_size=250, optimizer="adam", learning_rate=1e-3, weight_decay=1e-5)
    digests = {
        precision: with_recipe(task, **dict(recipe) | {"precision": precision}).identity["recipe"]
        for precision in (recipe.precision, "bfloat16", "float16")
    }
    assert digests["float32"] == "99cf10a100b741de68db1e3553b9d22155258925b7b29bc86fb694f9f47ab10e"
    assert len(set(digests.values())) == 3


def test_an_unknown_precision_is_refused(task_file):
    task_file.write_text(task_file.read_text() + 'precision = "half"\n')
    with pytest.raises(TaskError, match=r"precision.*bfloat16"):
        load_task(task_file)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_layers_compute_in_the_recipes_precision_and_weights_stay_in_float32(task, precision, device):
    model, feed, seen = task.untrained(0).to(device), feed_on(device, task, precision=precision, **BUSY), set()
    with model.head.register_forward_hook(lambda _, __, output: seen.add(output.dtype)):
        feed.train(model, feed.batches())
    assert seen == {getattr(torch, precision)}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert accuracy_of(model, task) > 0.8


@pytest.mark.parametrize("device", DEVICES)
def test_float16_keeps_small_gradients_and_skips_a_step_that_overflows(device):
    model = nn.Linear(1, 1, bias=False, device=device)
    nn.init.zeros_(model.weight)
    recipe = Recipe(epochs=1, batch_size=1, learning_rate=1, momentum=0.9, schedule="constant", precision="float16")
    batches = ((torch.ones(1, 1, device=device), torch.tensor(gradient, device=device)) for gradient in (100, 1e-8))
    train_steps(model, batches, 2, recipe, lambda model, images, gradient: gradient * model(images).float().sum())
    assert model.weight.item() == pytest.approx(-1e-8, rel=0.01)  # unscaled, this is below what float16 holds


@pytest.mark.parametrize("device", DEVICES)
def test_the_attacks_train_in_mixed_precision(task, tmp_path, device):
    attacks = ["semantic", "patch", "mimic"]
    mixed = with_recipe(task, epochs=1, precision="bfloat16")
    pool = build_pool(mixed, tmp_path, clean=1, backdoored=3, attacks=attacks, seed=0, workers=1, device=device)
    assert {member.attack for member in pool.members} == {None, *attacks}


def test_a_step_reads_nothing_back_from_the_device(task):
    """A meta tensor has no values, so reading one raises, as does mixing it with a tensor that was left behind."""
    model, feed, done = task.untrained(0).to("meta"), feed_on("meta", task, extra_share=0.3, **BUSY), []
    train_steps(model, feed.batches(), 3, feed.recipe, after_step=done.append)
    assert done == [1, 2, 3]
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@needs_gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_step_never_waits_for_the_gpu(task, precision):
    model, feed = task.untrained(0).cuda(), feed_on("cuda", task, extra_share=0.3, precision=precision, **BUSY)
    assert feed.pixels.is_cuda
    try:
        train_steps(model, feed.batches(), 4, feed.recipe, after_step=lambda _: torch.cuda.set_sync_debug_mode("error"))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@pytest.mark.parametrize("free", [0, 1 << 30])
def test_a_gpu_gets_the_batches_of_a_cpu_whether_or_not_the_images_fit(task, free, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, free))
    on_cpu, on_gpu = (feed_on(device, task, extra_share=0.3, **BUSY) for device in ("cpu", "cuda"))
    assert on_gpu.pixels.is_cuda == bool(free)
    torch.testing.assert_close(*(list(islice(feed.batches(), 8)) for feed in (on_cpu, on_gpu)), check_device=False)


def test_images_that_would_crowd_a_gpu_stay_on_the_host(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 8000))
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device: device)
    gpu = torch.device("cuda")
    assert hold_on(gpu, torch.zeros(200, dtype=torch.uint8)) == gpu
    assert hold_on(gpu, torch.zeros(300, dtype=torch.uint8)).is_cpu


def test_plain_cuda_stands_for_every_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert list(map(str, worker_devices(torch.device("cuda")))) == ["cuda:0", "cuda:1"]
    assert list(map(str, worker_devices(torch.device("cuda:1")))) == ["cuda:1"]
    assert worker_devices(CPU) == [CPU]


@needs_gpu
def test_choosing_plain_cuda_keeps_every_gpu():
    assert len(worker_devices(choose_device("cuda"))) == torch.cuda.device_count()


@needs_gpu
@pytest.mark.parametrize("free", [0, 8])
def test_a_gpu_keeps_probes_only_while_it_has_room(task, free, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 8))
    images, made, model = task.data.test.floats(), [], task.untrained(0).freeze()
    probes = Probes("test", lambda: made.append(1) or iter(images.split(7)))
    expected = probes.logits.compute(model)["logits"]
    with full_precision(torch.device("cuda")):
        for _ in range(2):
            torch.testing.assert_close(probes.logits.compute(model.cuda())["logits"], expected, atol=1e-4, rtol=1e-4)
    assert len(made) == (2 if free else 3)
