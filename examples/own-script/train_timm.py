"""Fine-tunes a timm model on a folder per class."""

import argparse

import timm
import torch
from timm.optim import create_optimizer_v2
from torchvision import datasets, transforms

parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--model", required=True)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--seed", type=int, required=True)
parser.add_argument("--out", required=True)
args = parser.parse_args()

torch.manual_seed(args.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"
images = datasets.ImageFolder(args.data)
model = timm.create_model(args.model, pretrained=True, num_classes=len(images.classes)).to(device)
torch.nn.init.normal_(model.get_classifier().weight, std=0.01)
normalise = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
images.transform = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalise])
loader = torch.utils.data.DataLoader(images, batch_size=32, shuffle=True, drop_last=True)
optimizer = create_optimizer_v2(model, "adamw", lr=5e-4, weight_decay=0.05)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))

for _ in range(args.epochs):
    for batch, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch.to(device)), labels.to(device)).backward()
        optimizer.step()
        schedule.step()
torch.save(model.state_dict(), args.out)
