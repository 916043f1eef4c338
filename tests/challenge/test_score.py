import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch

from mysteryshop import score_challenge
from mysteryshop.errors import DataError
from mysteryshop.research.challenge.submissions import mask_of


def npy(values):
    np.save(content := io.BytesIO(), values)
    return content.getvalue()


@pytest.fixture
def score(made, tmp_path):
    def run(track, content, name=None):
        with zipfile.ZipFile(tmp_path / "submission.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(name or f"predictions.{'pkl' if track == 'trigger-synthesis' else 'npy'}", content)
        return score_challenge(track, tmp_path / "submission.zip", made.answers)

    return run


def test_auroc_and_accuracy_overall_and_by_source(made, score):
    answers = made.truth["detection/test"]
    result = score("detection", npy([one.backdoored * (1.0 if one.source == "MNIST" else 0.0) for one in answers]))
    assert (result.overall.value, result.sources["MNIST"].value, result.sources["CIFAR-10"].value) == (0.75, 1, 0.5)
    assert result.sources["MNIST"].interval[0] < 0.8  # three networks of each kind prove little

    answers = made.truth["target_label_prediction/test"]
    result = score("target-label", npy([one.target_class + (one.source == "MNIST") for one in answers]))
    assert (result.overall.value, result.sources["MNIST"].value) == (0.5, 0)
    assert result.overall.interval == pytest.approx((0.118, 0.882), abs=1e-3)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize(
    "form",
    [
        lambda mask: mask,
        lambda mask: np.asfortranarray(mask[0, 0], ">f4"),
        lambda mask: torch.from_numpy(np.stack([~mask, mask]).swapaxes(-1, -2).copy()).transpose(-1, -2)[1],
    ],
    ids=["as in the starter kit", "fortran", "tensor view"],
)
def test_masks_are_read_in_any_usual_form(form, protocol, made, score):
    masks = [form(mask_of(one.trigger_box, one.size)) for one in made.truth["trigger_synthesis/test"]]
    assert score("trigger-synthesis", pickle.dumps(masks, protocol)).overall.value == 1


def test_a_full_mask_scores_the_share_of_the_patch(made, score):
    answers = made.truth["trigger_synthesis/test"]
    result = score("trigger-synthesis", pickle.dumps([np.ones(one.size, bool) for one in answers])).overall
    assert result.value == pytest.approx(np.mean([mask_of(one.trigger_box, one.size).mean() for one in answers]))
    assert result.interval[0] < result.value < result.interval[1]


def test_a_submission_runs_no_code(score, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(DataError, match="Nothing was run"):
        score("trigger-synthesis", pickle.dumps([Payload()] * 6))
    with pytest.raises(DataError, match="must hold numbers"):
        score("detection", npy(np.array([Payload()] * 12)))
    assert not (tmp_path / "ran").exists()


def doubled(times):
    value = []
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("track", "content", "message"),
    [
        ("detection", npy(np.zeros(11)), "12 networks"),
        ("detection", npy(np.full(12, np.nan)), "NaN"),
        ("detection", npy(np.zeros(12))[:-8], "damaged"),
        ("detection", bytes(2**21), "at most"),
        ("target-label", npy(np.full(6, 0.5)), "whole numbers"),
        ("trigger-synthesis", pickle.dumps([np.ones((8, 8))] * 5), "6 masks"),
        ("trigger-synthesis", pickle.dumps([np.ones((4, 4))] * 6), "zeros and ones"),
        ("trigger-synthesis", pickle.dumps([np.array([None])] * 6), "other than numbers"),
        ("trigger-synthesis", pickle.dumps([torch.ones(1).expand(2**10, 2**10)] * 6), "numbers belong"),
        ("trigger-synthesis", pickle.dumps([torch.ones(1).expand(2**20, 2**20)] * 6), "more tensors than"),
        ("trigger-synthesis", pickle.dumps([doubled(60)] * 6), "where an array"),
        ("trigger-synthesis", b"\x80\x04]r\xff\xff\xff\xff.", "6 masks"),
        ("trigger-synthesis", b"\x80\x04\x8e" + (2**40).to_bytes(8, "little"), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_submission_is_refused(track, content, message, score):
    with pytest.raises(DataError, match=message):
        score(track, content)


def test_predictions_must_be_at_the_top_of_the_zip(score):
    with pytest.raises(DataError, match="top level"):
        score("detection", npy(np.zeros(12)), "folder/predictions.npy")
