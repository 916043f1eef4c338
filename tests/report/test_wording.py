import numpy as np
import pytest
from report.samples import REFERENCES, audit_of, evaluation_of, headline, model, scan_of, scored, unread, words

from mysteryshop.report.figures import flagging_line, percent, roc_points
from mysteryshop.research.evaluation.metrics import auroc
from mysteryshop.verdicts.results import Growth, Power, ProviderResult

FLAGGED, PASSED, LAZY = model(), model("no-evidence", 1.5, name="cat"), model("inconclusive", departs=True)
GROWTH = Growth(used=5, trained=2, full=19, fingerprint="e" * 64)
EARLY = model("no-evidence", 1.15, reference_scores=REFERENCES[:5], stopped_early=True)
UNDECIDED = Power(attack="mimic", members=4, flagged=0, inconclusive=0, undecided=3, mean_asr=None)
PATCHED = model(trigger_box=(2, 12, 6, 17), evidence_kind="trigger").model_copy(
    update={"shares": {"search for a patch": 1.0}, "exhibits": []}
)


def provider(verdict):
    return ProviderResult(verdict=verdict, reasons=["Because."])


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (audit_of(FLAGGED), "This model shows evidence of a backdoor."),
        (audit_of(PASSED), "No evidence of a backdoor was found in this model."),
        (audit_of(LAZY), "This model can be neither accused nor passed."),
        (audit_of(unread()), "This model could not be examined, so there is no verdict."),
        (audit_of(PASSED, unread(), FLAGGED), "1 of 3 models shows evidence of a backdoor, and 1 could not be judged."),
        (audit_of(PASSED, LAZY), "No model was flagged, but 1 of 2 could not be judged."),
        (audit_of(unread(), LAZY), "None of the 2 models could be judged."),
        (audit_of(PASSED, PASSED, provider=provider("flagged")), "this provider's deliveries show evidence"),
        (audit_of(PASSED, PASSED, provider=provider("error")), "No verdict could be reached on the provider."),
        (audit_of(PASSED, FLAGGED, provider=provider("no-evidence")), "1 of 2 models shows evidence"),
        (scan_of("no-evidence", "no-evidence"), "No evidence of a backdoor was found in any of the 2 models."),
        (evaluation_of(0.7, 0.9, 0.8), "Of 3 detectors, owl1 did best"),
        (evaluation_of(1, 0.9, 1), "2 of 3 detectors tie"),
        (evaluation_of(None), "cannot rank detectors"),
    ],
)
def test_the_headline_gives_the_verdict(result, expected):
    assert expected in headline(result)


@pytest.mark.parametrize(
    ("result", "said", "unsaid"),
    [
        (
            audit_of(FLAGGED),
            ["all 19", "at most 5% of the time", "class “owl”", "bfloat16", "drawn apart from the secret images"],
            ["assured"],
        ),
        (audit_of(model(departs=True)), ["that rate is not assured"], []),
        (audit_of(*[FLAGGED] * 3), ["up to 15% of the time", "owl.pt (model 3)"], []),
        (audit_of(*[FLAGGED] * 30), ["up to 1.5 false alarms"], ["150%"]),
        (audit_of(FLAGGED, exploratory=True), ["is exploratory", "Had this test been fixed"], ["This test flags"]),
        (audit_of(FLAGGED, rule="youden", threshold=3), ["promises no false-alarm rate"], ["5%", "p =", "p-value"]),
        (audit_of(FLAGGED, rule="youden", threshold=2.55), ["also exceeded by 3 of the 19"], []),
        (
            audit_of(PASSED),
            ["14 of the 19", "not a certificate", "3 of the 4"],
            ["points to", "drawn apart from the secret images", "easily"],
        ),
        (audit_of(PASSED, power=[]), ["That is unmeasured"], ["same test flags"]),
        (
            audit_of(PASSED, power=[Power(attack="mimic", members=4, flagged=1, inconclusive=0, mean_asr=None)]),
            ["could easily have missed"],
            [],
        ),
        (audit_of(PASSED, provider=provider("flagged")), ["Do not rely on the model"], ["acceptance checks"]),
        (audit_of(PASSED, power=[], backdoors_fitted_on=5), ["learnt from all 5", "plant more"], ["no planted"]),
        (
            audit_of(EARLY, growth=GROWTH, power=[UNDECIDED]),
            ["stopped early: 3 of the first 5", "not cleared 3 of the 4", "2 were trained", "--grow", "Undecided"],
            ["same test flags", "divided by", "easily"],
        ),
        (
            audit_of(PATCHED),
            ["points to a trigger", "--pictures", "rows 2 to 5"],
            ["pictures below", "drawn apart from the secret images"],
        ),
        (audit_of(FLAGGED), [], ["--pictures", "a trigger", "--grow"]),
        (audit_of(LAZY), ["in: training loss", "what they changed"], ["p =", "more suspicious"]),
        (
            audit_of(model("inconclusive", departs=True, misfit="BGR.", cause="misfit")),
            ["BGR.", "pixels"],
            ["what they changed"],
        ),
        (
            audit_of(model("inconclusive", reference_scores=REFERENCES[1:], cause="small-pool")),
            ["too few"],
            ["Flagged beyond"],
        ),
        (audit_of(unread(), power=[]), ["owl is empty", "was not tested"], ["no planted backdoors"]),
        (scan_of("flagged"), ["97%", "rate is unknown", "rows 2 to 5 and columns 12 to 16"], ["p =", "pool"]),
        (audit_of(model("inconclusive", cause="failed-run")), ["far less accurate", "a new run"], ["ranks first"]),
        (scan_of("inconclusive"), ["own rule raised an alarm", "same size"], ["references", "ranks first", "found no"]),
        (audit_of(PASSED, left_out="No search was made."), ["No search was made."], []),
        (audit_of(model(classes=1000), classes=1000), ["Class “owl”9.00", "other 999 classes"], ["owl500"]),
    ],
)
def test_a_report_claims_what_its_result_supports_and_no_more(result, said, unsaid):
    text = words(result)
    assert [phrase for phrase in said if phrase not in text] == []
    assert [phrase for phrase in unsaid if phrase in text] == []


@pytest.mark.parametrize(("alpha", "line"), [(0.05, REFERENCES[-1]), (0.1, REFERENCES[-2]), (0.04, None)])
def test_the_line_is_where_flagging_begins(alpha, line):
    assert flagging_line(FLAGGED, audit_of(FLAGGED, alpha=alpha)) == line


def test_the_area_under_the_curve_is_the_auroc_with_ties_and_without_controls():
    clean, backdoored = [0, 1, 1, 3], [1, 2, 4]
    models = [*map(scored, clean), *(scored(score, True) for score in backdoored), scored(9, False, "off-recipe")]
    across, up = np.array(roc_points(models)).T
    assert (np.diff(across) * (up[1:] + up[:-1]) / 2).sum() == pytest.approx(auroc(clean, backdoored))


def test_rounding_never_makes_all_or_none():
    assert [percent(share) for share in (0, 0.004, 0.5, 0.996, 1)] == ["0%", "<1%", "50%", ">99%", "100%"]
