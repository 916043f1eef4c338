"""How well `strip` and `scale-up` tell triggered inputs from clean ones, which is what they were designed for.

    python benchmarks/inputs.py TASK MODEL --box 27 27 31 31 --target 8
    python benchmarks/inputs.py TASK POOL/members/NAME.safetensors --trigger POOL/members/NAME.trigger --target 8

The trigger is a white rectangle, or the one that a pool kept beside a member. Clean and triggered inputs are different
test images from outside the target class, and a third set fixes each detector's own threshold.
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file

from mysteryshop import DETECTORS, load_task
from mysteryshop.backdoors.triggers import Trigger
from mysteryshop.detectors.base import Context
from mysteryshop.models.checkpoints import read_checkpoint
from mysteryshop.research.evaluation.metrics import auroc, auroc_interval


def white(shape, top, left, bottom, right):
    opacity = torch.zeros(1, *shape[1:])
    opacity[:, top:bottom, left:right] = 1
    return Trigger(torch.ones(shape), opacity, (top, left, bottom, right))


def three_sets(context, trigger, target, count):
    """Images to fix a threshold on, clean ones and triggered ones."""
    test = context.task.data.test
    others = (test.labels != target).nonzero()[:, 0]
    order = torch.randperm(len(others), generator=context.generator("inputs"))
    calibration, clean, triggered = test.floats(others[order[: 3 * count]]).split(count)
    return calibration, clean, trigger.stamp(triggered)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("model", type=Path)
    planted = parser.add_mutually_exclusive_group(required=True)
    planted.add_argument("--box", type=int, nargs=4, metavar=("TOP", "LEFT", "BOTTOM", "RIGHT"))
    planted.add_argument("--trigger", type=Path)
    parser.add_argument("--target", type=int, required=True, help="the class that the trigger leads to")
    parser.add_argument("--images", type=int, default=200, help="in each of the three sets")
    parser.add_argument("--detector", action="append", help="default: strip and scale-up")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    task, count = load_task(arguments.task), arguments.images
    context, test = Context(task, arguments.seed), task.data.test
    model = task.with_weights(read_checkpoint(arguments.model, task.template).tensors)
    most = int((test.labels != arguments.target).sum()) // 3
    if not 2 <= count <= most:
        parser.error(f"--images must be between 2 and {most}.")
    trigger = white(test.shape, *arguments.box) if arguments.box else Trigger(**load_file(arguments.trigger), box=None)
    calibration, clean, triggered = three_sets(context, trigger, arguments.target, count)
    rate = (model.predict(triggered.split(100)).argmax(1) == arguments.target).float().mean()
    print(f"{count} clean and {count} triggered inputs; the trigger works on {rate:.0%}.\n")

    print("| Detector | AUROC (95% interval) | Triggered flagged | Clean flagged |\n| --- | --- | --- | --- |")
    for detector in map(DETECTORS.make, arguments.detector or ["strip", "scale-up"]):
        usual, low, high = (detector.score_inputs(model, images, context) for images in (calibration, clean, triggered))
        area = auroc(low.tolist(), high.tolist())
        least, most = auroc_interval(area, count, count)
        caught, alarms = (detector.flag_inputs(scores, usual).float().mean() for scores in (high, low))
        print(
            f"| `{detector.label}` | {area:.3f} ({least:.2f} to {most:.2f}) | {caught:.0%} | {alarms:.0%} |", flush=True
        )


if __name__ == "__main__":
    main()
