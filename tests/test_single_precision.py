"""Apple's GPUs have no float64. The detectors' contract checks each of them; this checks what surrounds them."""

import torch
from single_precision import DEVICE, SinglePrecisionDevice

from mysteryshop import audit, build_pool, scan


def test_the_stand_in_notices_float64_only_on_its_device():
    with SinglePrecisionDevice() as device:
        there = torch.nn.Linear(2, 2).to(DEVICE).weight + 1
        there.cpu().double()
        assert not device.faults
        there.double()
        torch.zeros(1, dtype=torch.float64, device=there.device)
    assert len(device.faults) == 2


def test_building_auditing_and_scanning_put_no_float64_on_the_device(task, honest, deliver, tmp_path):
    with SinglePrecisionDevice() as device:
        pool = build_pool(task, tmp_path / "pool", clean=9, backdoored=2, seed=0, workers=1, device=DEVICE)
        results = (
            audit(deliver(honest[0]), pool, alpha=0.1, device=DEVICE),
            scan(deliver(honest[0]), task, device=DEVICE),
        )
    assert all(result.exit_code != 2 for result in results)
    assert device.used
    assert not device.faults
