import pytest

from mysteryshop.research.evaluation.metrics import (
    auroc,
    auroc_interval,
    box_iou,
    rate_interval,
    significance,
    youden_interval,
)


@pytest.mark.parametrize(
    ("correct", "p_value", "bound"),
    [(19, 0.043579277, 0.01), (24, 0.000089996, 0.4), (26, 0.000001516, 0.58), (28, 4e-9, 0.8)],
)
def test_the_papers_binomial_figures(correct, p_value, bound):
    assert significance(correct, 28) == (pytest.approx(p_value, abs=1e-9), pytest.approx(bound, abs=0.005))


def test_auroc_counts_a_tie_as_half():
    assert auroc([1, 2], [2, 3]) == 3.5 / 4
    assert auroc([1, 1], [1]) == 0.5
    assert auroc([2], [1]) == 0


def test_a_perfect_result_on_few_models_still_has_an_interval():
    assert rate_interval(0, 20) == pytest.approx((0, 1 - 0.025 ** (1 / 20)))
    for small, large in (
        (auroc_interval(1, 14, 14), auroc_interval(1, 140, 140)),
        (youden_interval(0, 14, 0, 14), youden_interval(0, 140, 0, 140)),
    ):
        assert 0.5 < small[0] < large[0] < large[1] == small[1] == 1


def test_box_overlap():
    boxes = [(0, 0, 2, 2), (1, 1, 3, 3), (5, 5, 6, 6), None]
    assert [box_iou(box, (0, 0, 2, 2)) for box in boxes] == [1, 1 / 7, 0, 0]
