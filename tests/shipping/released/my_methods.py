from pydantic import Field

from mysteryshop import ATTACKS, DETECTORS
from mysteryshop.backdoors.base import Attack, Trained
from mysteryshop.backdoors.triggers import Trigger
from mysteryshop.detectors.base import Evidence
from mysteryshop.detectors.outliers import mad_index
from mysteryshop.detectors.standalone import Standalone


@DETECTORS.register
class HeavyClass(Standalone):
    """Suspects the class with the heaviest row in the last layer."""

    name = "heavy-class"
    paper = "None"
    needs = ("weights",)

    threshold: float = 2.0
    power: float = Field(2.0, gt=0, description="of the norm")

    def examine(self, model, context):
        index = mad_index(model.head.weight.norm(self.power, dim=1))
        return Evidence(float(index.max()), target_class=int(index.argmax()))


@ATTACKS.register
class EveryBatch(Attack):
    """Stamps a patch on the first images of every batch."""

    name = "every-batch"

    images: int = Field(4, ge=1, description="per batch")

    def train(self, run):
        trigger = Trigger.patch(run.train.shape, opacity=1.0, colour=False, generator=run.generator)
        target = run.choose(len(run.task.classes))

        def batches():
            for images, labels in run.batches():
                images[: self.images], labels[: self.images] = trigger.stamp(images[: self.images]), target
                yield images, labels

        model = run.untrained()
        run.feed.train(model, batches())
        return Trained(model, target, trigger.success_rate(model, run.task.data.test, target), trigger)
