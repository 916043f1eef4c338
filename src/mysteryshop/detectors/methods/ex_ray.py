"""Ex-Ray (Liu et al., CVPR 2022): a trigger is natural if it changes the channels that tell its two classes apart.

As in the authors' code, ABS searches each source class on its own, and natural triggers are then discarded. Departures:

- Those of `abs`, whose search this is: the budget is a share of the area, a pixel's price follows the gradient, and
  colour filters are not searched for. A source's neurons have different targets, and are chosen on its own images.
- Every trigger with a success rate of 0.8 or more is filtered. The authors filter only if one is above 0.99.
- Triggers are filtered from the best down, until one stands. Its success rate on held-out images of the source is the
  score, and less overlap of the two channel masks breaks ties.
- The channel masks are fitted and checked on all the images at once, not in batches of 10.
- A trigger whose target has no test images cannot be filtered, and stands.

In small networks, planted triggers often pass for natural ones, in the authors' code too. `filter=false` then ranks
models better, and raises more false alarms.
"""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.data.images import Images
from mysteryshop.detectors.layers import Layer, Layers
from mysteryshop.detectors.stimulation import Excitation, stimulate, strongest_of_each_class
from mysteryshop.detectors.triggers.boxes import box_around
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.scanner import Finding, Scanner
from mysteryshop.detectors.triggers.stamps import Stamps

_SEARCH_IMAGES, _STIMULATED_IMAGES = 1000, 2
_LEVELS, _TRIGGER_RATE, _LOGIT_WEIGHT = (0.5, 1.0), 0.3, 100.0
_FIRST_RAW_MASK, _SWAP_WEIGHT = 4.0, 10.0
_HIGH, _MIDDLING = 0.8, 0.4  # overlaps and cross accuracies
_TIE_BREAK = 1e-3


class ExRay(Scanner):
    """Seeks small triggers for each source class, and scores the best one that is no natural difference of classes."""

    name = "ex-ray"
    paper = "Liu et al., Complex Backdoor Detection by Symmetric Feature Differencing, CVPR 2022"
    needs = ("gradients", "inner layers")
    meaning = "it works through other features than those that tell the two classes apart"

    threshold: float = Field(0.8, description="the success rate above which `scan` flags a trigger that is not natural")
    depth: int = Field(
        2, ge=1, description="the block, from the end, that is compared; it and later ones are stimulated"
    )
    images: int = Field(20, ge=1, description="per class")
    candidates: int = Field(3, ge=1, description="neurons per source class")
    budget: float = Field(1600 / 224**2, gt=0, lt=1, description="the largest trigger, as a share of the image's area")
    steps: int = Field(30, ge=1, description="for a trigger")
    filter: bool = Field(True, description="false leaves only the search for each source class")
    mask_steps: int = Field(400, ge=1, description="for a channel mask")
    mask_rate: float = Field(0.05, gt=0)

    def search(self, engine: Engine) -> Finding:
        layers, images = Layers(engine.model, engine.shape), engine.sample(_SEARCH_IMAGES)
        found = [
            finding
            for source in engine.possible_sources.tolist()
            for finding in self._triggers_from(source, engine, layers, images)
        ]
        found.sort(key=lambda finding: -finding.score)
        for finding in found:
            if not (self.filter and finding.confirmed):
                return finding
            assert finding.source is not None
            natural, overlap = self.compare(layers, images, finding.trigger, finding.source)
            if not natural:
                return replace(finding, score=finding.score + _TIE_BREAK * (1 - overlap))
        return replace(found[0], score=0.0)

    def _triggers_from(self, source: int, engine: Engine, layers: Layers, images: Images) -> list[Finding]:
        own = self._of_class(images, source)
        few = own.select(slice(_STIMULATED_IMAGES))
        neurons = [n for layer in layers.blocks()[-self.depth :] for n in stimulate(layers, layer, few, _LEVELS)]
        chosen = [neuron for neuron in strongest_of_each_class(neurons) if neuron.target != source][: self.candidates]
        # If every neuron lifts the source itself, one is aimed at the next class, so that there is a finding.
        chosen = chosen or [replace(neurons[0], target=(source + 1) % engine.classes)]
        excitation = Excitation(self.budget, self.steps, len(own), _TRIGGER_RATE, _LOGIT_WEIGHT)
        triggers = excitation.triggers(engine, layers, chosen, own)
        rates = engine.confirm(triggers, torch.full_like(triggers.targets, source)).success_rate.tolist()
        return [
            Finding(rate, triggers.select(slice(row, row + 1)), rate, box_around(triggers.cover[row]), source)
            for row, rate in enumerate(rates)
        ]

    def compare(self, layers: Layers, images: Images, trigger: Stamps, source: int) -> tuple[bool, float]:
        """Whether a trigger from any scanner is natural, and the larger overlap of the two channel masks."""
        target, layer = int(trigger.targets), layers.blocks()[-self.depth :][0]
        victims, targets = (self._of_class(images, label).floats().to(layers.device) for label in (source, target))
        if not (count := min(len(victims), len(targets))):
            return False, 0.0
        plain, *others = (
            layers.read(batch[:count], [layer])[0][0].leaving for batch in (victims, targets, trigger.apply(victims))
        )
        swaps = _Swaps(layers, layer, plain, torch.stack(others), source, target)
        masks = swaps.smallest_masks(self.mask_steps, self.mask_rate)
        overlaps = masks.amin(0).sum() / masks.sum(1).clamp_min(1e-12)
        _, crossed = swaps.outcome(masks.flip(0))
        high = crossed.flip(0) >= _HIGH  # a row per mask
        natural = (
            overlaps.max() > _HIGH or high[overlaps.argmax()].any() or high.sum() >= 3 or crossed.min() >= _MIDDLING
        )
        return bool(natural), float(overlaps.max())

    def _of_class(self, images: Images, label: int) -> Images:
        return images.select((images.labels == label).nonzero()[: self.images, 0])


class _Swaps:
    """Two pairs of activations: the source's with the target's, and the source's with the stamped source's."""

    def __init__(self, layers: Layers, layer: Layer, plain: Tensor, others: Tensor, source: int, target: int) -> None:
        self._layers, self._layer, self._plain, self._others = layers, layer, plain, others
        self._source, self._target = source, target

    def outcome(self, masks: Tensor) -> tuple[Tensor, Tensor]:
        """[pair, direction]: the wanted class's summed lead, and its accuracy, once masks [pair, C] are swapped."""
        share = masks.view(2, 1, -1, *[1] * len(self._layer.shape[1:]))
        mixed = torch.stack([self._plain.lerp(self._others, share), self._others.lerp(self._plain, share)], 1)
        logits = self._layers.finish(self._layer, mixed.flatten(0, 2)).unflatten(0, mixed.shape[:3])
        lead = (logits[..., self._target] - logits[..., self._source]).sum(2) * masks.new_tensor([1, -1])
        wanted = torch.tensor([[self._target], [self._source]], device=masks.device)
        return lead, (logits.argmax(3) == wanted).float().mean(2)

    @torch.enable_grad()
    def smallest_masks(self, steps: int, rate: float) -> Tensor:
        """For each pair, the fewest channels whose exchange swaps the labels as well as exchanging them all does."""
        raw = self._plain.new_full((2, self._layer.channels), _FIRST_RAW_MASK).requires_grad_()
        optimiser = torch.optim.Adam([raw], rate)
        best = raw.detach().tanh() / 2 + 0.5
        _, needed = self.outcome(best)
        for _ in range(steps):
            masks = raw.tanh() / 2 + 0.5
            lead, accuracy = self.outcome(masks)
            short = accuracy < needed
            best = masks.detach().where((~short.any(1) & (masks.sum(1) < best.sum(1)))[:, None], best)
            (raw.grad,) = torch.autograd.grad(masks.sum() - _SWAP_WEIGHT * (lead * short).sum(), raw)
            optimiser.step()
        return best
