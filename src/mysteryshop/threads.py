"""How OpenMP's threads wait for each other. It is read once, when PyTorch is imported."""

import os


def waiting_settings() -> dict[str, str]:
    """Environment variables for a process of our own, unless the user has chosen.

    By default a thread spins for milliseconds at every operation, on the core that a busy machine's other thread needs.
    A brief spin, which only GNU's runtime offers, spares an idle machine most of the cost of sleeping.
    """
    settings = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}
    return {} if settings.keys() & os.environ.keys() else settings
