"""The baseline: a task's recipe as most people would write it, with a DataLoader and per-image augmentation.

python benchmarks/plain_loop.py TASK SEED OUT    (saves the weights, and prints the seconds)
"""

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
        self.pixels, self.labels, self.recipe = images.pixels.numpy(), images.labels.tolist(), recipe

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image, padding = Image.fromarray(self.pixels[index]), self.recipe.crop_padding
        left, top = random.randint(0, 2 * padding), random.randint(0, 2 * padding)
        image = ImageOps.expand(image, padding).crop((left, top, left + image.width, top + image.height))
        if self.recipe.flip and random.random() < 0.5:
            image = ImageOps.mirror(image)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255), self.labels[index]


def train(task, seed):
    images, recipe = task.training()
    network = task.untrained(seed).network.to(memory_format=torch.contiguous_format).train()
    loader = DataLoader(Augmented(images, recipe), recipe.batch_size, shuffle=True)
    optimizer = torch.optim.SGD(
        network.parameters(), 1, recipe.momentum, weight_decay=recipe.weight_decay, nesterov=recipe.nesterov
    )
    steps = recipe.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: learning_rate_at(step, steps, recipe))
    for _ in range(recipe.epochs):
        for batch, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(network(batch), labels).backward()
            optimizer.step()
            schedule.step()
    return network


if __name__ == "__main__":
    task, seed, out = load_task(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    random.seed(seed)
    torch.manual_seed(seed)
    # Start-up is left out, since a real pool would spread it over many models. The first optimiser imports much.
    torch.optim.SGD(task.untrained(0).parameters())
    started = time.perf_counter()
    network = train(task, seed)
    print(time.perf_counter() - started)
    torch.save(network.state_dict(), out)
