"""A pool that the first release stored, and the keys of that release's results."""

import json
import shutil
from pathlib import Path

import pytest
from shipping.store_release import BUILD, RESULTS, keys_of, write_images
from tiny import digests, weights_of

from mysteryshop import DETECTORS, evaluate, open_pool
from mysteryshop.pools.members import read_trigger
from mysteryshop.verdicts.results import Exhibit

RELEASED = Path(__file__).parent / "released"
# The search for triggers is left out, since it magnifies a machine's own rounding.
SCORES = {
    "class-evidence:search_classes=0": ("2", [1.202, 1.013, 1.457]),
    "model-distance": ("1", [0.04992, 0.04806, 0.06211]),
}
THEN = json.loads((RELEASED / "results.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    write_images(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_it_opens_whole_with_the_same_fingerprint():
    pool = open_pool("pool")
    assert pool.fingerprint == THEN["fingerprint"]
    assert [member.attack for member in pool.members] == [None] * 4 + ["evasive-blended", "patch", "semantic"]
    for member in pool.members:
        assert member.model_dump(mode="json").items() >= json.loads(stored(member).read_text()).items()
        pool.task.with_weights(weights_of(pool, member))
        assert read_trigger(pool.members_folder, member) is None
    # The secret still divides the outside groups as it did, or a planted group could become a probe.
    assert int(pool.members[-1].notes["group"]) in pool.groups.split()[0]


def test_a_detector_scores_as_it_did_in_the_version_that_a_fingerprint_commits_to():
    """If these move, so does the test of every published fingerprint: raise the detector's `version`."""
    for written, (version, scores) in SCORES.items():
        (figures,) = evaluate("pool", written).detectors
        assert DETECTORS.make(written).version == version
        assert [model.score for model in figures.models[-3:]] == pytest.approx(scores, rel=0.01)


def stored(member):
    return RELEASED / "pool/members" / f"{member.name}.json"


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_has_every_key_that_it_had(name, cli):
    result = cli(*RESULTS[name].split(), "--json")
    assert result.code != 2, result.err + result.out
    document = json.loads(result.out)
    assert document["format"] == 1
    # Four references no longer flag this backdoor, and only a flag comes with exhibits.
    exhibits = {f".models[].exhibits[].{key}" for key in Exhibit.model_fields}
    assert set(THEN["keys"][name]) - keys_of(document) - exhibits == set()
    if name == "audit":
        honest, backdoored = document["models"]
        assert (honest["verdict"], backdoored["cause"]) == ("no-evidence", "weak-evidence")
        assert backdoored["target_class"] == open_pool("pool").members[-1].target_class


def test_it_grows_and_keeps_its_members(cli):
    before = digests(open_pool("pool"))
    built = cli(*BUILD.split(), "--clean", 5, "--backdoored", 6)
    assert built.code == 0, built.err
    pool = open_pool("pool")
    assert digests(pool).items() > before.items()
    assert (len(pool.references), len(pool.members), pool.manifest.alpha) == (5, 11, 0.2)
    assert [path.stem for path in sorted(Path("pool/members").glob("*.trigger"))] == [
        "evasive-blended-0001",
        "patch-0001",
    ]

    options = ["--pool", "pool", "--grow", "--alpha", 0.1, "--detector", "model-distance", "--json"]
    growth = json.loads(cli("audit", "pool/members/semantic-0000.safetensors", *options).out)["growth"]
    assert growth["trained"] == len(open_pool("pool").references) - 5 > 0
