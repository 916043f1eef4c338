"""Our own search for patches, blends and watermarks, which needs no other model."""

from dataclasses import replace

from pydantic import Field

from mysteryshop.detectors.triggers.across_classes import search_classes
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.families import GreyPatches, Overlays, Patches
from mysteryshop.detectors.triggers.locate import box_around, locate
from mysteryshop.detectors.triggers.scanner import Finding, Scanner


class TriggerSearch(Scanner):
    """Searches every class for a patch and a faint overlay, and scores how far one stands out from the others'."""

    name = "trigger-search"
    paper = "This project"

    threshold: float = Field(0.5, description="the score above which `scan` flags a confirmed trigger")

    def search(self, engine: Engine) -> Finding:
        patches, overlays = search_classes(engine, Patches), search_classes(engine, Overlays)
        if engine.shape[0] > 1:
            patches += search_classes(engine, GreyPatches)
        best = max(*patches, *overlays, key=lambda finding: (self.flags(finding), finding.score))
        alike = [overlay for overlay in overlays if overlay.target == best.target and self.flags(overlay)]
        if alike and not any(box_around(overlay.trigger.add[0]) for overlay in alike):
            # It is spread out, and any patch is just one piece of it.
            return best
        return replace(best, box=locate(engine, best.trigger))
