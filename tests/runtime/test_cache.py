"""What the cache is keyed by, and the arithmetic that fills it."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from tiny import CPU, edit, subject_of

import mysteryshop
from mysteryshop import DETECTORS, audit, files, open_pool, registry
from mysteryshop.detectors.probes import task_probes
from mysteryshop.runtime.cache import Cache
from mysteryshop.runtime.subject import Measurement
from mysteryshop.runtime.workers import Workers

PLUG_IN = """\
from pathlib import Path
from limits import SCORE
from mysteryshop import DETECTORS
from mysteryshop.detectors.base import Evidence
from mysteryshop.detectors.standalone import Standalone


@DETECTORS.register
class Constant(Standalone):
    name, paper, needs = "constant", "None", ("outputs",)
    threshold: float = 0.0

    def examine(self, model, context):
        return Evidence(SCORE * int(Path(__file__).with_name("factor.txt").read_text()) + 0.0)
"""


def test_another_device_or_release_of_pytorch_has_its_own_entries(pool, tmp_path, monkeypatch):
    copy = open_pool(shutil.copytree(pool.path, tmp_path / "pool", ignore=shutil.ignore_patterns("cache")), pool.task)
    copy.cache(Workers(CPU)).fetch("key", lambda: {"value": torch.ones(1)})
    assert "key" in copy.cache(Workers(CPU))
    assert "key" not in copy.cache(Workers(torch.device("mps")))
    monkeypatch.setattr(torch, "__version__", "99")
    assert "key" not in copy.cache(Workers(CPU))


def test_it_is_filled_in_true_float32_whatever_is_the_default(task, pool, honest):
    probes, backends = task_probes(pool.context(), "test", 20), torch.backends

    def settings(model=None):
        return {
            "exact": torch.tensor([one.fp32_precision == "ieee" for one in (backends.cudnn.conv, backends.cuda.matmul)])
        }

    with torch.autocast("cpu", torch.bfloat16):
        logits = subject_of(task, honest[0]).logits(probes)
    assert logits.equal(subject_of(task, honest[0]).logits(probes))
    assert subject_of(task, honest[0]).measure(Measurement("settings", settings))["exact"].all()
    assert not settings()["exact"].any()


@pytest.mark.parametrize(
    ("edited", "text", "kept"),
    [
        ("cli/audit.py", "The pool of references", True),
        ("detectors/methods/class_evidence.py", "probes of each kind", True),
        ("detectors/methods/class_evidence.py", "Compares each class", True),
        ("detectors/probes.py", "_BLEND_OPACITY = 0.15", False),
    ],
)
def test_only_code_that_measures_discards_it(edited, text, kept, tmp_path, monkeypatch):
    source = shutil.copytree(
        Path(mysteryshop.__file__).parent, tmp_path / "source", ignore=shutil.ignore_patterns("*.pyc")
    )
    monkeypatch.setattr(files, "__file__", str(source / "files.py"))
    monkeypatch.setattr("mysteryshop.runtime.cache.package_digest", files.package_digest.__wrapped__)
    Cache(tmp_path / "cache").fetch("key", lambda: {"value": torch.ones(1)})
    edit(source / edited, text, f"{text}1")
    assert ("key" in Cache(tmp_path / "cache")) == kept


def test_no_edit_to_a_plug_in_leaves_a_stale_score(pool, honest, deliver, tmp_path, monkeypatch):
    (tmp_path / "plug_in.py").write_text(PLUG_IN)
    (tmp_path / "limits.py").write_text("SCORE = 1")
    (tmp_path / "factor.txt").write_text("1")
    monkeypatch.setenv("MYSTERYSHOP_PLUGINS", str(tmp_path / "plug_in.py"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def in_a_new_process():
        with monkeypatch.context() as process:
            process.setattr(DETECTORS, "_methods", dict(DETECTORS._methods))
            process.setattr(registry, "_files_run", {})
            result = audit(deliver(honest[0]), pool, detector="constant", workers=1)
        del sys.modules["limits"]
        versions.append(result.detector.version)
        return {result.models[0].score, *result.models[0].reference_scores}

    versions = []
    assert in_a_new_process() == {1}
    edit(tmp_path / "factor.txt", "1", "2")
    assert in_a_new_process() == {2}
    edit(tmp_path / "plug_in.py", "+ 0.0", "+ 1.0")
    assert in_a_new_process() == {3}
    edit(tmp_path / "limits.py", "1", "20")
    assert in_a_new_process() == {41}
    assert versions[0] == versions[1] != versions[2] != versions[3]


def test_an_audit_in_inference_mode_is_the_same_audit(pool, honest, deliver, tmp_path):
    copy = open_pool(shutil.copytree(pool.path, tmp_path / "copy", ignore=shutil.ignore_patterns("cache")))
    with torch.inference_mode():
        inside = audit(deliver(honest[0]), copy, workers=1).models[0]
    assert inside.score == pytest.approx(audit(deliver(honest[0]), pool, workers=1).models[0].score)
