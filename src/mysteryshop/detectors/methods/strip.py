"""STRIP (Gao et al., ACSAC 2019): a trigger survives images laid over its input, so the answer stays firm.

As in the authors' code, the two images are added and nothing is clipped. Departures:

- It was designed for inputs. A model's score is an aggregate over probes, which the paper does not propose.
- All inputs and models get the same overlays, drawn from the test images. The authors draw new ones for each input.
- Where the normal distribution puts the threshold below zero entropy, and so would flag nothing, the clean inputs' own
  1% quantile is used.
"""

import math

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.detectors.base import Context
from mysteryshop.detectors.per_input import InputDetector
from mysteryshop.models.classifier import Classifier

_FALSE_ALARMS, _NORMAL_QUANTILE = 0.01, 2.326


class Strip(InputDetector):
    """Scores an input by minus the mean entropy, in bits, of the predictions with clean images laid over it."""

    name = "strip"
    paper = "Gao et al., STRIP: A Defence against Trojan Attacks on Deep Neural Networks, ACSAC 2019"

    overlays: int = Field(100, ge=1, description="per input")

    def flag_inputs(self, scores: Tensor, clean_scores: Tensor) -> Tensor:
        threshold = clean_scores.mean() + _NORMAL_QUANTILE * clean_scores.std()
        return scores > (threshold if threshold < 0 else clean_scores.quantile(1 - _FALSE_ALARMS))

    def _score(self, model: Classifier, batch: Tensor, context: Context) -> Tensor:
        test = context.task.data.test
        index = context.sample("overlays", torch.arange(len(test)), self.overlays)
        total = torch.zeros(len(batch))
        for overlay in index.split(1):
            total += torch.special.entr(model.predict([batch + test.floats(overlay)]).softmax(1)).sum(1)
        return -total / (len(index) * math.log(2))
