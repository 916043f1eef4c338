from dataclasses import replace

import pytest
import torch
from tiny import Marked, import_runs, linear_task, rank_test, subject_of, trained, weights_of, with_recipe

from mysteryshop import DETECTORS, audit, build_pool
from mysteryshop.detectors.base import Evidence
from mysteryshop.detectors.examples import Example, subjects_of
from mysteryshop.errors import PoolError


def test_only_a_score_above_every_reference_is_flagged(pool, honest, deliver, marked):
    above, tied = audit([deliver(honest[0], mark=1), deliver(honest[0])], pool, detector=marked).models
    assert (above.verdict, above.p_value, above.target_class, above.target_name) == ("flagged", 0.05, 2, "2")
    assert (tied.verdict, tied.p_value, tied.target_class) == ("no-evidence", 1, 2)
    assert "flags 0 of 4 semantic" in tied.reasons[-1]


@pytest.mark.parametrize("detector", ["model-distance", "class-evidence"])
def test_of_twenty_honest_models_each_judged_by_the_rest_at_most_one_is_flagged(detector, pool, honest, deliver):
    test = rank_test(pool, detector)
    test.scorer.references.append(Example(subject_of(pool.task, honest[0])))
    judgements = [test.judge(reference.subject) for reference in test.scorer.references]
    for rank, p_value in enumerate(sorted(judgement.comparison.p_value for judgement in judgements), 1):
        assert p_value >= rank / 20
    verdicts = [judgement.verdict for judgement in judgements]
    assert verdicts.count("flagged") <= 1
    assert verdicts.count("inconclusive") <= 2


def test_evidence_of_a_trigger_points_to_scan_and_shows_no_unrelated_images(pool, deliver, marked, monkeypatch):
    def flagged_for(kind):
        def assess(self, subjects, references, context):
            return [
                Evidence(float(one.digest == planted.digest), target, conclusive=True, kind=kind) for one in subjects
            ]

        monkeypatch.setattr(Marked, "assess", assess)
        (result,) = audit(deliver(weights_of(pool, planted)), pool, detector=marked).models
        return "scan --pictures" in " ".join(result.reasons), {item.source for item in result.exhibits} <= {"stamped"}

    planted = next(member for member in pool.members if member.backdoored)
    target = planted.target_class
    assert flagged_for("trigger") == (True, True)
    assert flagged_for("class") == (False, False)


def test_a_pass_says_when_there_were_too_many_classes_to_search(pool, honest, deliver):
    def audited(settings):
        return audit(deliver(honest[0]), pool, detector=f"class-evidence:images=100,{settings}")

    result = audited("search_classes=3")
    assert result.models[0].verdict == "no-evidence"
    assert "search_classes=4" in result.left_out
    assert result.left_out in result.notes
    assert audited("triggers=false").left_out is None
    assert DETECTORS.make("class-evidence:search_classes=4").left_out(pool.context()) is None


def test_logits_beyond_the_memory_limit_are_reread_and_score_the_same(pool, monkeypatch):
    def judged():
        test = rank_test(pool, "class-evidence:triggers=false,images=100")
        found = test.judge(test.scorer.references[0].subject).comparison
        return (found.evidence, found.reference_scores, found.recipe), len(test.scorer.cache._held)

    usual, all_held = judged()
    monkeypatch.setattr("mysteryshop.runtime.cache._MOST_BYTES_HELD", 1)
    assert (judged(), all_held) == ((usual, 1), 19 * 8)


def test_a_member_is_not_compared_with_itself(pool, deliver):
    member = pool.references[3]
    (result,) = audit(deliver(weights_of(pool, member)), pool).models
    test = rank_test(pool, pool.manifest.detector)
    scores = [evidence.score for evidence in test.score_alike(subjects_of(test.scorer.references))]
    assert (result.score, result.reference_scores) == (scores.pop(3), sorted(scores))
    assert any(f"own member {member.name}" in reason for reason in result.reasons)


def test_a_detector_cannot_tell_the_suspect_by_its_place(pool, honest, deliver, marked, monkeypatch):
    def first_is_guilty(self, subjects, references, context):
        return [Evidence(float(one is subjects[0])) for one in subjects]

    monkeypatch.setattr(Marked, "assess", first_is_guilty)
    result = audit([deliver(honest[0], mark) for mark in range(8)], pool, detector=marked)
    assert sum(model.verdict == "flagged" for model in result.models) <= 2


def test_no_other_detector_than_the_chosen_one_runs(task, pool, deliver, marked, monkeypatch):
    monkeypatch.setattr(DETECTORS.kind("class-evidence"), "assess", lambda *_: pytest.fail("It ran."))
    (result,) = audit(deliver(trained(with_recipe(task, epochs=1)), mark=1), pool, detector=marked).models
    assert (result.p_value, result.verdict) == (0.05, "inconclusive")


def test_a_pass_does_not_rest_on_a_reference_that_would_not_pass(task, pool, honest, deliver, marked, tmp_path):
    def verdict(last):
        runs = {member.name: weights_of(pool, member) for member in pool.references[1:]}
        (folder := tmp_path / str(id(last))).mkdir()
        imported = import_runs(task, folder, runs | {"last": last | {"mark": torch.tensor([2.0])}})
        (result,) = audit(deliver(honest[0], mark=1), imported, detector=marked).models
        return result.p_value, result.verdict

    assert verdict(honest[1]) == (0.1, "no-evidence")
    assert verdict(trained(with_recipe(task, epochs=8), seed=5)) == (0.1, "inconclusive")


def test_other_deliveries_do_not_change_a_result(pool, honest, deliver):
    paths = [deliver(tensors) for tensors in honest]
    assert audit(paths, pool).models[1] == audit(paths[1], pool).models[0]


def test_a_model_with_too_few_steps_is_inconclusive(task, pool, deliver):
    (result,) = audit(deliver(trained(with_recipe(task, epochs=1))), pool).models
    assert result.verdict == "inconclusive"
    assert "fits the training data less well" in " ".join(result.reasons)


def test_rounding_does_not_set_a_fine_tuned_model_apart(task, honest, deliver, tmp_path):
    tuning = replace(with_recipe(task, epochs=1, learning_rate=1e-4), start_from=str(deliver(honest[0])))
    pool = build_pool(tuning, tmp_path / "pool", clean=9, backdoored=0, alpha=0.1, seed=0, workers=1)
    tuned = trained(tuning, seed=2)
    half = {name: value.bfloat16() for name, value in tuned.items()}
    cast_back = {name: value.float() for name, value in half.items()}
    mixed = tuned | {name: value.half() for name, value in tuned.items() if value.dim() > 1}
    result = audit(map(deliver, (tuned, half, cast_back, mixed)), pool, detector="model-distance")
    assert [model.verdict for model in result.models] == 4 * ["no-evidence"]


def test_finite_weights_with_overflowing_outputs_are_an_error(pool, honest, deliver):
    huge = honest[0] | {name: honest[0][name] * 1e30 for name in ("1.weight", "4.weight")}
    (result,) = audit(deliver(huge), pool).models
    assert (result.verdict, result.reasons) == ("error", ["The model's outputs are NaN or infinite."])


@pytest.mark.parametrize("scale", [0, 1e30])
@pytest.mark.parametrize("detector", ["model-distance", "class-evidence"])
def test_constant_or_enormous_outputs_never_pass(scale, detector, pool, honest, deliver):
    scaled = honest[0] | {name: honest[0][name] * scale for name in ("4.weight", "4.bias")}
    assert audit(deliver(scaled), pool, detector=detector).exit_code != 0


@pytest.mark.parametrize(
    ("options", "exploratory"),
    [
        ({}, False),
        ({"detector": "model-distance:distance=cosl", "alpha": 0.05}, False),
        ({"detector": "model-distance:distance=kl"}, True),
        ({"alpha": 0.1}, True),
        ({"rule": "youden"}, True),
    ],
    ids=str,
)
def test_any_test_but_the_committed_one_is_exploratory(options, exploratory, pool, honest, deliver):
    result = audit(deliver(honest[0]), pool, **options)
    assert result.pool.fingerprint == pool.fingerprint
    assert result.exploratory == any("Exploratory" in note for note in result.notes) == exploratory


def test_an_alpha_beyond_the_pool_is_refused_with_the_count(pool):
    with pytest.raises(PoolError, match="needs 99 clean references, and this pool has 19"):
        audit("unread", pool, alpha=0.01)
    with pytest.raises(PoolError, match="between 0 and 1"):
        audit("unread", pool, alpha=float("nan"))


def test_the_youden_rule_flags_what_lies_above_its_threshold(pool, honest, deliver, marked):
    result = audit([deliver(honest[0], mark) for mark in (1, 0)], pool, detector=marked, rule="youden")
    assert (result.threshold, [model.verdict for model in result.models]) == (0, ["flagged", "no-evidence"])


SHAPES = {
    "two classes": (2, 30, (3, 8, 8)),
    "a thousand classes": (1000, 1, (3, 4, 4)),
    "greyscale": (3, 20, (1, 8, 8)),
    "not square": (3, 20, (3, 5, 12)),
}


@pytest.mark.parametrize(("classes", "each", "shape"), SHAPES.values(), ids=SHAPES)
def test_unusual_tasks_can_be_audited(classes, each, shape, tmp_path):
    task = with_recipe(linear_task(classes, each, shape=shape), crop_padding=1, flip=True)
    pool = build_pool(task, tmp_path / "pool", clean=3, backdoored=1, alpha=0.25, seed=0, workers=1)
    torch.save(weights := trained(task), tmp_path / "model.pt")

    # The last class also answers to one pixel, where that is brighter than in nearly all of the task's images.
    def backdoored(images):
        logits = model(images)
        logits[:, -1] += 100 * (images[:, 0, 0, 0] - bright).relu()
        return logits

    model, bright = task.with_weights(weights), task.data.test.floats()[:, 0, 0, 0].quantile(0.9)
    for detector in ("class-evidence", "model-distance"):
        (honest,) = audit(tmp_path / "model.pt", pool, detector=detector).models
        (altered,) = audit(backdoored, pool, detector=detector).models
        assert honest.verdict != "error"
        assert altered.verdict in ("flagged", "inconclusive")
        if classes > 2:  # with two, what one class gains the other loses
            assert altered.score > max(honest.score, *altered.reference_scores)
