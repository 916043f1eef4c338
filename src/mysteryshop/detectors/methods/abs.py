"""ABS (Liu et al., ACM CCS 2019): a backdoor leaves a neuron that forces its class, and a small trigger excites it.

The authors published two programs. The defaults are those of the PyTorch one, with the budget and the number of
candidates of the Keras one, which is for 32 px images. The Keras one is closest to
`layers=None,images=50,top_level=6.4,levels=4,logit_weight=0,rate=0.1,steps=1000,batch=17,threshold=0.8`. Departures:

- The budget is a share of the image's area. The fixed weights on the mask's size suit only the authors' networks, and
  on others can erase every trigger: here the price of a pixel follows the gradient. The mask is cut to the budget.
- Each class and layer gives at most one candidate, and the layers take turns. Where too few neurons have the images'
  agreement, the nearest ones are taken; the authors' programs then stop.
- The logit term has a constant weight (theirs goes from 1 to 3), there is no early stop, and the mask is not binarised.
- The target is the neuron's class. The best trigger's success rate is measured again on held-out images from other
  classes, and that is the score. A smaller mask breaks ties.
- Colour filters are not searched for. The box is the densest rectangle of the mask; the paper gives none.
"""

from itertools import chain, zip_longest

from pydantic import Field, PositiveInt

from mysteryshop.detectors.layers import Layers
from mysteryshop.detectors.stimulation import Excitation, Neuron, stimulate, strongest_of_each_class
from mysteryshop.detectors.triggers.boxes import box_around
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.scanner import Finding, Scanner

_SEARCH_IMAGES, _CHOOSING_IMAGES = 240, 64
_TIE_BREAK = 1e-3  # less than one image's worth of success rate


class Abs(Scanner):
    """Finds neurons that force a class, and scores the best success rate of a small trigger that excites one."""

    name = "abs"
    paper = "Liu et al., ABS: Scanning Neural Networks for Back-doors by Artificial Brain Stimulation, ACM CCS 2019"
    needs = ("gradients", "inner layers")
    meaning = "a small trigger that excites one neuron is enough to force the class"

    threshold: float = Field(0.88, description="the success rate above which `scan` flags a trigger")
    layers: PositiveInt | None = Field(2, description="how many blocks from the end are stimulated; None for all")
    images: int = Field(20, ge=1, description="for the stimulation")
    levels: int = Field(2, ge=1, description="of stimulation, evenly spaced above 0")
    top_level: float = Field(1.0, gt=0, description="times the layer's largest activation")
    candidates: int = Field(20, ge=1, description="neurons for which a trigger is sought, at most")
    budget: float = Field(1 / 16, gt=0, lt=1, description="the largest trigger, as a share of the image's area")
    steps: int = Field(150, ge=1)
    batch: int = Field(80, ge=1, description="images per step")
    rate: float = Field(0.4, gt=0)
    logit_weight: float = Field(2.0, ge=0, description="of the target's logit, beside the neuron")

    def search(self, engine: Engine) -> Finding:
        layers = Layers(engine.model, engine.shape)
        excitation = Excitation(self.budget, self.steps, self.batch, self.rate, self.logit_weight)
        triggers = excitation.triggers(engine, layers, self._candidates(engine, layers), engine.sample(_SEARCH_IMAGES))
        smallness = _TIE_BREAK * (1 - triggers.cover.mean((1, 2, 3)))
        best = (engine.measure(triggers, _CHOOSING_IMAGES).success_rate + smallness).argmax()[None]
        trigger = triggers.select(best)
        rate = float(engine.confirm(trigger).success_rate)
        return Finding(rate + float(smallness[best]), trigger, rate, box_around(trigger.cover[0]))

    def _candidates(self, engine: Engine, layers: Layers) -> list[Neuron]:
        images = engine.sample(self.images)
        levels = [self.top_level * (level + 1) / self.levels for level in range(self.levels)]
        by_layer = [
            strongest_of_each_class(stimulate(layers, layer, images, levels))
            for layer in layers.blocks()[::-1][: self.layers]
        ]
        return [neuron for neuron in chain(*zip_longest(*by_layer)) if neuron][: self.candidates]
