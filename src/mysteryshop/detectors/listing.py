"""Which detectors there are, plug-ins included."""

from typing import Any, Literal

from mysteryshop.detectors import DETECTORS
from mysteryshop.records import Record


class DetectorEntry(Record):
    name: str
    needs: tuple[str, ...]
    paper: str
    summary: str
    settings: dict[str, Any]  # with their defaults


class DetectorList(Record):
    format: Literal[1] = 1
    detectors: list[DetectorEntry]


def list_detectors() -> DetectorList:
    entries = [
        DetectorEntry(
            name=detector.name,
            needs=detector.needs,
            paper=detector.paper,
            summary=(detector.__doc__ or "").strip().partition("\n")[0],
            settings=detector.model_dump(mode="json"),
        )
        for detector in map(DETECTORS.make, DETECTORS.names())
    ]
    return DetectorList(detectors=entries)
