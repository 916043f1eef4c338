"""A warm audit with 200 references against one with 19. The timed commands are real; the large pool is padded.

Its added members are copies of the 19 with slightly changed weights, and take their cache entries from the originals.
A model of another make would stand out among such twins, so the honest suspects are new copies too.
"""

import shutil
from itertools import cycle
from unittest.mock import patch

import torch

import mysteryshop
from mysteryshop.models.checkpoints import weights_digest, write_checkpoint
from mysteryshop.pools.members import read_weights, write_member
from mysteryshop.runtime.cache import Cache
from timings.tables import cell, duration, median_seconds, met, table, tally

_MOST_RATIO = 2


def _near_copies(pool):
    generator = torch.Generator().manual_seed(0)

    def changed(tensor):
        noise = 1e-4 * torch.randn(tensor.shape, generator=generator)
        return tensor * (1 + noise) if tensor.is_floating_point() else tensor

    for member in cycle(pool.references):
        yield member, {name: changed(tensor) for name, tensor in read_weights(pool.members_folder, member).items()}


def _warm_pool(pool, folder, size, copies, suspect):
    shutil.copytree(pool.path, folder)
    originals, fetch = {}, Cache.fetch
    for number in range(size - len(pool.references)):
        member, tensors = next(copies)
        twin = member.model_copy(update={"name": f"copy-{number:04}", "digest": weights_digest(tensors)})
        write_member(folder / pool.members_folder.name, twin, tensors)
        originals[twin.digest] = member.digest

    def borrowing(cache, model, key, compute):
        borrowed = model in originals
        return fetch(cache, model, key, (lambda: fetch(cache, originals[model], key, compute)) if borrowed else compute)

    with patch.object(Cache, "fetch", borrowing):
        mysteryshop.audit(suspect, folder)
    return folder


def measure(bench):
    pool, (many, runs) = bench.finished_pool(), (8, 1) if bench.smoke else (200, 3)
    copies = _near_copies(pool)
    first, *suspects = (bench.folder / f"suspect-{number}.safetensors" for number in range(runs + 1))
    for path in (first, *suspects):
        write_checkpoint(path, next(copies)[1])
    sizes = (len(pool.references), many)
    pools = [_warm_pool(pool, bench.folder / str(size), size, copies, first) for size in sizes]
    results = [{"references": size, "audits": []} for size in sizes]
    for suspect in (*suspects, bench.zoo_models(backdoored=True)[0]):
        for folder, result in zip(pools, results, strict=True):
            result["audits"].append(bench.audit(folder, suspect))
    for result in results:
        result["backdoored"] = result["audits"].pop()
    return {"pools": results}


def target(raw):
    few, many = raw["pools"]
    base, ours = median_seconds(few["audits"]), median_seconds(many["audits"])
    return [
        f"Warm audit, {many['references']} references",
        duration(ours),
        f"{duration(base)}, with {few['references']}",
        f"{ours / base:.2f}× the time",
        f"≤ {_MOST_RATIO}×",
        met(ours <= _MOST_RATIO * base),
    ]


def report(raw):
    def described(*audits):
        return f"{cell(*audits)} ({tally(audit['verdicts'][0] for audit in audits)})"

    rows = [[pool["references"], described(*pool["audits"]), described(pool["backdoored"])] for pool in raw["pools"]]
    return "### References\n\n" + table(["References", "Warm `audit` of honest models", "Of a backdoored one"], rows)
