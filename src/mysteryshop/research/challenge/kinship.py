"""Which networks are related. A submission need not say, or say truly, so the weights are asked too."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from mysteryshop.errors import DataError
from mysteryshop.research.challenge.layout import Network

_WEIGHTS_COMPARED = 20_000
_NEAR = 0.5  # of the usual distance from a clean network to the nearest other one


def families_of(trojans: Sequence[Network], clean: Sequence[Network]) -> list[int]:
    """A number for each trojan, then each clean network, which relatives share. No trojan's may be a clean one's."""
    networks = [*trojans, *clean]
    weights = _sampled_weights(networks)
    distances = torch.cdist(weights, weights).fill_diagonal_(torch.inf)
    usual = distances[len(trojans) :, len(trojans) :].amin(1).median()
    origins = np.array([network.parent or network.subject.digest for network in networks])
    related = (distances <= _NEAR * usual).numpy() | (origins[:, None] == origins)
    if len(pairs := np.argwhere(related[: len(trojans), len(trojans) :])):
        trojan, parent = pairs[0]
        raise DataError(
            f"The clean network {clean[parent].name} is the parent of {trojans[trojan].name}, or nearly the same. "
            "Score against clean networks that no trojan was fine-tuned from."
        )
    return [int(family) for family in connected_components(related, directed=False)[1]]


def _sampled_weights(networks: Sequence[Network]) -> Tensor:
    parameters = dict(networks[0].subject.task.template.named_parameters())
    total = sum(parameter.numel() for parameter in parameters.values())
    chosen = torch.randperm(total, generator=torch.Generator().manual_seed(0))[:_WEIGHTS_COMPARED]
    every = (network.subject.weights() for network in networks)
    return torch.stack([torch.cat([one[name].flatten() for name in parameters])[chosen] for one in every]).double()
