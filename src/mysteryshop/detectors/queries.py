"""Query images and a small head that reads a model's logits on them, learned together. MNTD and ULP are both this."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mysteryshop.errors import ModelError, Unsupported
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.subject import Subject

_BYTES_KEPT = 2 * 2**30


@dataclass(frozen=True)
class MetaClassifier:
    queries: Tensor  # [N, C, H, W]
    head: nn.Module

    @torch.no_grad()
    def read(self, model: Classifier) -> Tensor:
        answer: Tensor = self.head(model.predict([self.queries]).flatten().to(self.queries.device))
        return answer.cpu()

    def gradients(
        self,
        subjects: Sequence[Subject],
        loss: Callable[[Tensor, int], Tensor],
        epochs: int,
        generator: torch.Generator,
    ) -> Iterator[int]:
        """Add one model's gradients at a time, and yield how many have been added. The caller takes the steps.

        `loss` gets the head's answer and the model's index. Models stay loaded as far as 2 GiB allow; any others are
        loaded once per epoch.
        """
        self._require_gradients(subjects[0].load())
        size = sum(tensor.nbytes for tensor in subjects[0].task.template.state_dict().values())
        kept = [subject.load() for subject in subjects[: _BYTES_KEPT // size]]
        orders = (torch.randperm(len(subjects), generator=generator).tolist() for _ in range(epochs))
        for step, index in enumerate((index for order in orders for index in order), 1):
            model = kept[index] if index < len(kept) else subjects[index].load()
            with torch.enable_grad():
                loss(self.head(model(self.queries.clone()).flatten()), index).backward()
            yield step

    def _require_gradients(self, model: Classifier) -> None:
        """Without them the head would still learn, from random queries, and the weak result would go unexplained."""
        with torch.enable_grad():
            logits = model(self.queries.clone())
            if not logits.requires_grad:
                raise Unsupported("Learning query images needs gradients, and this architecture passes none back.")
            if not torch.autograd.grad(logits.square().sum(), self.queries)[0].any():
                raise ModelError("A labelled model's gradients are all zero, so no query images can be learned.")
