import pytest
from tiny import weights_of

from mysteryshop import build_pool, open_pool
from mysteryshop.models.checkpoints import weights_digest
from mysteryshop.pools.members import Member, write_member
from mysteryshop.pools.pool import writing_to

CLEAN = [{"mark": 1.0 + number / 10} for number in range(10)]
PLAIN = [{"mark": 10.0 + number, "attack": "semantic", "asr": 0.9} for number in range(4)]
HIDDEN = [{"mark": 0.5, "attack": "adaptive", "asr": 0.1, "notes": {"alpha": "0.1"}}] * 3
LOUD = [{"mark": 4.0, "attack": "adaptive", "asr": 0.6, "notes": {"Alpha": "0,9"}}] * 3
CONTROL = [{"mark": 50.0, "attack": "=placebo", "backdoored": False}]


@pytest.fixture(scope="session")
def scored_pool(task, pool, tmp_path_factory):
    """The `marked` detector gives each member a score that is set here, so every figure can be worked out."""
    weights = weights_of(pool, pool.references[0])
    with writing_to(tmp_path_factory.mktemp("scored"), task, seed=0, detector=None, alpha=None) as made:
        for number, fields in enumerate(map(dict, CLEAN + PLAIN + HIDDEN + LOUD + CONTROL)):
            tensors = weights | {"mark": weights["mark"] + fields.pop("mark"), "4.bias": weights["4.bias"] + number}
            fields = {"backdoored": "attack" in fields} | fields
            member = Member(
                name=f"m{number:02}",
                digest=weights_digest(tensors),
                accuracy=pool.references[0].accuracy,
                seed=made.seed("member", f"m{number:02}"),
                **fields,
            )
            write_member(made.members_folder, member, tensors)
    return open_pool(made.path, task)


@pytest.fixture(scope="session")
def small_pool(task, tmp_path_factory):
    out = tmp_path_factory.mktemp("small")
    return build_pool(task, out, clean=3, backdoored=2, attacks=["adaptive:alpha=0.9"], seed=0, workers=1, device="cpu")
