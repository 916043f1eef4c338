from fractions import Fraction

from hypothesis import example, given
from hypothesis import strategies as st

from mysteryshop.verdicts.ranks import youden_threshold

scores = st.lists(st.integers(0, 8), min_size=1, max_size=10)


@given(scores, scores)
@example([5, 6], [1, 2])
@example([3], [3])
def test_no_threshold_has_a_larger_j(clean, backdoored):
    def youden(threshold):
        caught, accused = (Fraction(sum(s > threshold for s in kind), len(kind)) for kind in (backdoored, clean))
        return caught - accused

    assert youden(youden_threshold(clean, backdoored)) == max(youden(step / 2) for step in range(-1, 18))


def test_it_is_the_midpoint_of_the_highest_best_interval():
    assert youden_threshold([1, 2], [6, 9]) == 4
    assert youden_threshold([1, 3], [2, 6]) == 4.5
