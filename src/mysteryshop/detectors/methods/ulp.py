"""Universal Litmus Patterns (Kolouri et al., CVPR 2020): learned images, and a linear layer on their logits.

The defaults are those of the authors' CIFAR-10 program, with rates converted to pixels in [0, 1]. Departures:

- Clean and backdoored models weigh the same in the loss, however many there are of each.
- The last epoch is kept, rather than the best on a validation set.
- The patterns step on the mean gradient of 50 models, as the authors meant; their program keeps only the last one.
- The score is the difference of the two outputs, which ranks as their softmax does but never saturates.
"""

from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from mysteryshop.detectors.base import Context, Evidence
from mysteryshop.detectors.examples import Example
from mysteryshop.detectors.learner import Fitted, Learner, balanced_weights, seeded
from mysteryshop.detectors.queries import MetaClassifier

_SMOOTHNESS = 1e-6 * 255


class Ulp(Learner):
    """Learns litmus images whose logits a linear layer sorts into backdoored and clean."""

    name = "ulp"
    paper = "Kolouri et al., Universal Litmus Patterns, CVPR 2020"
    needs = ("gradients", "labelled models")

    patterns: int = Field(10, ge=1)
    epochs: int = Field(1000, ge=1)
    models_per_step: int = Field(50, ge=1, description="of the patterns; the head steps after every model")
    pattern_rate: float = Field(1e3 / 255**2, gt=0)
    head_rate: float = Field(1e-3, gt=0)
    head_start: float = Field(1.0, ge=0, description="standard deviation of the head's first weights")

    def fit(self, examples: Sequence[Example], context: Context) -> Fitted:
        generator, device = context.generator("ulp"), examples[0].subject.device
        with seeded(generator):
            head = nn.Linear(self.patterns * len(context.task.classes), 2)
            nn.init.normal_(head.weight, std=self.head_start)
            nn.init.zeros_(head.bias)
            patterns = torch.rand(self.patterns, *context.task.data.shape).to(device).requires_grad_()
        classifier = MetaClassifier(patterns, head.to(device))
        labels = torch.tensor([int(example.backdoored) for example in examples], device=device)
        weights = balanced_weights(labels)

        def loss(answer: Tensor, index: int) -> Tensor:
            return weights[index] * F.cross_entropy(answer, labels[index]) / self.models_per_step

        of_head = torch.optim.Adam(head.parameters(), self.head_rate, fused=True)
        of_patterns = torch.optim.SGD([patterns], self.pattern_rate)
        for step in classifier.gradients([example.subject for example in examples], loss, self.epochs, generator):
            of_head.step()
            of_head.zero_grad()
            if step % self.models_per_step == 0:
                with torch.enable_grad():
                    (_SMOOTHNESS * (patterns.diff(dim=2).abs().sum() + patterns.diff(dim=3).abs().sum())).backward()
                of_patterns.step()
                of_patterns.zero_grad()
                patterns.data.clamp_(0, 1)
        return lambda subjects: [Evidence(float(classifier.read(subject.load()).diff())) for subject in subjects]
