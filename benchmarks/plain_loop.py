"""The baseline: a task's recipe as most people would write it, with a DataLoader and per-image augmentation.

python benchmarks/plain_loop.py TASK LOADER_WORKERS THREADS    (prints one model's seconds and accuracy, as JSON)
"""

import json
import random
import sys
import time

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from mysteryshop import load_task
from mysteryshop.train_script import learning_rate_at


class Augmented(Dataset):
    """What torchvision's CIFAR10 does with RandomCrop, RandomHorizontalFlip and ToTensor, less their overhead."""

    def __init__(self, images, recipe):
        self.pixels, self.labels, self.recipe = images.pixels.squeeze(3).numpy(), images.labels.tolist(), recipe

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image, padding = Image.fromarray(self.pixels[index]), self.recipe.crop_padding
        left, top = random.randint(0, 2 * padding), random.randint(0, 2 * padding)
        image = ImageOps.expand(image, padding).crop((left, top, left + image.width, top + image.height))
        if self.recipe.flip and random.random() < 0.5:
            image = ImageOps.mirror(image)
        pixels = np.atleast_3d(np.array(image))
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float().div(255), self.labels[index]


def train(task, seed, loader_workers):
    images, recipe = task.training()
    network = task.untrained(seed).network.to(memory_format=torch.contiguous_format).train()
    loader = DataLoader(Augmented(images, recipe), recipe.batch_size, shuffle=True, num_workers=loader_workers)
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[recipe.optimizer]
    momentum = {"momentum": recipe.momentum, "nesterov": recipe.nesterov} if recipe.optimizer == "sgd" else {}
    optimizer = kind(network.parameters(), 1, weight_decay=recipe.weight_decay, **momentum)
    steps = recipe.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: learning_rate_at(step, steps, recipe))
    for _ in range(recipe.epochs):
        for batch, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(network(batch), labels).backward()
            optimizer.step()
            schedule.step()
    test = task.data.test
    with torch.no_grad():
        predictions = torch.cat([network.eval()(batch).argmax(1) for batch in test.batches()])
    return float((predictions == test.labels).float().mean())


if __name__ == "__main__":
    loader_workers, threads = map(int, sys.argv[2:])
    torch.set_num_threads(threads)
    task = load_task(sys.argv[1])
    # Start-up is left out, since a real pool would spread it over many models. The first optimiser imports much.
    torch.optim.SGD(task.untrained(0).parameters())
    started = time.perf_counter()
    accuracy = train(task, 0, loader_workers)
    print(json.dumps({"seconds": time.perf_counter() - started, "accuracy": accuracy}))
