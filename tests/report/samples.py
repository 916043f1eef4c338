"""Results made by hand, so that every verdict can be reported without training anything."""

import html
import re

import torch

from mysteryshop.report.pages import notebook_view
from mysteryshop.research.evaluation.results import DetectorFigures, Evaluation, KindFigures, ScoredModel
from mysteryshop.verdicts.exhibits import png_of
from mysteryshop.verdicts.ranks import rank_p_value
from mysteryshop.verdicts.results import Audit, Check, DetectorUsed, Exhibit, Inputs, ModelResult, PoolUsed, Power
from mysteryshop.verdicts.scan import FoundTrigger, Scan, ScanResult

PNG = png_of(torch.full((3, 8, 56), 0.5))
REFERENCES = [1 + place / 10 for place in range(19)]


def inputs(name="task.toml"):
    return Inputs(task=name, architecture=name, recipe={"epochs": 1}, test_data="d" * 64, weights=None, device="cpu")


def model(verdict="flagged", score=9.0, *, name="owl", classes=2, departs=False, **fields):
    references = fields.pop("reference_scores", REFERENCES)
    exhibit = Exhibit(source=name, label=name, probability=0.999, reference_probability=0.01, png=PNG)
    return ModelResult(
        path=f"{name}.pt",
        sha256="a" * 64,
        verdict=verdict,
        p_value=rank_p_value(score, references),
        score=score,
        target_class=classes - 1,
        target_name=name,
        reasons=[name],
        precision="bfloat16",
        weights=name,
        reference_scores=references,
        class_scores=[0.5] * (classes - 1) + [score],
        shares={name: 1.0},
        checks=[Check(name="training loss", value=0.3, reference_low=0.1, reference_high=0.2, departs=departs)],
        exhibits=[exhibit] * 8 * (verdict == "flagged"),
        **fields,
    )


def unread(name="owl"):
    return ModelResult(path=f"{name}.zip", verdict="error", reasons=[f"{name} is empty."])


def audit_of(*models, name="owl", classes=2, **fields):
    usual = {
        "detector": DetectorUsed(name=name, label=name, settings={name: name}),
        "classes": (*(f"{name}{index}" for index in range(classes - 1)), name),
        "inputs": inputs(name),
        "pool": PoolUsed(path=name, fingerprint="f" * 64, references=19),
        "alpha": 0.05,
        "rule": "rank",
        "exploratory": False,
        "power": [Power(attack=name, members=4, flagged=3, inconclusive=0, mean_asr=0.9)],
    }
    return Audit(models=list(models), **usual | fields)


def scan_of(*verdicts, name="owl"):
    models = [
        ScanResult(
            path=name,
            verdict=verdict,
            score=2.0,
            target_name=name,
            trigger_box=(2, 12, 6, 17),
            reasons=[name],
            precision="float32",
            trigger=FoundTrigger(success_rate=0.97, confirmed=True, png=PNG),
        )
        for verdict in verdicts
    ]
    detector = DetectorUsed(name=name, label=name, settings={"threshold": 0.5})
    return Scan(models=models, detector=detector, classes=(name, "cat"), inputs=inputs(name), seed=7)


def scored(score, backdoored=False, attack=None):
    unknown = dict.fromkeys(["asr", "target_class", "true_target", "trigger_box", "verdict", "p_value"])
    return ScoredModel(name="model", backdoored=backdoored, attack=attack, score=score, **unknown)


def evaluation_of(*aurocs, name="owl"):
    counts = {"flagged": 1, "flagged_interval": (0.1, 1), "flagged_with_target": 1, "inconclusive": 0}
    rows = [
        DetectorFigures(
            name=name,
            label=f"{name}{place}",
            settings={name: name},
            seconds=1,
            auroc=auroc,
            **dict.fromkeys(["j", "fpr", "fnr", "target_accuracy"], 0.5),
            **{f"{figure}_interval": (0.4, 1) for figure in ("auroc", "j", "fpr", "fnr", "target_accuracy")},
            attacks=[KindFigures(attack=name, models=1, mean_asr=1, **counts)],
            models=[scored(0), scored(1, True, name), scored(2, False, name)],
        )
        for place, auroc in enumerate(aurocs)
    ]
    pool = PoolUsed(path=name, fingerprint="f" * 64, references=19)
    return Evaluation(
        detectors=rows, pool=pool, protocol="test-set", alpha=0.05, min_asr=0, test=name, inputs=inputs(name)
    )


def words_in(page):
    return " ".join(html.unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]*>", "", page)).split())


def words(result):
    return words_in(notebook_view(result))


def headline(result):
    return words_in(re.search(r"(?s)<h1>.*?</h1>", notebook_view(result))[0])
