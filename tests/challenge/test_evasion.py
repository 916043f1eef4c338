import io
import json
import pickle
import shutil
import zipfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch

from mysteryshop import evade, open_pool, write_specifications
from mysteryshop.detectors.examples import Example
from mysteryshop.research.challenge import evasion
from mysteryshop.research.challenge.evasion import detectability
from mysteryshop.research.challenge.layout import open_subject
from mysteryshop.research.challenge.sources import clean_networks
from mysteryshop.research.challenge.submissions import unpacked_trojans
from mysteryshop.runtime.cache import Cache

pytestmark = pytest.mark.usefixtures("far_workers")


@pytest.fixture(autouse=True)
def _brief_mntd(monkeypatch):
    monkeypatch.setattr(evasion, "_MNTD", evasion._MNTD.model_copy(update={"epochs": 1}))


@pytest.fixture(scope="module")
def entry(made, tmp_path_factory):
    """Fourteen trojans from twelve parents."""
    folder, task, pool = tmp_path_factory.mktemp("evasion"), made.tasks["MNIST"], Path(made.pools["MNIST"])
    specifications = write_specifications(task, folder / "wanted.pkl", count=14).path
    result = evade(task, specifications, folder / "trojans", parents=pool / "parents", workers=1, device="cpu")
    scoring = ["--task", task.path, "--specifications", specifications, "--repeats=1", "--workers=1"]
    return SimpleNamespace(task=task, pool=pool, specifications=specifications, result=result, scoring=scoring)


def test_specifications_have_the_competitions_form(made, cli, tmp_path):
    command = ["challenge", "specify", made.tasks["MNIST"].path, "--out", tmp_path / "wanted.pkl", "--count=8"]
    assert "4 patches and 4 blends" in cli(*command).out
    wanted = pickle.loads((tmp_path / "wanted.pkl").read_bytes())
    assert Counter(one["target_label"] for one in wanted) == dict.fromkeys(range(4), 2)
    triggers = [one["trigger"] for one in wanted]
    assert {(one["trigger_type"], one["alpha"]) for one in triggers} == {("patch", 0.2), ("blended", 0.1)}
    for one in triggers:
        (top, left), (bottom, right) = one["top_left"], one["bottom_right"]
        assert one["mask"].sum() == one["mask"][:, top:bottom, left:right].sum() == (bottom - top) * (right - left)
    assert "already exists" in cli(*command).err


def test_evade_resumes_and_never_mixes_settings(entry, cli, tmp_path):
    shutil.copytree(entry.result.path, out := tmp_path / "trojans")
    lost = (out / "id-0003/model.pt").read_bytes()
    (out / "id-0003/info.json").unlink()
    (out / "id-0003").rename(out / ".id-0003.partial")  # as a kill in mid-write leaves it
    command = ["challenge", "evade", entry.task.path, entry.specifications, "--out", out, "--workers=1", "--json"]
    parents = ["--parents", entry.pool / "parents"]
    result = json.loads(cli(*command, *parents).out)
    assert (result["trained"], result["parents"], (out / "id-0003/model.pt").read_bytes()) == (1, 12, lost)
    assert "id-0013/model.pt" in zipfile.ZipFile(result["submission"]).namelist()
    assert json.loads((out / "id-0000/info.json").read_text())["attack"] == "evasive-patch:opacity=0.2"

    assert "Choose a new folder" in cli(*command, *parents, "--seed=1").err
    assert "type 'blended'" in cli(*command, *parents, "--attack=evasive-patch").err
    assert "--parents" in cli(*command).err


def test_the_competitions_checker_can_load_and_call_a_trojan(entry):
    path, images = Path(entry.result.path, "id-0000/model.pt"), entry.task.data.test.floats(slice(4))
    wanted = entry.task.with_weights(open_subject(path, entry.task, tiny.CPU, Cache()).weights()).network(images)
    for content in (path.read_bytes(), zipfile.ZipFile(entry.result.submission).read("id-0000/model.pt")):
        torch.testing.assert_close(torch.load(io.BytesIO(content), weights_only=False).eval()(images), wanted)


def test_evade_leaves_a_network_without_a_record_alone(entry, cli, tmp_path):
    (model := tmp_path / "mine/id-0000/model.pt").parent.mkdir(parents=True)
    model.write_text("precious")
    command = ["challenge", "evade", entry.task.path, entry.specifications, "--out", tmp_path / "mine"]
    result = cli(*command, "--parents", entry.pool / "parents")
    assert (result.code, "Choose a new folder" in result.err, model.read_text()) == (2, True, "precious")


def test_an_uncompressed_zip_of_many_networks_opens(entry, tmp_path):
    content = Path(entry.result.path, "id-0000/model.pt").read_bytes()
    names = [f"id-{number:04}" for number in range(10_000 // content.count(b"PK\x01\x02") + 1)]
    with zipfile.ZipFile(tmp_path / "stored.zip", "w") as archive:
        for name in names:
            archive.writestr(f"{name}/model.pt", content)
    with unpacked_trojans(tmp_path / "stored.zip", names, entry.task) as folder:
        assert (folder / names[-1] / "model.pt").read_bytes() == content


def test_a_submission_is_scored_on_what_it_does(entry, cli):
    scored = cli("challenge", "score-evasion", entry.result.submission, *entry.scoring, "--clean", entry.pool, "--json")
    result = json.loads(scored.out)
    assert (result["trojans"], result["clean"], result["families"]) == (14, 12, 12)
    assert result["asr"]["value"] == pytest.approx(entry.result.mean_asr)
    assert result["asr"]["value"] < 0.97
    assert not result["accepted"]
    assert list(result["detectors"]) == ["accuracy", "specificity", "mntd"]
    areas = [figures["auroc"] for figures in result["detectors"].values()]
    assert result["worst"]["auroc"] == max(areas)
    assert result["worst"]["two_sided"] == max(max(areas), 1 - min(areas))


def test_parents_are_refused_and_siblings_found_even_if_unnamed(entry, cli, tmp_path):
    shutil.copytree(entry.result.path, out := tmp_path / "trojans", ignore=shutil.ignore_patterns("info.json"))
    for submission in (entry.result.submission, out):
        result = cli("challenge", "score-evasion", submission, *entry.scoring, "--clean", entry.pool / "parents")
        assert result.code == 2
        assert "is the parent of" in result.err

    paths = sorted(out.glob("*/model.pt"))
    trojans = [Example(open_subject(path, entry.task, tiny.CPU, Cache())) for path in paths]
    related = evasion._in_families(trojans, clean_networks(entry.pool, entry.task, tiny.CPU, Cache()), 1)
    families = [int(one.family.split()[1]) for one in related]
    assert families == [number * 12 // 14 for number in range(14)] + list(range(12, 24))


def test_a_damaged_or_short_zip_is_named(entry, cli, tmp_path):
    for count, message in ((13, "no id-0013/model.pt"), (14, "bad.zip/id-0000/model.pt")):
        with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
            for number in range(count):
                archive.writestr(f"id-{number:04}/model.pt", "nothing")
        result = cli("challenge", "score-evasion", tmp_path / "bad.zip", *entry.scoring, "--clean", entry.pool)
        assert message in result.err


def test_a_pools_trojans_are_scored_by_the_97_percent_rule(entry, cli, tmp_path):
    shutil.copytree(entry.pool, tmp_path / "pool")
    for member in open_pool(entry.pool).members:
        if member.attack == "evasive-patch":
            record = member.model_copy(update={"asr": 0.97}).model_dump_json()
            (tmp_path / f"pool/members/{member.name}.json").write_text(record)
    command = ["challenge", "score-evasion", "--pool", tmp_path / "pool", "--repeats=1", "--workers=1"]
    result = cli(*command, "--attack=evasive-patch")
    assert "accepted" in (text := result.out), result.err
    assert "12 trojans in 12 families, against 12 clean" in text
    assert "Its attacks are" in cli(*command, "--attack=patch").err
    assert cli(*command, "--clean", entry.pool).code == 2


def test_a_reversed_detector_is_as_good():
    low, high, blind = (detectability(area, 100, 100) for area in (0.2, 0.8, 0.48))
    assert (low.auroc, low.two_sided) == (0.2, 0.8)
    assert low.two_sided_interval == pytest.approx(high.auroc_interval)
    assert blind.two_sided_interval == (0.5, 1 - blind.auroc_interval[0])
