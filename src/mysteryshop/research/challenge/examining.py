"""The slow work on each network, spread over processes and kept on disk."""

import os
from collections.abc import Sequence
from pathlib import Path

from mysteryshop.data.cache import cache_folder
from mysteryshop.detectors.base import Context, Detector
from mysteryshop.detectors.preparing import prepare_all
from mysteryshop.errors import DataError
from mysteryshop.files import PathLike, digest_of
from mysteryshop.research.challenge.layout import Network
from mysteryshop.runtime.subject import Cache
from mysteryshop.runtime.workers import Workers


def cache_for(folder: PathLike | None, context: Context) -> Cache:
    """Keyed by weights and not by name, so that every track and data set of one task shares it."""
    path = Path(folder).expanduser().absolute() if folder else cache_folder() / "challenge"
    path.mkdir(parents=True, exist_ok=True)
    if not os.access(path, os.W_OK):
        raise DataError(f"Cannot write to {path}. Choose another folder with --cache.")
    return Cache(path, digest_of(context.task.identity, context.secret))


def prepare(detector: Detector, networks: Sequence[Network], context: Context, workers: Workers) -> None:
    """Once for each set of weights. The results reach the networks that share it through the cache."""
    distinct = {network.subject.digest: network for network in networks}.values()
    prepare_all(detector, [(network.name, network.subject) for network in distinct], context, workers)
