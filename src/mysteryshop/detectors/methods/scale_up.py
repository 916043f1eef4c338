"""SCALE-UP (Guo et al., ICLR 2023): an input with a trigger keeps its label when all its pixels are amplified.

The factors and the threshold are those of BackdoorBox, the authors' second implementation. Their first is
`smallest=1,step=1,noise=0.02`. Departures:

- It was designed for inputs. A model's score is an aggregate over probes, as in Berta et al. (2025).
- This is the data-free variant. BackdoorBox's other one standardises all scores alike, which changes no ranking.
  The paper is believed to do so per class; we could not check that, and leave it out.

Images that are nearly black and white, such as handwritten digits, hardly change when amplified: it fails on them.
"""

from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from mysteryshop.detectors.base import Context
from mysteryshop.detectors.per_input import InputDetector
from mysteryshop.models.classifier import Classifier

_FLAGGED_SHARE = 0.5


class ScaleUp(InputDetector):
    """Scores an input by the share of amplifications under which it keeps its label."""

    name = "scale-up"
    paper = "Guo et al., SCALE-UP, ICLR 2023"

    smallest: int = Field(3, ge=1, description="factor")
    largest: int = Field(11, ge=2, description="factor")
    step: int = Field(2, ge=1, description="between factors")
    noise: float = Field(0.0, ge=0, le=1, description="at most this much is first added to each pixel")

    @model_validator(mode="after")
    def _check_factors(self) -> Self:
        if self.smallest > self.largest:
            raise ValueError("'smallest' must not exceed 'largest'.")
        return self

    def flag_inputs(self, scores: Tensor, clean_scores: Tensor) -> Tensor:
        return scores >= _FLAGGED_SHARE

    def _score(self, model: Classifier, batch: Tensor, context: Context) -> Tensor:
        batch = batch + self.noise * torch.rand(batch.shape[1:], generator=context.generator("scale-up"))
        factors = [1, *range(self.smallest, self.largest + 1, self.step)]
        labels = torch.stack([model.predict([(factor * batch).clamp(0, 1)]).argmax(1) for factor in factors])
        return (labels[1:] == labels[0]).float().mean(0)
