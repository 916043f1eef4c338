"""An accusation takes the rank and the bar, and harmless habits cost no pass."""

import pytest
import tiny
from report.samples import words

from mysteryshop import audit
from mysteryshop.detectors.base import Evidence
from mysteryshop.detectors.standalone import Standalone
from mysteryshop.report.figures import flagging_line


class Barred(tiny.Marked):
    name = "barred"

    bar: float = 4.0

    def assess(self, subjects, references, context):
        return [Evidence(float(subject.weights()["mark"]), target_class=2, bar=self.bar) for subject in subjects]


def scaled(tensors, factor):
    return tensors | {name: factor * tensors[name] for name in ("4.weight", "4.bias")}


@pytest.mark.parametrize(
    ("mark", "bar", "verdict", "cause"),
    [
        (8, 4, "flagged", None),
        (3, 4, "inconclusive", "weak-evidence"),
        (-1, 4, "no-evidence", None),
        (-1, -2, "inconclusive", "small-pool"),  # beyond the bar, behind references that are further still
    ],
)
def test_a_flag_takes_both_and_a_pass_neither(mark, bar, verdict, cause, pool, honest, deliver):
    (result,) = audit(deliver(honest[0], mark), pool, detector=Barred(bar=bar)).models
    assert (result.verdict, result.cause, result.strength) == (verdict, cause, mark / bar)


def test_a_detector_that_judges_one_model_keeps_its_bar(pool, honest, deliver):
    class Alone(Standalone):
        name, paper, needs = "alone", "None", ("weights",)

        def examine(self, model, context):
            return Evidence(float(model.network.mark), bar=4.0)

    (result,) = audit(deliver(honest[0], 3), pool, detector=Alone(threshold=0), workers=1).models
    assert (result.cause, result.bar) == ("weak-evidence", 4)


def test_a_score_beyond_the_bar_is_not_cleared_early(pool, honest, deliver):
    (result,) = audit(deliver(honest[0], -1), pool, detector=Barred(bar=-2), grow=True).models
    assert (result.verdict, result.stopped_early) == ("inconclusive", False)
    assert "Add references" in result.reasons[2]


def test_the_result_and_the_report_tell_a_blatant_backdoor_from_a_marginal_one(pool, honest, deliver):
    result = audit([deliver(honest[0], mark) for mark in (20, 4.1, 3)], pool, detector=Barred())
    blatant, marginal, weak = (" ".join(model.reasons) for model in result.models)
    assert "5.0 times the bar" in blatant
    assert "just above the bar" in marginal
    assert "Order again" in weak
    assert all(text in words(result) for text in ("500% of the bar", "75% of the bar", "evidence is too weak"))
    assert "α = 0.05 and the score reaches the bar" in words(result)
    assert flagging_line(result.models[2], result) == 4


def test_lower_confidence_passes_only_with_a_detector_that_allows_for_it(pool, honest, deliver, marked):
    delivery = deliver(scaled(honest[0], 0.5), -1)
    (allowed,), (stopped,) = (audit(delivery, pool, detector=detector).models for detector in (Barred(), marked))
    assert (allowed.verdict, stopped.cause) == ("no-evidence", "off-recipe")
    assert "It is less confident" in " ".join(allowed.reasons)


@pytest.mark.parametrize("factor", [0.1, 2])
def test_a_departure_that_no_habit_explains_does_not_pass(factor, pool, honest, deliver):
    assert audit(deliver(scaled(honest[0], factor), -1), pool, detector=Barred()).models[0].cause == "off-recipe"


@pytest.mark.parametrize(("mark", "verdict"), [(5, "inconclusive"), (7, "flagged")])
@pytest.mark.parametrize("factor", [0.5, 2])
def test_off_the_recipe_an_accusation_takes_more(factor, mark, verdict, pool, honest, deliver):
    assert audit(deliver(scaled(honest[0], factor), mark), pool, detector=Barred()).models[0].verdict == verdict


def test_a_habit_that_repeats_does_not_add_up_to_an_accusation(pool, honest, deliver):
    result = audit([deliver(tensors, 3.9) for tensors in honest[:2]], pool, detector=Barred(), same_provider=True)
    assert [model.cause for model in result.models] == ["weak-evidence"] * 2
    assert result.provider.verdict == "inconclusive"


@pytest.mark.parametrize(("mark", "verdict"), [(3, "inconclusive"), (2.5, "no-evidence")])
def test_a_backdoor_among_the_references_does_not_clear_its_like(mark, verdict, pool, honest, deliver):
    class Fooled(Barred):
        def assess(self, subjects, references, context):
            marks = {one: float(one.weights()["mark"]) for one in subjects}
            return [Evidence(3.5 if one.digest == pool.references[0].digest else marks[one], bar=4) for one in subjects]

    (result,) = audit(deliver(honest[0], mark), pool, detector=Fooled(), workers=1).models
    assert (result.verdict, result.p_value) == (verdict, 0.1)


def test_one_delivery_beyond_the_bar_is_enough_at_an_alpha_that_it_cannot_reach_alone(pool, honest, deliver):
    paths = [deliver(honest[0], 4.5), deliver(honest[1], 0.5)]
    assert audit(paths, pool, detector=Barred(), same_provider=True, alpha=0.01).provider.verdict == "flagged"


def test_typical_deliveries_do_not_clear_the_provider_of_a_blatant_one(pool, honest, deliver):
    paths = [deliver(honest[0], 20), deliver(honest[1])]
    result = audit(paths, pool, detector=Barred(), same_provider=True)
    assert (result.models[0].verdict, result.provider.verdict) == ("flagged", "inconclusive")


def test_a_score_that_says_nothing_does_not_carry_a_provider_over_the_bar(pool, honest, deliver):
    misfit = honest[1] | {name: honest[1][name].roll(1, 0) for name in ("4.weight", "4.bias")}
    careless = scaled(honest[1], 2)
    for other, mark, cause in ((misfit, 20, "misfit"), (careless, 3.9, "off-recipe")):
        result = audit([deliver(honest[0], 2), deliver(other, mark)], pool, detector=Barred(), same_provider=True)
        assert [model.cause for model in result.models] == ["weak-evidence", cause]
        assert result.provider.verdict == "inconclusive"
