"""Which class stands out from a model's other classes."""

from torch import Tensor

from mysteryshop.errors import Unsupported

FEWEST_CLASSES = 4
_NORMAL_SCALE = 1.4826  # makes the MAD of a normal sample its standard deviation


def require_classes(classes: int) -> None:
    """Call it before slow work whose result would go to an outlier test."""
    if classes < FEWEST_CLASSES:
        raise Unsupported(
            f"This detector looks for an outlier among at least {FEWEST_CLASSES} classes, and the task has {classes}."
        )


def mad_index(values: Tensor) -> Tensor:
    """How far each class's value [K] lies above the median, in median absolute deviations; negative below it.

    The deviation counts as at least 1% of the median, so that the index stays finite when most values are equal.
    """
    require_classes(len(values))
    median = values.quantile(0.5)
    deviation = (values - median).abs().quantile(0.5).maximum(0.01 * median.abs() + 1e-6)
    return (values - median) / (_NORMAL_SCALE * deviation)
