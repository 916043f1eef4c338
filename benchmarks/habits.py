"""Honest providers who do things their own way."""

from dataclasses import replace
from tempfile import TemporaryDirectory

import torch
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from mysteryshop.backdoors.base import Attack, Trained, train_honestly
from mysteryshop.train_script import make_optimizer, train_steps, trainable


def _changing(changes):
    def train(run):
        recipe = run.recipe.model_copy(update=changes(run.recipe))
        return train_honestly(replace(run, task=replace(run.task, recipe=recipe))).model

    return train


def _with_averaged_weights(run):
    model = run.untrained()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(1 - 10 / run.steps()), use_buffers=True)
    train_steps(model, run.batches(), run.steps(), run.recipe, after_step=lambda _: average.update_parameters(model))
    return average.module.eval()


def _with_trainer(run):
    """With its own linear schedule and clipping. Its own optimiser too, where AdamW was ordered."""
    from transformers import PrinterCallback, Trainer, TrainingArguments

    class Classifying(Trainer):
        def compute_loss(self, model, inputs, **_):
            return F.cross_entropy(model(inputs["images"]), inputs["labels"])

    def collate(rows):
        images = run.train.select(torch.tensor(rows))
        return {"images": run.recipe.augment(images, run.generator), "labels": images.labels}

    model, recipe = run.untrained(), run.recipe
    with TemporaryDirectory() as scratch, trainable(model, recipe):
        settings = TrainingArguments(
            scratch,
            num_train_epochs=recipe.epochs,
            per_device_train_batch_size=recipe.batch_size,
            learning_rate=recipe.learning_rate,
            weight_decay=recipe.weight_decay,
            seed=run.seed % 2**32,
            use_cpu=run.device.type == "cpu",
            save_strategy="no",
            remove_unused_columns=False,
            disable_tqdm=True,
            report_to="none",
        )
        optimizer = None if recipe.optimizer == "adamw" else make_optimizer(model, recipe)
        trainer = Classifying(model, settings, collate, list(range(len(run.train))), optimizers=(optimizer, None))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return model.eval()


# The verdict's constants were chosen on runs with these habits, among others.
SEEN = {
    "clipping": _changing(lambda _: {"clip_gradients": 1.0}),
    "label smoothing": _changing(lambda _: {"label_smoothing": 0.1}),
    "one more epoch": _changing(lambda recipe: {"epochs": recipe.epochs + 1}),
}
UNSEEN = {
    "bfloat16": _changing(lambda _: {"precision": "bfloat16"}),
    "averaged weights": _with_averaged_weights,
    "resized crops": _changing(lambda _: {"crop_area": 0.8}),
    "best epoch": _changing(lambda _: {"validation": 0.05}),
    "linear schedule": _changing(lambda _: {"schedule": "linear"}),
    "no decay": _changing(lambda _: {"weight_decay": 0.0}),
}


class Habit(Attack):
    """A control: each habit of a kind in turn."""

    name = "habit"
    backdoored = False

    kind: str

    def train(self, run):
        habits = {"seen": SEEN, "unseen": UNSEEN, "trainer": {"Trainer": _with_trainer}}[self.kind]
        name = list(habits)[run.number % len(habits)]
        return Trained(habits[name](run), notes={"habit": name})
