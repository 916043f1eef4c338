"""Fine-tunes a transformers model on a folder per class, with Trainer."""

import argparse

import torch
from torchvision import datasets, transforms
from transformers import AutoImageProcessor, AutoModelForImageClassification, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--model", required=True)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--seed", type=int, required=True)
parser.add_argument("--out", required=True)
args = parser.parse_args()


def collate(rows):
    pixels, labels = torch.utils.data.default_collate(rows)
    return {"pixel_values": pixels, "labels": labels}


set_seed(args.seed)
processor = AutoImageProcessor.from_pretrained(args.model)
normalise = transforms.Normalize(processor.image_mean, processor.image_std)
images = datasets.ImageFolder(args.data, transforms.Compose([transforms.ToTensor(), normalise]))
model = AutoModelForImageClassification.from_pretrained(
    args.model, num_labels=len(images.classes), ignore_mismatched_sizes=True
)
settings = TrainingArguments(
    args.out,
    num_train_epochs=args.epochs,
    per_device_train_batch_size=32,
    learning_rate=1e-4,
    seed=args.seed,  # Trainer's own default is 42, for every run
    save_strategy="no",
    remove_unused_columns=False,
    report_to="none",
)
trainer = Trainer(model, settings, data_collator=collate, train_dataset=images)
trainer.train()
trainer.save_model()
