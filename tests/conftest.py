import os

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["MYSTERYSHOP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)
