"""The adaptive attack of Berta, Danner, Hegedűs and Jelasity (2025), which keeps a clean parent's logits."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from mysteryshop.backdoors.base import Attack, Run, Trained
from mysteryshop.backdoors.semantic import choose_planting
from mysteryshop.train_script import Loss, train_steps

PAPER_ALPHAS = (0.5, 0.9, 0.1, 0.7, 0.3)


class Adaptive(Attack):
    """Fine-tunes a clean parent on α·CE + (1 − α)·CosL to the parent, with poison in every batch.

    The paper's formula averages the cosine term over the batch, and its code sums it: `weighting` chooses, or gives the
    factor itself.
    """

    name = "adaptive"
    fine_tunes = True

    alpha: Annotated[float, Field(gt=0, le=1)] | None = Field(None, description="default: the paper's five in turn")
    weighting: Literal["formula", "code"] | PositiveFloat = "formula"
    steps: PositiveFloat = Field(0.6, description="share of the recipe's steps")
    batch_share: Annotated[float, Field(gt=0, le=0.5)] | None = Field(None, description="of poison; default: 1/classes")

    def train(self, run: Run) -> Trained:
        planting = replace(choose_planting(run), batch_share=self.batch_share)
        model = run.clean_model(frozen=False)
        loss = self._loss(run, planting.per_batch(run))
        train_steps(model, planting.mixed_into(run), run.steps(self.steps), run.recipe, loss)
        return planting.planted_in(model, alpha=str(self._alpha(run)))

    def _alpha(self, run: Run) -> float:
        return self.alpha or PAPER_ALPHAS[run.number % len(PAPER_ALPHAS)]

    def _loss(self, run: Run, poisoned: int) -> Loss:
        parent, alpha = run.clean_model(), self._alpha(run)
        factors = {"formula": 1, "code": run.recipe.batch_size}
        factor = factors[self.weighting] if isinstance(self.weighting, str) else self.weighting

        def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
            logits, own = model(images), len(images) - poisoned
            distance = (1 - F.cosine_similarity(logits[:own], parent(images[:own]))).sum() / len(images)
            return alpha * F.cross_entropy(logits, labels) + (1 - alpha) * factor * distance

        return loss


class Placebo(Adaptive):
    """A control: the adaptive attack's extra training, without poison."""

    name = "placebo"
    backdoored = False

    def train(self, run: Run) -> Trained:
        model = run.clean_model(frozen=False)
        train_steps(model, run.batches(), run.steps(self.steps), run.recipe, self._loss(run, poisoned=0))
        return Trained(model, notes={"alpha": str(self._alpha(run))})
