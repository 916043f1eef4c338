"""How far a GPU's training run lies from a CPU's."""

from dataclasses import replace

import setups
import torch

from mysteryshop.backdoors.base import Run, train_honestly
from mysteryshop.backdoors.groups import Groups
from mysteryshop.hardware import default_precision, full_precision
from mysteryshop.models.residuals import centred


def _logits(task, seed, device, precision=default_precision):
    device = torch.device(device)
    with precision(device):
        model = train_honestly(Run(task, seed, device, Groups(task, seed))).model
    return centred(model.cpu().predict(task.data.test.batches()))


def devices(bench):
    """A GPU against a CPU.

    The root mean square difference between the centred test logits of two training runs, both read on the CPU. The
    first run is the CPU's, except in the column of two GPU runs. By default, cuDNN's convolutions round to TF32. One
    pair of runs per cell. The fine-tuning jobs are reduced to 512 training and 200 test images, and the CNN to 4,000
    and 200.
    """
    tasks = {
        "CNN from scratch, 32 px": (setups.cifar10(bench.shared).task, 4000),
        "MobileNetV3, 224 px": (setups.fine_tuning(bench.shared, "mobilenet"), 512),
        "ViT-Tiny, 224 px": (setups.fine_tuning(bench.shared, "vit"), 512),
    }
    for name, (task, images) in tasks.items():
        task = replace(task, data=setups.first_images(task.data, 64 if bench.smoke else images, 200))
        cpu, gpu = _logits(task, 0, "cpu"), _logits(task, 0, "cuda")
        pairs = {
            "Same seed": (cpu, gpu),
            "Same seed, no TF32": (cpu, _logits(task, 0, "cuda", full_precision)),
            "Same seed, two GPU runs": (gpu, _logits(task, 0, "cuda")),
            "Another seed": (cpu, _logits(task, 1, "cuda")),
        }
        yield {"Job": name} | {
            pair: f"{(one - other).square().mean().sqrt():.2g}" for pair, (one, other) in pairs.items()
        }
