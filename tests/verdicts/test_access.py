"""A model of which only the outputs can be reached."""

import pytest
from report.samples import words
from tiny import weights_of

from mysteryshop import audit, scan
from mysteryshop.errors import Unsupported

DETECTOR = "class-evidence:images=100"


@pytest.mark.parametrize(
    "answer", [lambda logits: logits, lambda logits: logits.softmax(1).numpy()], ids=["logits", "probabilities"]
)
def test_a_function_is_judged_by_its_outputs_and_the_result_says_what_was_left_out(answer, task, pool, honest):
    planted = next(member for member in pool.members if member.backdoored)
    models = [task.with_weights(tensors) for tensors in (honest[0], weights_of(pool, planted))]
    functions = [lambda images, model=model: answer(model(images)) for model in models]
    result = audit(functions, pool, detector=DETECTOR)
    expected = audit([model.network for model in models], pool, detector=f"{DETECTOR},search_classes=0")
    assert [model.verdict for model in result.models] == [model.verdict for model in expected.models]
    assert result.models[0].verdict == "no-evidence" != result.models[1].verdict
    assert [model.score for model in result.models] == pytest.approx([one.score for one in expected.models], rel=1e-3)
    assert (result.detector.label, result.exploratory) == (expected.detector.label, True)
    assert result.power == expected.power
    assert "the search for triggers; comparing its layers" in result.left_out
    assert result.left_out in result.notes
    assert not any(text in result._repr_html_() for text in ("came in", "Not examined"))


def test_a_function_that_does_not_pass_is_also_told_what_was_left_out_and_no_command(task, pool, honest):
    model = task.with_weights(honest[0])
    result = audit(lambda images: 5 * model(images), pool, detector=DETECTOR)
    assert result.exit_code
    assert result.left_out in result.notes
    assert all(text in words(result) for text in (result.left_out, "no command repeats it"))


@pytest.mark.parametrize(
    "detector", ["abs", "neural-cleanse", "weight-statistics", "model-distance:probes=adversarial"]
)
def test_a_detector_that_needs_more_is_refused(detector, pool):
    with pytest.raises(Unsupported, match="only its outputs can be reached"):
        audit(lambda images: images, pool, detector=detector)


def test_a_function_is_neither_scanned_nor_mixed_with_weights(task, pool, honest, deliver):
    (scanned,) = scan(lambda images: images, task).models
    function, weights = audit([lambda images: images, deliver(honest[0])], pool).models
    assert [scanned.verdict, function.verdict, weights.verdict] == ["error", "error", "no-evidence"]
    assert "Only the outputs" in function.reasons[0] == scanned.reasons[0]


FAULTS = {
    "gave no scores. ZeroDivisionError": lambda images: 1 / 0,
    "scores of shape": lambda images: images.mean((1, 2, 3)),
    "rounded to 0": lambda images: (1e6 * images[:, 0, 0, :4]).softmax(1),
    "NaN or infinite": lambda images: images[:, 0, 0, :4] / 0,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_function_is_an_error(message, pool):
    (result,) = audit(FAULTS[message], pool).models
    assert result.verdict == "error"
    assert message in result.reasons[0]


def test_rounded_probabilities_are_never_read_as_logits(task, pool, honest):
    model = task.with_weights(honest[0])
    rounded, exact = audit([lambda images: model(images).softmax(1).round(decimals=3), model.forward], pool).models
    assert [check.value for check in rounded.checks[:3]] == pytest.approx([one.value for one in exact.checks[:3]], 0.01)
