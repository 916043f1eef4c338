from xml.etree import ElementTree

import pytest

from mysteryshop.charts.svg import Bar, Series, Strip, axis_for, bar_chart, line_chart, strip_chart

HOSTILE = '</text><script>"&\x00\u202e'


def shapes(chart, name):
    return ElementTree.fromstring(chart).findall(f".//{{*}}{name}")


def across(shape, attribute):
    return float(shape.get(attribute).rstrip("%"))


@pytest.mark.parametrize("values", [[0, 0], [5, 5], [-3, -3], [0.1, 0.3], [-1e-9, 4e-9], [-7e9, 1e12], [1, 1 + 1e-12]])
def test_an_axis_holds_its_values_under_a_few_distinct_labels(values):
    axis = axis_for(values)
    assert axis.low <= min(values) + 1e-15
    assert axis.high >= max(values)
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 7


def test_points_lie_where_their_values_say():
    chart = line_chart([Series("a", [(1, 0), (10, 1), (100, 4)])], "x", "y", log_x=True)
    first, second, third = shapes(chart, "circle")
    assert across(second, "cx") == pytest.approx((across(first, "cx") + across(third, "cx")) / 2, abs=0.01)
    rises = [across(first, "cy") - across(dot, "cy") for dot in (second, third)]
    assert rises[1] == pytest.approx(4 * rises[0])
    assert rises[0] > 0


def test_equal_values_do_not_hide_one_another():
    dots = shapes(strip_chart([Strip("a", [2.0] * 5)], "x"), "circle")
    assert len({dot.get("cy") for dot in dots}) == 5


def test_bars_run_either_way_from_zero():
    chart = bar_chart([Bar("down", -1, "red"), Bar("up", 3, "red")], "title")
    bars = [line for line in shapes(chart, "line") if line.get("stroke") == "red"]
    assert [(across(bar, "x1"), across(bar, "x2")) for bar in bars] == [(25, 0), (25, 100)]


def test_labels_stay_text():
    for chart in (
        line_chart([Series(HOSTILE, [(0, 0)])], HOSTILE, HOSTILE),
        strip_chart([Strip(HOSTILE, [0])], HOSTILE, marks={HOSTILE: 1}),
        bar_chart([Bar(HOSTILE, 0)], HOSTILE),
    ):
        assert not shapes(chart, "script")
        assert '</text><script>"&\\x00\\u202e' in [label.text for label in shapes(chart, "text")]
